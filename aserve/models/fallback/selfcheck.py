"""Compares the fallback with transformers' plain forward pass, on two short prompts that are cut up and mixed.

Whatever a model passes between tokens other than through the attention hook then comes from the wrong token.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from aserve.attention.base import AttentionLayer, Batch, Layout, Limits
from aserve.attention.reference import TorchBackend
from aserve.attention.selfcheck import TOLERANCE
from aserve.models.fallback.decoder import LEAST_CONTEXT, TransformersDecoder, refusing_failures
from aserve.models.fallback.hook import HOOK, set_attention

_LENGTH = 12
# Each step's runs, as a prompt, a start and an end.
_STEPS = (
    ((0, 0, 5), (1, 0, 3)),
    ((1, 3, 4), (0, 5, 8)),
    ((0, 8, 9), (1, 4, 5)),
    ((0, 9, 10), (1, 5, 9)),
    ((1, 9, 12), (0, 10, 12)),
)
_NARROW = (torch.bfloat16, torch.float16)


class _InFloat32(TorchDispatchMode):
    """Widens each operation's inputs. In 16 bits, the rounding of many layers would hide a small fault."""

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _NARROW else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value

        if not op.is_view:
            arguments, options = tree_map(widen, (arguments, options))
        return op(*arguments, **options or {})


def prove(decoder: TransformersDecoder) -> None:
    """Before the KV pool is allocated. It also finds out whether steps can be captured."""
    fallback, model, vocab_size = decoder.fallback, decoder.model, decoder.lm_head.vocab_size
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(vocab_size // 16, vocab_size // 2, (2, _LENGTH), generator=random, device="cpu")
    prompts = prompts.to(model.device)
    with refusing_failures(fallback), _InFloat32():
        set_attention(model, "eager")
        expected = model(input_ids=prompts, use_cache=False).logits
        set_attention(model, HOOK)
        if expected.shape[2] != vocab_size:
            raise fallback.refusal(f"it gives {expected.shape[2]} logits for a vocabulary of {vocab_size}")
        batches = _batches(decoder, prompts)
        logits = torch.empty_like(expected)
        for batch in batches:
            logits[batch.rows - 1, batch.positions] = decoder.compute_logits(decoder(batch))
    # Relative to each token's spread. A fault shows in both prompts, and a near tie between experts in only one.
    error = ((logits - expected).std(2) / expected.std(2)).amax(1).min()
    if not error <= TOLERANCE[torch.float32 if model.dtype == torch.float32 else torch.float16]:
        raise fallback.refusal(
            f"its logits over paged attention differ by {error:.1%} from those of transformers' plain forward pass"
        )

    def run_as_served() -> None:
        hidden = decoder(replace(batches[0], attend=lambda layer, queries: queries))
        decoder.compute_logits(hidden.to(model.dtype))

    _give_caches(decoder, batches[0].page_tables[0])
    with refusing_failures(fallback):
        run_as_served()
        if model.device.type == "cuda" and _waits_for_device(run_as_served):
            fallback.eager_cause = "the model's code waits for the GPU"


def _give_caches(decoder: TransformersDecoder, page_table: Tensor) -> None:
    for spec, cache, _ in decoder.hooked_layers:
        shape = spec.cache_shape(len(page_table), LEAST_CONTEXT)
        cache.storage, cache.page_table = page_table.new_zeros(shape, dtype=spec.dtype), page_table


def _batches(decoder: TransformersDecoder, prompts: Tensor) -> list[Batch]:
    """Gives every layer a cache of its own, in which row i has page i."""
    device = prompts.device
    limits = Limits(device, LEAST_CONTEXT, len(prompts), LEAST_CONTEXT)
    page_tables = torch.arange(len(prompts) + 1, dtype=torch.int32, device=device).view(1, -1, 1)
    _give_caches(decoder, page_tables[0])

    def make_batch(runs: tuple[tuple[int, int, int], ...]) -> Batch:
        rows, starts, counts = map(list, zip(*((one + 1, start, end - start) for one, start, end in runs), strict=True))
        token_rows = page_tables.new_tensor(
            [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        )
        positions = page_tables.new_tensor([position for _, start, end in runs for position in range(start, end)])
        batch = Batch(
            tokens=prompts[token_rows - 1, positions],
            positions=positions,
            rows=token_rows,
            page_tables=page_tables,
            chunk_bounds=page_tables.new_tensor(list(accumulate(counts, initial=0))),
            common_prefixes=page_tables.new_zeros((3, 0)),
            max_decodes=0,
            max_chunks=len(runs),
            captured=False,
            layout=Layout(0, rows, starts, counts, page_tables.cpu().numpy()),
        )
        specs = {layer.spec for layer in decoder.hooked_layers}
        bound = {spec: TorchBackend(spec, limits).bind(batch) for spec in specs}

        def attend(layer: AttentionLayer, queries: Tensor) -> Tensor:
            return bound[layer.spec](queries, layer.cache.storage, layer.sinks)

        return replace(batch, attend=attend)

    return [make_batch(runs) for runs in _STEPS]


def _waits_for_device(work: Callable[[], None]) -> bool:
    """A capture would tell as well, but one that fails can leave torch's allocator unusable."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
