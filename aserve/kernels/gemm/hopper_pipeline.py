"""The main loop of our large GEMMs on Hopper, which are persistent and warp-specialized, and so written in Gluon.

In each SM a producer fills a ring of stages in shared memory, and runs on into the next tile. Two consumer warpgroups
multiply 64 rows each by two halves of 128 weight rows. The halves may be a gate's rows and the up projection's.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from aserve.kernels.launch import chip

WARPGROUP_M = gl.constexpr(64)  # The rows of one wgmma.
BLOCK_M = gl.constexpr(128)
HALF_N = gl.constexpr(128)
BLOCK_K = gl.constexpr(64)
_NUM_STAGES = gl.constexpr(4)
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


def is_hopper_gemm_supported(*matrices: Tensor) -> bool:
    """Rows of 16-bit floats must begin at multiples of 16 bytes."""
    return chip(matrices[0].device).capability == 90 and all(
        one.element_size() == 2 and one.shape[-1] % 8 == one.stride(-2) % 8 == one.data_ptr() % 16 == 0
        for one in matrices
    )


def descriptor(matrix: Tensor, rows: gl.constexpr, columns: gl.constexpr) -> TensorDescriptor:
    """For TMA copies of such tiles. What lies outside the matrix reads as zero, and is not written."""
    return TensorDescriptor.from_tensor(matrix, [rows.value, columns.value], _SHARED.value)


@gluon.jit
def allocate(dtype: gl.constexpr, PRODUCER_ARRIVALS: gl.constexpr) -> gl.tuple:
    """The ring, whose stages each have a barrier for being full and one for being free, and each consumer's output."""
    x_tiles = gl.allocate_shared_memory(dtype, [_NUM_STAGES, BLOCK_M, BLOCK_K], _SHARED)
    w_tiles = gl.allocate_shared_memory(dtype, [_NUM_STAGES, 2 * HALF_N, BLOCK_K], _SHARED)
    out_tiles = gl.allocate_shared_memory(dtype, [2, WARPGROUP_M, HALF_N], _SHARED)
    full = gl.allocate_shared_memory(gl.int64, [_NUM_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_NUM_STAGES):
        mbarrier.init(full.index(stage), count=PRODUCER_ARRIVALS)
        mbarrier.init(free.index(stage), count=2)  # Each consumer.
    hopper.fence_async_shared()
    return (x_tiles, w_tiles, full, free), out_tiles


@gluon.jit
def load_weights(
    ring: gl.tuple,
    step: gl.tensor,
    weight: tma.tensor_descriptor,
    first_rows: gl.tuple,
    start_k: gl.tensor,
    X_BYTES: gl.constexpr,
) -> gl.tuple:
    """Returns where the step's activations go, and the barrier to tell. X_BYTES of them will come by TMA."""
    x_tiles, w_tiles, full, free = ring
    stage = step % _NUM_STAGES
    mbarrier.wait(free.index(stage), (step // _NUM_STAGES & 1) ^ 1)
    mbarrier.expect(full.index(stage), X_BYTES + 2 * weight.block_type.nbytes)
    for half in gl.static_range(2):
        w_tile = w_tiles.index(stage).slice(half * HALF_N, HALF_N)
        tma.async_copy_global_to_shared(weight, [first_rows[half], start_k], full.index(stage), w_tile)
    return x_tiles.index(stage), full.index(stage)


@gluon.jit
def multiply_tile(ring: gl.tuple, first_step: gl.tensor, K_BLOCKS: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tuple:
    """This consumer's products with each half, [WARPGROUP_M, HALF_N] in float32."""
    x_tiles, w_tiles, full, free = ring
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF_N, 16])
    acc = hopper.warpgroup_mma_init(gl.zeros([WARPGROUP_M, 2 * HALF_N], gl.float32, layout))
    for step in range(first_step, first_step + K_BLOCKS):
        stage = step % _NUM_STAGES
        mbarrier.wait(full.index(stage), step // _NUM_STAGES & 1)
        x_tile = x_tiles.index(stage).slice(CONSUMER * WARPGROUP_M, WARPGROUP_M)
        acc = hopper.warpgroup_mma(x_tile, w_tiles.index(stage).permute((1, 0)), acc, is_async=True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))  # The step before is done.
        mbarrier.arrive(free.index((step + _NUM_STAGES - 1) % _NUM_STAGES), count=1, pred=step > first_step)
    sums = hopper.warpgroup_mma_wait(0, deps=[acc])
    mbarrier.arrive(free.index((first_step + K_BLOCKS - 1) % _NUM_STAGES), count=1)
    return gl.split(sums.reshape([WARPGROUP_M, 2, HALF_N]).permute((0, 2, 1)))


@gluon.jit
def skip_tile(ring: gl.tuple, first_step: gl.tensor, K_BLOCKS: gl.constexpr) -> None:
    """For a consumer that has no rows in it."""
    _, _, full, free = ring
    for step in range(first_step, first_step + K_BLOCKS):
        mbarrier.wait(full.index(step % _NUM_STAGES), step // _NUM_STAGES & 1)
        mbarrier.arrive(free.index(step % _NUM_STAGES), count=1)
