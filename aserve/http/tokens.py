"""/tokenize and /detokenize."""

import numpy as np

from aserve.api.budgets import MAX_ENTRIES
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import read_chat
from aserve.api.parsing.sampling_params import read_prompts
from aserve.api.served_model import ChatPrompt, ServedModel
from aserve.errors import RequestError
from aserve.messages import EngineInfo


def read_chat_to_tokenize(body: Fields, served: ServedModel) -> ChatPrompt | None:
    served.require_tokenizer("Tokenizing")
    is_chat = body.get("messages") is not None
    if is_chat == (body.get("prompt") is not None):
        raise RequestError("The request needs either prompt or messages.")
    return served.apply_chat_template(read_chat(body)[0]) if is_chat else None


def tokenize(engine: EngineInfo, body: Fields, chat: str | None, served: ServedModel) -> object:
    """`chat` is the text of the body's messages, if it has those."""
    tokenizer = served.require_tokenizer("Tokenizing")
    texts = body.strings("prompt", MAX_ENTRIES) if chat is None else [chat]
    add_special_tokens = body.flag("add_special_tokens", True) and chat is None
    tokens = [np.asarray(ids) for ids in tokenizer.encode_whole(texts, add_special_tokens)]
    if isinstance(body.get("prompt"), list):
        return {"tokens": tokens, "count": list(map(len, tokens)), "max_model_len": engine.context_length}
    return {"tokens": tokens[0], "count": len(tokens[0]), "max_model_len": engine.context_length}


def detokenize(body: Fields, served: ServedModel) -> object:
    tokenizer = served.require_tokenizer("Detokenizing")
    body.require("tokens")
    runs, is_batch = read_prompts(body, "tokens", served)
    skip_special_tokens = body.flag("skip_special_tokens", True)
    texts = []
    for run in runs:
        if isinstance(run, str):
            raise body.invalid("tokens", "a list of token ids, or a list of such lists")
        texts.append(tokenizer.decode(run, skip_special_tokens))
    return {"text": texts if is_batch else texts[0]}
