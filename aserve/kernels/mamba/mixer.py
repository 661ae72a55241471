"""A Mamba-2 layer's work between its input projection and its norm, for all of a step's decodes and chunks."""

from torch import Tensor

from aserve.kernels.launch import (
    custom_op,
)
from aserve.kernels.mamba.decode import mamba_decode
from aserve.kernels.mamba.reference import reference_mamba
from aserve.kernels.mamba.scan import mamba_chunks
from aserve.kernels.mamba.state import MambaShape, MambaWeights
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)


def mamba(
    zxbcdt: Tensor,
    weights: MambaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: MambaShape,
    *,
    max_chunks: int,
    commits: bool = True,
    use_triton: bool,
) -> Tensor:
    """Returns [tokens, inner_size], already gated. Unless it `commits`, decodes leave the recurrent state as it is."""
    out = zxbcdt.new_empty((zxbcdt.shape[0], shape.inner_size))
    inputs = [zxbcdt, paged.page_table, paged.slot_positions, step.rows, step.positions, step.chunk_bounds]
    mamba_op(
        out, paged.storage, inputs, step.state_lengths, list(weights), list(shape), max_chunks, commits, use_triton
    )
    return out


@custom_op("out", "storage")
def mamba_op(
    out: Tensor,
    storage: Tensor,
    inputs: list[Tensor],
    state_lengths: Tensor | None,
    weight_list: list[Tensor],
    sizes: list[int],
    max_chunks: int,
    commits: bool,
    use_triton: bool,
) -> None:
    """A custom op takes lists, but no named tuples."""
    zxbcdt, page_table, slot_positions, rows, positions, chunk_bounds = inputs
    weights, paged = MambaWeights(*weight_list), PagedState(storage, page_table, slot_positions)
    step, shape = StepIndices(rows, positions, chunk_bounds, state_lengths), MambaShape(*sizes)
    (mamba_decode if use_triton else reference_mamba)(out, zxbcdt, weights, paged, step, shape, commits)
    if use_triton and max_chunks:
        mamba_chunks(out, zxbcdt, weights, paged, step, shape, max_chunks)
