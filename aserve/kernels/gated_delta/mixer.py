"""A Gated DeltaNet layer's work between its projections, for all of a step's decodes and chunks."""

from torch import Tensor

from aserve.kernels.gated_delta.blocks import prepare_blocks
from aserve.kernels.gated_delta.decode import gated_delta_decode
from aserve.kernels.gated_delta.reference import reference_gated_delta
from aserve.kernels.gated_delta.scan import gated_norm, scan_chunks
from aserve.kernels.gated_delta.state import GatedDeltaShape, GatedDeltaWeights
from aserve.kernels.launch import custom_op
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)


def gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    *,
    eps: float,
    gate_activation: str,
    max_chunks: int,
    commits: bool = True,
    use_triton: bool,
) -> Tensor:
    """Returns [tokens, num_v_heads * head_v_dim]. Unless it `commits`, decodes leave the recurrent state as it is."""
    out = qkvz.new_empty((qkvz.shape[0], shape.num_v_heads * shape.head_v_dim))
    gated_delta_op(
        out,
        paged.storage,
        inputs=[qkvz, ba, paged.page_table, paged.slot_positions, step.rows, step.positions, step.chunk_bounds],
        state_lengths=step.state_lengths,
        weight_list=list(weights),
        sizes=list(shape),
        eps=eps,
        gate_activation=gate_activation,
        max_chunks=max_chunks,
        commits=commits,
        use_triton=use_triton,
    )
    return out


@custom_op("out", "storage")
def gated_delta_op(
    out: Tensor,
    storage: Tensor,
    inputs: list[Tensor],
    state_lengths: Tensor | None,
    weight_list: list[Tensor],
    sizes: list[int],
    eps: float,
    gate_activation: str,
    max_chunks: int,
    commits: bool,
    use_triton: bool,
) -> None:
    """A custom op takes lists, but no named tuples."""
    qkvz, ba, page_table, slot_positions, rows, positions, chunk_bounds = inputs
    weights, shape = GatedDeltaWeights(*weight_list), GatedDeltaShape(*sizes)
    paged, step = (
        PagedState(storage, page_table, slot_positions),
        StepIndices(rows, positions, chunk_bounds, state_lengths),
    )
    if not use_triton:
        reference_gated_delta(out, qkvz, ba, weights, paged, step, shape, eps, gate_activation, commits)
        return
    gated_delta_decode(out, qkvz, ba, weights, paged, step, shape, eps, gate_activation, commits)
    if max_chunks:
        blocks = prepare_blocks(qkvz, ba, weights, paged, step, shape, max_chunks)
        scan_chunks(out, qkvz, blocks, paged, step, shape, max_chunks)
        gated_norm(out, qkvz[:, shape.conv_channels :], weights.norm, chunk_bounds, eps, gate_activation)
