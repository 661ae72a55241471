"""What the speculation flags come to, and whether the draft fits the target."""

from dataclasses import dataclass

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.tensors import stored_names
from aserve.errors import StartError
from aserve.layers.rope import trained_context
from aserve.models.drafts.base import DraftModel
from aserve.models.drafts.eagle import Eagle, Eagle3
from aserve.models.drafts.loader import Draft
from aserve.models.drafts.nextn import NextN, find_nextn
from aserve.models.drafts.standalone import Standalone
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import MAX_DRAFTS, EngineSettings

_MAX_REQUESTS = 64  # A larger batch keeps the GPU's arithmetic busy without drafts.
_MAX_PADDING = 1024  # Vocabularies that differ by more than this are not one vocabulary, padded differently.
_MODELS: dict[str, type[DraftModel]] = {
    "EAGLE": Eagle,
    "EAGLE3": Eagle3,
    "STANDALONE": Standalone,
}


@dataclass(frozen=True)
class SpeculativeConfig:
    algorithm: str
    steps: int
    max_requests: int  # Larger batches do not draft.
    draft: Draft | None  # None for drafts that need no model.
    note: str = ""

    @property
    def context_length(self) -> int | None:
        """A standalone draft's context. A head's config states only how long its training samples were."""
        return trained_context(self.draft.checkpoint.config) if self.draft and self.algorithm == "STANDALONE" else None

    def __str__(self) -> str:
        text = f"{self.algorithm}, chains of up to {self.steps} drafts for up to {self.max_requests} requests"
        return f"{text}; {self.note}" if self.note else text


def resolve_speculation(settings: EngineSettings, target: Checkpoint, max_requests: int) -> SpeculativeConfig | None:
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm is None:
        if path:
            raise StartError("--speculative-draft-model-path needs --speculative-algorithm to say what the draft is.")
        return None
    steps = settings.speculative_num_steps or 3
    if settings.speculative_num_draft_tokens:
        room = settings.speculative_num_draft_tokens - 1  # That flag counts the token before the drafts.
        steps = min(steps, room) if settings.speculative_num_steps else min(room, MAX_DRAFTS)
    top_k = settings.speculative_eagle_topk
    note = f"drafts are chains, so a top-k of {top_k} runs as 1" if top_k > 1 else ""

    draft = None
    if algorithm != "NGRAM":
        checkpoint = open_checkpoint(path, runner="generate") if path else target
        if path and not checkpoint.is_native:
            raise StartError(f"The draft {path} is a {checkpoint.config.model_type}, which aserve has no code for.")
        if algorithm == "EAGLE" and find_nextn(checkpoint.config):
            algorithm = "NEXTN"
        if not path and algorithm != "NEXTN":
            raise StartError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path.")
        model_class = (
            _find_prediction_layer(checkpoint, settings.load_format) if algorithm == "NEXTN" else _MODELS[algorithm]
        )
        _check_fit(algorithm, checkpoint, target)
        draft = Draft(model_class, checkpoint, target)
    elif path:
        raise StartError("--speculative-algorithm NGRAM uses no model; drop --speculative-draft-model-path.")
    return SpeculativeConfig(algorithm, steps, min(max_requests, _MAX_REQUESTS), draft, note)


def _find_prediction_layer(draft: Checkpoint, load_format: str) -> type[NextN]:
    """Now rather than after the target's weights, which can take minutes to load."""
    if (head := find_nextn(draft.config)) is None:
        raise StartError(
            "NEXTN needs the prediction layer of a DeepSeek, GLM, Nemotron or Qwen3.5, "
            f"and {draft.name} is a {draft.config.model_type}."
        )
    if load_format != "dummy" and (names := stored_names(draft)) and not head.is_among(names):
        raise StartError(
            f"{draft.name} holds no prediction layer; name an export of one with --speculative-draft-model-path."
        )
    return head


def _check_fit(algorithm: str, draft: Checkpoint, target: Checkpoint) -> None:
    slack = {"vocab_size": _MAX_PADDING} if algorithm == "STANDALONE" else {"vocab_size": 0, "hidden_size": 0}
    for name, most in slack.items():
        theirs, ours = getattr(draft.config, name), getattr(target.config, name)
        if abs(theirs - ours) > min(most, ours // 100):
            raise StartError(
                f"The draft {draft.name} has a {name} of {theirs} and the model one of {ours}; use a draft made for it."
            )
