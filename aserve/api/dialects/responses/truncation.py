"""`truncation: auto`, under which a conversation that outgrows the context loses its oldest messages."""

from bisect import bisect_left
from dataclasses import replace

from aserve.api.served_model import ServedModel
from aserve.tokenization.conversation import Conversation

_IMAGE_TOKENS = 2048  # Assumed for an image, whose size is not known yet, unless the model's are all smaller.


def truncated(conversation: Conversation, served: ServedModel, context: int, max_tokens: int | None) -> Conversation:
    """Drops as few messages as leave room for `max_tokens`, or for a quarter of the context if that is less.

    Instructions, the user's last message and the last turn stay, even if they do not fit. Results go with their calls.
    """
    limit = context - min(max_tokens or context, context // 4)
    messages, tokenizer = conversation.messages, served.require_tokenizer("A chat")
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)

    def starting_at(cut: int) -> Conversation:
        kept = [
            message
            for index, message in enumerate(messages)
            if index >= cut or index == last_user or message["role"] in ("system", "developer")
        ]
        return replace(conversation, messages=kept)

    def fits(cut: int) -> bool:
        prompt, images = served.apply_chat_template(starting_at(cut))
        image_tokens = len(images) * min(served.vision.max_tokens, _IMAGE_TOKENS) if served.vision else 0
        return len(tokenizer.encode(prompt, add_special_tokens=False, limit=limit)) + image_tokens <= limit

    if fits(0):
        return conversation
    cuts = [index for index, message in enumerate(messages) if not index or message["role"] != "tool"]
    return starting_at(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])
