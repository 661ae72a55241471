"""What the dialects know about the model: its name, vocabulary, tokenizer, chat template and reply format."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from aserve.api.adapters import Adapter
from aserve.api.grammar import GrammarCompiler
from aserve.api.images.sources import ImageProcessor, ImageSource
from aserve.api.replies.parsers import ReplyFormat
from aserve.errors import RequestError, StartError
from aserve.settings import Settings
from aserve.tokenization.chat_template import ChatTemplate, read_override
from aserve.tokenization.conversation import Conversation
from aserve.tokenization.image_parts import ImageText, markers_in
from aserve.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from aserve.checkpoint.folder import Checkpoint

logger = logging.getLogger(__name__)

ROUTES_OF_TASK = {"embed": "/v1/embeddings", "classify": "/v1/rerank, /v1/score or /v1/classify"}

# The sampling fields that generation_config.json may set, with their ranges.
_DEFAULT_RANGES = {
    "temperature": (0, 1e30),
    "top_p": (1e-30, 1),
    "top_k": (-1, 2**63),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
}


class ChatPrompt(NamedTuple):
    text: str
    images: Sequence[ImageSource] = ()  # The text has a placeholder for each.


@dataclass(slots=True)
class LiveWeights:
    """An update changes these."""

    path: str
    version: str


@dataclass(frozen=True, slots=True)
class ServedModel:
    settings: Settings
    checkpoint: "Checkpoint"
    name: str
    created: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    chat_defaults: Mapping[str, float]
    sampling_overrides: Mapping[str, float]  # Defaults for every request, which outrank those of chats.
    reply_format: ReplyFormat
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    grammars: GrammarCompiler | None
    weights: LiveWeights
    adapters: dict[str, Adapter] = field(default_factory=dict)  # By name. Only the event loop changes it.
    vision: ImageProcessor | None = None
    vision_note: str = ""  # Why a multimodal checkpoint serves only text.

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and --skip-tokenizer-init is set.")
        return self.tokenizer

    def require_generation(self) -> None:
        if pooling := self.checkpoint.pooling:
            routes = ROUTES_OF_TASK[pooling.task]
            raise RequestError(f"This model does not generate text: its task is to {pooling.task}. Use {routes}.")

    def require_vision(self, field: str) -> ImageProcessor:
        if self.vision is None:
            cause = self.vision_note or "its model has no vision tower"
            raise RequestError(f"{field} holds an image, but this server takes only text, because {cause}.")
        return self.vision

    def spell(self, pieces: Sequence[int | str]) -> str:
        """The text of special tokens, and of the pieces of text among them."""
        hf = self.require_tokenizer("A text prompt").hf
        names = {piece: hf.convert_ids_to_tokens(piece) for piece in set(pieces) if isinstance(piece, int)}
        if missing := [token for token, name in names.items() if name is None]:
            raise RequestError(f"The tokenizer lacks the token {missing[0]}, which this model needs for images.")
        return "".join(names[piece] if isinstance(piece, int) else piece for piece in pieces)

    def apply_chat_template(self, conversation: Conversation) -> ChatPrompt:
        self.require_tokenizer("A chat")
        assert self.template
        call_format = self.reply_format.tool_format
        example = call_format.example() if call_format else ""
        images, image_text = [conversation.images[marker] for marker in markers_in(conversation)], None
        if images:
            vision = self.require_vision(images[0].field)
            image_text = ImageText(self.spell([vision.placeholder_id]), self.spell(vision.template_ids))
        text = self.template.render(conversation, example, self.reply_format.has_plain_calls, image_text)
        return ChatPrompt(text, images)


def check_text_settings(settings: Settings) -> None:
    """Refuses at once what is wrong whatever the model is."""
    ReplyFormat.choose(None, settings.tool_call_parser, settings.reasoning_parser)
    _sampling_overrides(settings)
    if settings.chat_template and not settings.skip_tokenizer_init:
        read_override(settings.chat_template)


def load_served_model(
    settings: Settings, checkpoint: "Checkpoint", vision: ImageProcessor | None = None, vision_note: str = ""
) -> ServedModel:
    """Blocks while it reads the tokenizer."""
    tokenizer = template = grammars = None
    eos_ids = checkpoint.eos_token_ids
    if not settings.skip_tokenizer_init:
        tokenizer = Tokenizer.load(_tokenizer_folder(settings, checkpoint), settings.trust_remote_code)
        template = ChatTemplate(tokenizer.hf, settings.chat_template, settings.default_chat_template_kwargs)
    template_text = template.text if template else None
    reply_format = ReplyFormat.choose(template_text, settings.tool_call_parser, settings.reasoning_parser)
    if tokenizer and checkpoint.pooling:
        if not hasattr(tokenizer.hf, "backend_tokenizer"):
            raise StartError("A pooling model needs a tokenizer.json; name a folder that has one in --tokenizer-path.")
        if checkpoint.pooling.lowercases:
            tokenizer.lowercase_inputs()
    elif tokenizer:
        logger.info("%s", reply_format.describe())
        call_ends = tokenizer.special_ids_of(reply_format.tool_format.stop_tokens if reply_format.tool_format else ())
        ends = (
            tokenizer.hf.eos_token_id,
            *call_ends,
            *tokenizer.special_ids_of(template.turn_ends if template else ()),
        )
        eos_ids |= {i for i in ends if i is not None and i < checkpoint.vocab_size}
        grammars = GrammarCompiler(tokenizer.hf, checkpoint.vocab_size, eos_ids)
    return ServedModel(
        settings=settings,
        checkpoint=checkpoint,
        name=settings.model_names[0],
        created=int(time.time()),
        vocab_size=checkpoint.vocab_size,
        eos_token_ids=eos_ids,
        chat_defaults=_chat_defaults(checkpoint) if settings.sampling_defaults == "model" else {},
        sampling_overrides=_sampling_overrides(settings),
        reply_format=reply_format,
        tokenizer=tokenizer,
        template=template,
        grammars=grammars,
        weights=LiveWeights(settings.model, settings.weight_version),
        vision=vision,
        vision_note=vision_note,
    )


def _tokenizer_folder(settings: Settings, checkpoint: "Checkpoint") -> Path:
    from aserve.checkpoint.folder import find_folder

    name = settings.tokenizer_path or settings.model
    folder = checkpoint.folder if name == settings.model else find_folder(name)
    if settings.trust_remote_code:  # Code is fetched only when it may run, and from the same commit.
        find_folder(name, folder.name, ["*.py"])
    return folder


def _sampling_overrides(settings: Settings) -> dict[str, float]:
    overrides = dict(settings.override_generation_config or {})
    for name, value in overrides.items():
        if name not in _DEFAULT_RANGES:
            raise StartError(
                f"--override-generation-config takes {', '.join(_DEFAULT_RANGES)}; send {name} in requests."
            )
        low, high = _DEFAULT_RANGES[name]
        if type(value) not in (int, float) or not low <= value <= high:
            raise StartError(f"--override-generation-config has the {name} {value!r}, which no request could have.")
    return overrides


def _chat_defaults(checkpoint: "Checkpoint") -> dict[str, float]:
    defaults = {}
    for name, (low, high) in _DEFAULT_RANGES.items():
        value = checkpoint.generation_config.get(name)
        if isinstance(value, int | float) and low <= value <= high:
            defaults[name] = value
        elif value is not None:
            raise StartError(
                f"generation_config.json has the {name} {value!r}; fix it or use --sampling-defaults openai."
            )
    return defaults
