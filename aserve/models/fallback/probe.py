"""One pass on the meta device, which finds what each layer asks of attention before any weight is read.

It is as long as the context, and so also refuses what the start's short prompts could not show, such as attention that
turns sparse far out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionMaskInterface

from aserve.attention.base import AttentionSpec
from aserve.models.fallback.choice import Fallback
from aserve.models.fallback.hook import find_body, register_hook, run_body, set_attention

_PROBE = "aserve_probe"
_INERT_OPTIONS = {"position_ids", "cache_position", "attention_mask"}


class Probe(NamedTuple):
    specs: list[AttentionSpec]  # For each call of the hook.
    output_class: Any  # What the body returns.
    hidden_size: int
    reads_on_host: bool
    token_bytes: int  # In the widest activation.


class _MetaValues(TorchDispatchMode):
    """Meta tensors have no values. Code that asks for some gets zeros."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self._num_tokens = num_tokens
        self.were_read = False
        self.token_bytes = 0
        self.token_counters = 0  # Calls of `arange` over the step's tokens.

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        aten, options = torch.ops.aten, options or {}
        if arguments and isinstance(first := arguments[0], Tensor) and first.is_meta:
            to_host = op is aten._to_copy.default and options.get("device") == torch.device("cpu")
            if to_host or op in (aten._local_scalar_dense.default, aten.nonzero.default):
                self.were_read = True
                if op is aten.nonzero.default:
                    return first.new_empty((0, first.dim()), dtype=torch.int64)
                zeros = torch.zeros_like(first, device="cpu", dtype=options.get("dtype"))
                return zeros if to_host else zeros.item()
        result = op(*arguments, **options)
        self.token_counters += op.overloadpacket is aten.arange and len(result) == self._num_tokens
        if isinstance(result, Tensor) and self._num_tokens in result.shape[:2]:
            self.token_bytes = max(self.token_bytes, result.nbytes // self._num_tokens)
        return result


def _describe_mask(mask_function: Callable[..., Tensor], kv_length: int, dtype: torch.dtype, **options: Any) -> Tensor:
    mask: Any = torch.empty((1, 1, kv_length, kv_length), dtype=dtype, device="meta")
    mask.rule, mask.window = mask_function, options.get("local_size")
    return mask


def _is_causal_window(mask: Any, context_length: int) -> bool:
    if not hasattr(mask, "rule"):  # The model has made or changed it itself.
        return False
    keys = torch.arange(context_length, device="cpu")
    queries = torch.linspace(0, context_length - 1, 8, device="cpu").long()[:, None]
    visible = mask.rule(keys[0], keys[0], queries, keys)
    expected = (keys <= queries) & (keys > queries - (mask.window or context_length))
    return not visible.is_meta and bool((visible == expected).all())


def probe(fallback: Fallback, model: Any, context_length: int) -> Probe:
    """`model` is on the meta device."""
    specs: list[AttentionSpec] = []
    num_tokens = (context_length - 1) | 1  # Odd, unlike a model's own sizes.
    values, counters = _MetaValues(num_tokens), set()

    def record(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any
    ) -> Tensor:
        mask = options.get("attention_mask", mask)
        sinks = options.pop("s_aux", None)
        if unknown := [name for name in options.keys() - _INERT_OPTIONS if isinstance(options[name], Tensor)]:
            raise fallback.refusal(f"its attention takes {min(unknown)}, which paged attention does not")
        is_causal = getattr(module, "is_causal", True) if mask is None else _is_causal_window(mask, context_length)
        if not is_causal or query.shape[2] != num_tokens or key.shape[2] != num_tokens:
            raise fallback.refusal("its attention is not causal over the whole context or a sliding window")
        # Models differ in whether they pass their window on, but the mask decides it in transformers' plain pass.
        window = options.get("sliding_window") if mask is None else mask.window
        head_dim = max(query.shape[3], value.shape[3])
        spec = AttentionSpec(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=head_dim,
            v_head_dim=head_dim,
            dtype=model.dtype,
            scale=float(options.get("scaling") or query.shape[3] ** -0.5),
            window=window if window and window < context_length else None,
            softcap=options.get("softcap") or None,
            sinks=sinks is not None,
        )
        specs.append(spec)
        counters.add(values.token_counters)
        return query.new_empty((1, num_tokens, spec.heads, value.shape[3]))

    register_hook(_PROBE)
    AttentionMaskInterface.register(_PROBE, _describe_mask)
    set_attention(model, _PROBE)
    tokens = torch.empty(num_tokens, dtype=torch.int64, device="meta")
    with values:
        # Without an `attention_mask`, transformers would add a rule for packed sequences to the masks.
        output = run_body(find_body(model), record, tokens, tokens, attention_mask=tokens[None])
    if not specs:
        raise fallback.refusal("its layers do not use transformers' attention hook")
    if len(counters) > 1:
        raise fallback.refusal("its layers count tokens themselves instead of using the positions that they are given")
    return Probe(specs, type(output), output.last_hidden_state.shape[2], values.were_read, values.token_bytes)
