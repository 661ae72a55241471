"""Answers questions from your documents: an embedder, a reranker and a chat model in one aiohttp application.

python examples/retrieval_service.py sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \\
    HuggingFaceTB/SmolLM2-135M-Instruct
curl localhost:8080/documents -d "The office is closed on Fridays."
curl localhost:8080/ask -d "When is the office closed?"
"""

import sys

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

import aserve

CANDIDATES, SOURCES = 20, 3


@web.middleware
async def errors_as_statuses(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (UnicodeDecodeError, aserve.RequestError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except aserve.EngineError as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from None


def make_service(embedder: str, reranker: str, chat_model: str, **settings: object) -> web.Application:
    service = web.Application(middlewares=[errors_as_statuses])

    def mount(prefix: str, model: str) -> aserve.Engine:
        app = aserve.create_app(model, **settings)
        service.add_subapp(prefix, app)
        return app[aserve.ENGINE_KEY]

    # They start in this order. The chat model comes last, since its KV pool takes the memory that is left.
    embedding, reranking, llm = mount("/embedder", embedder), mount("/reranker", reranker), mount("/llm", chat_model)
    documents: list[str] = []
    vectors: list[np.ndarray] = []

    async def add_document(request: web.Request) -> web.Response:
        text = await request.text()
        vectors.append(await embedding.embed(text, normalize=True))
        documents.append(text)
        return web.json_response({"documents": len(documents)})

    async def ask(request: web.Request) -> web.Response:
        if not documents:
            raise web.HTTPConflict(text="There are no documents yet.")
        question = await request.text()
        query = await embedding.embed(question, normalize=True)
        nearest = [documents[index] for index in np.argsort(np.stack(vectors) @ -query)[:CANDIDATES]]
        ranked = await reranking.rerank(question, nearest, top_n=SOURCES, truncate_prompt_tokens=-1)
        sources = [one.document for one in ranked]
        prompt = "\n\n".join([*sources, f"Answer from the texts above: {question}"])
        completion = await llm.chat([{"role": "user", "content": prompt}], max_tokens=128, temperature=0)
        return web.json_response({"answer": completion.text, "sources": sources})

    service.router.add_post("/documents", add_document)
    service.router.add_post("/ask", ask)
    return service


if __name__ == "__main__":
    web.run_app(make_service(*sys.argv[1:4]), host="127.0.0.1")
