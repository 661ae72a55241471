"""transformers' modules, in the shape of a `Decoder`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aserve.attention.base import Batch
from aserve.checkpoint.loading import check_all_used, check_values
from aserve.errors import StartError, first_line
from aserve.kernels.attention.rope import rope_and_cache
from aserve.layers.nope import nope_cache
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Source, Tensors
from aserve.models.decoder import Decoder
from aserve.models.fallback.choice import Fallback
from aserve.models.fallback.hook import HOOK, find_body, register_hook, run_body, set_attention, skip_padding_checks
from aserve.models.fallback.probe import probe

LEAST_CONTEXT = 16  # That of the self-check.


@contextmanager
def refusing_failures(fallback: Fallback) -> Iterator[None]:
    """Another library's modules fail in any way."""
    try:
        yield
    except (StartError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise fallback.refusal(f"its code fails there ({first_line(error).rstrip('.')})") from error


class _Head:
    """The causal LM's own `forward` with its body skipped, since that is where models scale and cap their logits."""

    model: nn.Module

    def __init__(self, vocab_size: int, output_class: Any) -> None:
        self.vocab_size = vocab_size
        self._output_class = output_class

    def __call__(self, hidden: Tensor) -> Tensor:
        body, output = find_body(self.model), self._output_class(last_hidden_state=hidden[None])
        body.forward = lambda *arguments, **options: output
        try:
            return self.model(inputs_embeds=hidden[None], use_cache=False).logits[0].float().contiguous()
        finally:
            del body.forward


class TransformersDecoder(Decoder):
    """It has only what a runner uses, and no `layers` for a draft head or the compiler. Its first load allocates it."""

    lm_head: _Head  # type: ignore[assignment]
    model: Any = None

    def __init__(self, scope: Scope, config: Any, fallback: Fallback) -> None:
        self.config, self.fallback = config, fallback
        self._device, self._dtype = scope.device, scope.dtype
        scope = replace(scope, context_length=max(scope.context_length, LEAST_CONTEXT))
        with refusing_failures(fallback):
            # Only this form of the experts has no shapes that depend on values.
            meta_model = self._construct(torch.device("meta"), experts_implementation="batched_mm")
            self.probe = probe(fallback, meta_model, scope.context_length)
        specs, self.hidden_size = self.probe.specs, self.probe.hidden_size
        self.lm_head = _Head(config.vocab_size, self.probe.output_class)
        self.weights = scope.weights
        self.weights.nbytes += sum(tensor.nbytes for tensor in (*meta_model.parameters(), *meta_model.buffers()))
        self.hooked_layers = [
            scope.attention_layer(spec, sinks=scope.empty(spec.heads, dtype=torch.float32) if spec.sinks else None)
            for spec in specs
        ]
        self.attention_layers = scope.attention_layers
        self.state_caches = scope.state_caches
        self.kernel_checks = scope.kernel_checks
        self._nope_cache = nope_cache(scope, min(spec.head_dim for spec in specs))

    def check(self, tensors: Tensors) -> set[str]:
        return set(self._stage(tensors).state_dict())

    def load(self, tensors: Tensors, on_progress: Callable[[int, int], None] | None = None) -> None:
        staged = self._stage(tensors)
        if self.model is None:  # A copy even on the CPU, since the staged tensors may be views of the files.
            self._adopt(staged._apply(lambda tensor: tensor.to(self._device, copy=True)))
        else:
            live = self.model.state_dict()
            for name, tensor in staged.state_dict().items():
                live[name].copy_(tensor)

    def load_dummy(self, seed: int) -> None:
        on_gpu = self._device.type == "cuda"
        with refusing_failures(self.fallback), torch.random.fork_rng([self._device] * on_gpu):
            (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(seed)
            self._adopt(self._construct(self._device))

    def __call__(self, batch: Batch) -> Tensor:
        """What the head takes, [tokens, hidden_size]."""
        layers = iter(self.hooked_layers)

        def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
            layer = next(layers)
            head_dim, cache = layer.spec.head_dim, layer.cache
            if layer.sinks is not None:
                layer.sinks.copy_(options["s_aux"])
            # A cache has one width for keys and values, and zeros change no product.
            parts = [F.pad(x, (0, head_dim - x.shape[3])) if x.shape[3] < head_dim else x for x in (query, key, value)]
            qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).flatten(1).to(self._dtype)
            queries = rope_and_cache(
                qkv, cache.storage, cache.page_table, batch.rows, batch.positions, self._nope_cache, None, 0.0
            )
            return batch.attend(layer, queries)[None, ..., : value.shape[3]].to(value.dtype).contiguous()

        return run_body(find_body(self.model), attend, batch.tokens, batch.positions).last_hidden_state[0]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def _construct(self, device: torch.device, **options: Any) -> Any:
        config = copy.deepcopy(self.fallback.config)
        with device:
            model = self.fallback.model_class._from_config(
                config, dtype=self._dtype, attn_implementation="eager", **options
            )
        return model.eval().requires_grad_(False)

    def _stage(self, tensors: Tensors) -> Any:
        """A model on the CPU. Only transformers knows how each type's stored tensors become its parameters."""
        with refusing_failures(self.fallback):
            staged, report = self.fallback.model_class.from_pretrained(
                None,
                config=copy.deepcopy(self.fallback.config),
                state_dict=dict(tensors),
                dtype=self._dtype,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        for name in sorted(report["missing_keys"]):
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        for name, stored, needed in sorted(report["mismatched_keys"]):
            raise StartError(f"The tensor {name} has the shape {list(stored)}, but the config needs {list(needed)}.")
        check_all_used(set(report["unexpected_keys"]))
        for name, tensor in staged.named_parameters():
            if tensor.numel():
                check_values(Source(name, tensor.shape, tensor.dtype), tensor)
        if (
            self.model is not None
            and dict(staged.named_parameters()).keys() != dict(self.model.named_parameters()).keys()
        ):
            raise StartError("The checkpoint ties other tensors together than the running model does.")
        return staged

    def _adopt(self, model: Any) -> None:
        register_hook(HOOK)
        set_attention(model, HOOK)
        skip_padding_checks(model)
        if model.config._experts_implementation == "auto":  # Then the self-check would see only one of two forms.
            model.set_experts_implementation("grouped_mm")
        self.model = self.lm_head.model = model.eval().requires_grad_(False)
        state = model.state_dict()  # A trainer's tensors have these names, so they need no staging.
        params = [Param((Source(name, tuple(one.shape), one.dtype),), one.copy_) for name, one in state.items()]
        self.weights.declarations.append(lambda tensors: params)
        self.weights.tensors += state.values()
        self.weights.finalize()
