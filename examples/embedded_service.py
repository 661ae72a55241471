"""An aiohttp service that mounts a model under /llm, and also calls it from a route of its own.

python examples/embedded_service.py HuggingFaceTB/SmolLM2-135M-Instruct
curl localhost:8080/summary -d "A long text ..."
"""

import sys

from aiohttp import web

import aserve


def make_service(model: str, **settings: object) -> web.Application:
    llm = aserve.create_app(model, **settings)
    engine = llm[aserve.ENGINE_KEY]

    async def summary(request: web.Request) -> web.Response:
        try:
            messages = [{"role": "user", "content": f"Summarize this in one sentence:\n\n{await request.text()}"}]
            completion = await engine.chat(messages, max_tokens=64, temperature=0)
        except (UnicodeDecodeError, aserve.RequestError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except aserve.EngineError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        return web.json_response({"summary": completion.text, "finish_reason": completion.finish_reason})

    service = web.Application()
    service.router.add_post("/summary", summary)
    service.add_subapp("/llm", llm)
    return service


if __name__ == "__main__":
    web.run_app(make_service(sys.argv[1]), host="127.0.0.1")
