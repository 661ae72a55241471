"""Whether and how a checkpoint pools, from the files of transformers and sentence-transformers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from aserve.errors import StartError, first_line

T = TypeVar("T")

# In the order in which sentence-transformers joins them, by their older spelling as `pooling_mode_...` flags.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN_ARCHITECTURES = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM", "ForConditionalGeneration")


class DenseConfig(NamedTuple):
    path: str  # The folder of its weights.
    in_features: int
    out_features: int
    bias: bool
    activation: str


@dataclass(frozen=True)
class PoolingConfig:
    task: Literal["embed", "classify"]  # A reranker or a reward model classifies, with one label.
    is_encoder: bool
    modes: tuple[str, ...]
    size: int  # Of the result, which may be only the start of the last stage's output.
    stages: tuple[DenseConfig | Literal["normalize"], ...] = ()
    has_classifier: bool = False  # That of its `...ForSequenceClassification`.
    label_tokens: tuple[int, ...] = ()  # The score is the logit of the last, less that of any other.
    applies_sigmoid: bool = False  # To a score.
    max_length: int | None = None  # What it was trained for, which may be less than its positions.
    lowercases: bool = False
    uses_chat_template: bool = False  # Even for a single text.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prompts: Mapping[str, str] = field(default_factory=dict)  # By name, what may go before a text.
    default_prompt: str = ""

    @property
    def normalizes(self) -> bool:
        return self.stages[-1:] == ("normalize",)

    @property
    def reuses_prefixes(self) -> bool:
        """The prefix cache holds KV, but not the hidden states that the other modes read."""
        return not self.is_encoder and self.modes == ("lasttoken",)

    def __str__(self) -> str:
        head = ["classifier"] * self.has_classifier + ["label logits"] * bool(self.label_tokens)
        head += [stage if isinstance(stage, str) else "dense" for stage in self.stages]
        return f"{self.task}, by {', '.join([' and '.join(self.modes), *head])}, into {self.size} values"


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]  # The packages before it differ between releases.


class _Transformer(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None


class _Library(msgspec.Struct):
    model_type: str | None = None
    activation_fn: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(gt=0)] | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class _Dense(msgspec.Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str | None = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_pooling(folder: Path, config: Any, is_encoder: bool, runner: str) -> PoolingConfig | None:
    """None for a model that generates. `runner` is --runner."""
    if runner == "generate":
        if is_encoder:
            raise StartError(f"A {config.model_type} is an encoder, which cannot generate; drop --runner generate.")
        return None
    modules = _read(folder / "modules.json", list[_Module], [])
    architecture = (config.architectures or ["Model"])[0]
    is_classifier = architecture.endswith("ForSequenceClassification")
    if not (is_encoder or modules or is_classifier or runner == "pooling"):
        return None
    if not (is_classifier or architecture.endswith(_PLAIN_ARCHITECTURES)) or architecture.endswith("RewardModel"):
        raise StartError(f"The architecture {architecture} has a head that aserve does not run.")

    modes, stages, label_tokens = _read_modules(folder, modules, config.hidden_size)
    label_tokens = label_tokens or _named_label_tokens(folder, config)
    if label_tokens and (is_encoder or not all(0 <= token < config.vocab_size for token in label_tokens)):
        raise StartError(f"The checkpoint scores by the logits of the tokens {label_tokens}, which its model lacks.")
    has_classifier = is_classifier and not (modes or label_tokens)
    library = _read(folder / "config_sentence_transformers.json", _Library, _Library())
    classifies = has_classifier or bool(label_tokens) or library.model_type == "CrossEncoder"
    if not modes and is_encoder:
        modes = (getattr(config, "classifier_pooling", "cls") if has_classifier else "mean",)
    elif not modes:  # As SGLang and vLLM embed with a model that does not say how.
        modes, stages = ("lasttoken",), stages if classifies else ("normalize",)
    sizes = [1 if label_tokens else config.num_labels if has_classifier else len(modes) * config.hidden_size]
    sizes += [stage.out_features for stage in stages if isinstance(stage, DenseConfig)]
    # Early releases named this file after the model's type.
    transformer_file = min(folder.glob("sentence_*_config.json"), default=None)
    transformer = _read(transformer_file, _Transformer) if transformer_file else _Transformer()
    prompts = {name: prompt or "" for name, prompt in (library.prompts or {}).items()}
    if library.default_prompt_name not in (None, *prompts):
        raise StartError(f"The default prompt {library.default_prompt_name!r} is none of the checkpoint's prompts.")
    return PoolingConfig(
        task="classify" if classifies else "embed",
        is_encoder=is_encoder,
        modes=modes,
        size=min(sizes[-1], library.truncate_dim or sizes[-1]),
        stages=stages,
        has_classifier=has_classifier,
        label_tokens=label_tokens,
        applies_sigmoid=classifies and _applies_sigmoid(library, config, sizes[-1]),
        max_length=_max_length(folder, transformer),
        lowercases=transformer.do_lower_case,
        uses_chat_template="message" in transformer.modality_config,
        template_kwargs=(transformer.processing_kwargs or {}).get("chat_template", {}),
        prompts=prompts,
        default_prompt=prompts.get(library.default_prompt_name or "", ""),
    )


def _read_modules(
    folder: Path, modules: list[_Module], hidden_size: int
) -> tuple[tuple[str, ...], tuple[DenseConfig | Literal["normalize"], ...], tuple[int, ...]]:
    """The pooling's modes, the stages after it, and any label tokens."""
    modes: tuple[str, ...] = ()
    stages: list[DenseConfig | Literal["normalize"]] = []
    label_tokens: tuple[int, ...] = ()
    size = 0
    for index, module in enumerate(modules):
        path = folder / module.path / "config.json"
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise StartError(f"modules.json names the folder {module.path}, which lies outside the checkpoint.")
        if module.kind == "Transformer" and index == 0:
            if Path(module.path).parts:
                raise StartError(f"modules.json has the model in {module.path}, but aserve reads it from {folder}.")
            continue
        if module.kind == "Pooling" and index == 1:
            modes = _read_modes(path)
            size = len(modes) * hidden_size
        elif module.kind == "LogitScore" and index == 1:
            score = _read(path, _LogitScore)
            label_tokens = tuple(token for token in (score.false_token_id, score.true_token_id) if token is not None)
        elif module.kind == "Dense" and modes:
            stages.append(dense := _read_dense(path, module.path, size))
            size = dense.out_features
        elif module.kind == "Normalize" and modes:
            stages.append("normalize")
        else:
            raise StartError(
                f"modules.json has {module.type} as stage {index}, but aserve runs a Transformer and then either a "
                "LogitScore, or a Pooling with any Dense and Normalize stages."
            )
    return modes, tuple(stages), label_tokens


