"""Gives each image its tokens in a prompt, and finds them there."""

from array import array
from collections.abc import Sequence

import numpy as np

from aserve.api.parsing.fields import pack_ids
from aserve.api.served_model import ServedModel
from aserve.errors import RequestError
from aserve.messages import ImageSpan, ProcessedImage


def expand_text(prompt: str, images: Sequence[ProcessedImage], served: ServedModel) -> str:
    """Before tokenizing, as transformers does: white space around an image may join that of the prompt."""
    vision, spell = served.require_vision("The prompt"), served.spell
    if prompt.count(spell([vision.image_token_id])) == _total(images):
        return prompt
    placeholder = spell([vision.placeholder_id])
    _check_count(prompt.count(placeholder), images, repr(placeholder))
    first, *rest = prompt.split(placeholder)
    return first + "".join(spell(vision.expansion(image)) + text for image, text in zip(images, rest, strict=True))


def expand_ids(prompt: Sequence[int], images: Sequence[ProcessedImage], served: ServedModel) -> Sequence[int]:
    """A prompt that a trainer's processor has expanded already stays as it is."""
    vision, ids = served.require_vision("The prompt"), np.asarray(prompt)
    if np.count_nonzero(ids == vision.image_token_id) == _total(images):
        return prompt
    places = np.flatnonzero(ids == vision.placeholder_id).tolist()
    _check_count(len(places), images, f"the token {vision.placeholder_id}")
    expanded, start = array("i"), 0
    for place, image in zip(places, images, strict=True):
        expanded.extend(prompt[start:place])
        for piece in vision.expansion(image):
            if isinstance(piece, str):
                text_ids = served.require_tokenizer("Expanding this model's image placeholders").encode(piece, False)
                expanded.extend(pack_ids("an image's text", text_ids.tolist(), served.vocab_size))
            else:
                expanded.append(piece)
        start = place + 1
    expanded.extend(prompt[start:])
    return expanded


def find_spans(prompt: Sequence[int], images: Sequence[ProcessedImage], token: int) -> tuple[ImageSpan, ...]:
    """`token` stands for one feature. The engine relies on this check that features and tokens agree."""
    places = np.flatnonzero(np.asarray(prompt) == token)
    if len(places) != _total(images):
        raise RequestError(
            f"The prompt has {len(places)} image tokens ({token}), but its images need {_total(images)}."
        )
    spans, used = [], 0
    for number, image in enumerate(images, 1):
        for first_feature in range(0, image.num_tokens, image.span_length):
            spans.append(span := ImageSpan(int(places[used]), image, first_feature))
            used += image.span_length
            if places[used - 1] != span.end - 1:
                raise RequestError(f"Image {number} needs its tokens ({token}) in runs of {image.span_length}.")
    return tuple(spans)


def _total(images: Sequence[ProcessedImage]) -> int:
    return sum(image.num_tokens for image in images)


def _check_count(count: int, images: Sequence[ProcessedImage], placeholder: str) -> None:
    if count != len(images):
        raise RequestError(
            f"The prompt has {count} image placeholder(s) for {len(images)} image(s); it needs {placeholder} once "
            f"for each, or else all their {_total(images)} tokens."
        )