def _read_modes(path: Path) -> tuple[str, ...]:
    stored = _read(path, dict[str, Any])
    modes = stored.get("pooling_mode") or [mode for flag, mode in _MODES.items() if stored.get(f"pooling_mode_{flag}")]
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or not all(mode in _MODES.values() for mode in modes):
        raise StartError(f"{path} asks for the pooling {modes}; aserve knows {', '.join(_MODES.values())}.")
    if stored.get("include_prompt") is False and modes != ["lasttoken"]:
        raise StartError(f"{path} leaves the prompt out of the pooling, but a request does not say where that ends.")
    return tuple(modes)


def _read_dense(path: Path, module_path: str, size: int) -> DenseConfig:
    dense = _read(path, _Dense)
    if dense.use_residual or dense.module_input_name != "sentence_embedding":
        raise StartError(f"{path} asks for a residual or another input, but aserve only projects the pooled vector.")
    if dense.in_features != size or dense.out_features < 1:
        raise StartError(f"{path} maps {dense.in_features} values to {dense.out_features}, but it is given {size}.")
    return DenseConfig(module_path, size, dense.out_features, dense.bias, _activation(dense.activation_function))


def _named_label_tokens(folder: Path, config: Any) -> tuple[int, ...]:
    """vLLM's way to make a reranker of a causal model: `classifier_from_token` is ["no", "yes"]."""
    names = getattr(config, "classifier_from_token", None)
    if names is None:
        return ()
    from tokenizers import Tokenizer

    try:
        no, yes = map(Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab().__getitem__, names)
    except Exception:  # tokenizers raises a plain Exception.
        raise StartError(f"classifier_from_token is {names!r}, but must name two tokens of tokenizer.json.") from None
    return no, yes


def _applies_sigmoid(library: _Library, config: Any, num_labels: int) -> bool:
    nested = getattr(config, "sentence_transformers", None)
    name = (
        library.activation_fn
        or (nested.get("activation_fn") if isinstance(nested, Mapping) else None)
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if name and _activation(name) not in ("sigmoid", "identity"):
        raise StartError(f"The checkpoint puts its scores through {name}, but aserve applies a sigmoid or nothing.")
    return _activation(name) == "sigmoid" if name else num_labels == 1


def _activation(class_name: object) -> str:
    return str(class_name or "Identity").rpartition(".")[2].lower()


def _max_length(folder: Path, transformer: _Transformer) -> int | None:
    length = (transformer.processing_kwargs or {}).get("text", {}).get("max_length") or transformer.max_seq_length
    if length is None:
        length = _read(folder / "tokenizer_config.json", dict[str, Any], {}).get("model_max_length")
    return length if type(length) is int and length > 0 else None


def _read(path: Path, schema: type[T], default: T | None = None) -> T:
    if default is not None and not path.exists():
        return default
    try:
        return msgspec.convert(json.loads(path.read_bytes()), schema)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise StartError(f"{path} cannot be read: {cause}.") from error
