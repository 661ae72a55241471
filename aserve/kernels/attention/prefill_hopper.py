"""Causal FlashAttention of prompt chunks over the paged cache, on Hopper. Its arguments are those of prefill.py.

It follows FlashAttention-3's schedule, which plain Triton cannot express, so it is written in Gluon. A producer
warpgroup copies paged keys and values into shared memory. Two consumer warpgroups take 64 query rows each, and do the
softmax of one block while the tensor cores still multiply the values of the block before.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from aserve.kernels.attention.online_softmax import INITIAL_MAX, LOG2_E
from aserve.kernels.launch import cdiv, chip, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait

WARPGROUP_M = gl.constexpr(64)  # The rows of one wgmma.
BLOCK_M = gl.constexpr(128)
_BLOCK_N = {96: 128, 128: 128, 256: 64, 512: 32}  # By head_dim. A head of 96 is padded with zeros.
# A wider accumulator would not fit in registers. So two programs split a head of 512, and both compute its QK product.
_MAX_BLOCK_DV = 256
_NUM_STAGES = 2
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # Renamed after Triton 3.6.


@dataclass(frozen=True)
class _ConsumerConfig:
    q_token_stride: int
    q_head_stride: int
    out_token_stride: int
    num_queries_per_kv: int
    head_dim: int
    window: int  # 0 for none, as with `softcap`.
    softcap: float


def is_hopper_prefill_supported(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Keys and values must be 16-bit and laid out alike, in rows that can be copied 16 bytes at a time."""
    head_dim = queries.shape[2]
    return (
        chip(queries.device).capability == 90
        and head_dim in _BLOCK_N
        and keys.dtype == queries.dtype
        and keys.element_size() == 2
        and (keys.shape, keys.stride()) == (values.shape, values.stride())
        and keys.stride(2) == head_dim
        and keys.stride(0) % 8 == 0
    )


def hopper_prefill_attention(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    chunk_bounds: Tensor,
    max_chunks: int,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> None:
    num_tokens, num_heads, head_dim = queries.shape
    _, num_kv_heads, page_size, _ = keys.shape
    num_queries_per_kv, num_chunks = num_heads // num_kv_heads, len(chunk_bounds) - 1
    max_tiles = cdiv(num_tokens * num_queries_per_kv, BLOCK_M.value) + max_chunks - 1
    block_d = next_power_of_2(head_dim)
    block_dv = min(block_d, _MAX_BLOCK_DV)
    config = _ConsumerConfig(
        q_token_stride=queries.stride(0),
        q_head_stride=queries.stride(1),
        out_token_stride=out.stride(0),
        num_queries_per_kv=num_queries_per_kv,
        head_dim=head_dim,
        window=window or 0,
        softcap=softcap or 0.0,
    )
    _hopper_prefill_attention[(max_tiles * num_kv_heads * block_d // block_dv,)](
        out=out,
        queries=queries,
        keys=keys,
        values=values,
        page_table=page_table,
        rows=rows,
        positions=positions,
        chunk_bounds=chunk_bounds,
        scale=scale,
        table_stride=page_table.stride(0),
        CONFIG=config,
        PAGE_STRIDE=keys.stride(0),
        HEAD_STRIDE=keys.stride(1),
        NUM_KV_HEADS=num_kv_heads,
        PAGE_SIZE=page_size,
        NUM_CHUNKS=num_chunks,
        BLOCK_CHUNKS=next_power_of_2(num_chunks),
        BLOCK_N=_BLOCK_N[head_dim],
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        NUM_STAGES=_NUM_STAGES,
        num_warps=4,
        **pdl_options(queries.device),
    )


@launchable
@gluon.jit(do_not_specialize=["table_stride"])
def _hopper_prefill_attention(
    out: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    page_table: gl.tensor,
    rows: gl.tensor,
    positions: gl.tensor,
    chunk_bounds: gl.tensor,
    scale: float,
    table_stride: int,
    CONFIG: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    HEAD_STRIDE: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    NUM_CHUNKS: gl.constexpr,
    BLOCK_CHUNKS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    BLOCK_DV: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program computes BLOCK_DV output columns for BLOCK_M query rows of one chunk and one KV head."""
    NUM_QUERIES_PER_KV: gl.constexpr = CONFIG.num_queries_per_kv
    HEAD_DIM: gl.constexpr = CONFIG.head_dim
    WINDOW: gl.constexpr = CONFIG.window
    pdl_launch_dependents(PDL)
    DV_BLOCKS: gl.constexpr = BLOCK_D // BLOCK_DV
    first_dv = gl.program_id(0) % DV_BLOCKS * BLOCK_DV
    kv_head = gl.program_id(0) // DV_BLOCKS % NUM_KV_HEADS
    chunk = gl.arange(0, BLOCK_CHUNKS, gl.BlockedLayout([1], [32], [4], [0]))
    chunk_starts = gl.load(chunk_bounds + chunk, chunk < NUM_CHUNKS, 0)
    chunk_ends = gl.load(chunk_bounds + chunk + 1, chunk < NUM_CHUNKS, 0)
    tiles_per_chunk = ((chunk_ends - chunk_starts) * NUM_QUERIES_PER_KV + BLOCK_M - 1) // BLOCK_M
    # Tiles are taken in reverse: late ones see the most keys, so they should start first.
    tile = gl.sum(tiles_per_chunk, 0) - 1 - gl.program_id(0) // (DV_BLOCKS * NUM_KV_HEADS)
    if tile < 0:
        if gl.program_id(0) == 0:  # PDL keeps its order if one program waits, so the other idle ones free their SM.
            pdl_wait(PDL)
        return
    is_earlier_chunk = gl.associative_scan(tiles_per_chunk, 0, _add) <= tile
    tile -= gl.sum(gl.where(is_earlier_chunk, tiles_per_chunk, 0), 0)
    bound = chunk_bounds + gl.sum(is_earlier_chunk.to(gl.int32), 0)
    q_start = gl.load(bound)
    q_len = gl.load(bound + 1) - q_start
    pages = page_table + gl.load(rows + q_start) * table_stride

    context_len = gl.load(positions + q_start)
    first_q_pos = context_len + tile * BLOCK_M // NUM_QUERIES_PER_KV
    kv_end = context_len + gl.minimum(((tile + 1) * BLOCK_M - 1) // NUM_QUERIES_PER_KV + 1, q_len)
    kv_start = gl.maximum(first_q_pos - WINDOW + 1, 0) if WINDOW else kv_end * 0
    # Blocks are visited from the last one down. Those from `unmasked_from` to `unmasked_to` in that order need no mask.
    last_block = (kv_end - 1) // BLOCK_N
    num_blocks = last_block + 1 - kv_start // BLOCK_N
    unmasked_from = gl.minimum(gl.maximum(last_block + 1 - (first_q_pos + 1) // BLOCK_N, 1), num_blocks)
    unmasked_to = num_blocks
    if WINDOW:
        first_whole_block = (gl.maximum(kv_end - WINDOW, 0) + BLOCK_N - 1) // BLOCK_N
        unmasked_to = gl.maximum(last_block + 1 - first_whole_block, unmasked_from)

    dtype: gl.constexpr = queries.dtype.element_ty
    shared: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    q_smem = gl.allocate_shared_memory(dtype, [2, WARPGROUP_M, BLOCK_D], shared)
    k_ring = _ring(gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_N, BLOCK_D], shared))
    v_ring = _ring(gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_N, BLOCK_DV], shared))
    pdl_wait(PDL)

    first_head = kv_head * NUM_QUERIES_PER_KV
    q_base = queries + q_start.to(gl.int64) * CONFIG.q_token_stride + first_head * CONFIG.q_head_stride
    out_base = out + q_start.to(gl.int64) * CONFIG.out_token_stride + first_head * HEAD_DIM + first_dv
    work = (q_base, out_base, tile, q_len, context_len, scale, last_block, unmasked_from, unmasked_to, num_blocks)
    cache = (keys + kv_head * HEAD_STRIDE, values + kv_head * HEAD_STRIDE + first_dv, (pages, kv_start, kv_end))
    gl.warp_specialize(
        [
            (_consume, (q_smem.index(0), k_ring, v_ring, work, CONFIG, 0)),
            (_consume, (q_smem.index(1), k_ring, v_ring, work, CONFIG, 1)),
            (_produce, (k_ring, v_ring, cache, num_blocks, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _within_head(mask: gl.tensor, offs_d: gl.tensor, HEAD_DIM: gl.constexpr) -> gl.tensor:
    """`mask` [rows, 1], less the columns among `offs_d` [1, columns] that only pad the head."""
    return mask & (offs_d < HEAD_DIM) if offs_d.shape[1] > HEAD_DIM else mask


@gluon.jit
def _ring(blocks: gl.shared_memory_descriptor) -> gl.tuple:
    """The stages of keys or values, each with a barrier that says it is full and one that says it is free."""
    NUM_STAGES: gl.constexpr = blocks.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), count=128)  # Each of the producer's threads.
        mbarrier.init(free.index(stage), count=2)  # Each consumer.
    return blocks, full, free


@gluon.jit
def _acquire(ring: gl.tuple, step: gl.tensor) -> gl.shared_memory_descriptor:
    blocks, full, _ = ring
    mbarrier.wait(full.index(step % blocks.shape[0]), step // blocks.shape[0] & 1)
    return blocks.index(step % blocks.shape[0])


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor) -> None:
    blocks, _, free = ring
    mbarrier.arrive(free.index(step % blocks.shape[0]), count=1)


@gluon.jit
def _fill(
    ring: gl.tuple,
    step: gl.tensor,
    base: gl.tensor,
    span: gl.tuple,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> None:
    """Rows outside the span become zeros: their slots may hold NaN, which a weight of zero would not cancel."""
    blocks, full, free = ring
    pages, kv_start, kv_end = span
    BLOCK_N: gl.constexpr = blocks.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    kv_pos = ((kv_end - 1) // BLOCK_N - step) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))
    mask = (kv_pos >= kv_start) & (kv_pos < kv_end)
    kv_pos = kv_pos.to(gl.uint32)  # Divides by shifting.
    page_ids = gl.load(pages + kv_pos // PAGE_SIZE, mask, 0)
    row_ptrs = base + page_ids.to(gl.int64) * PAGE_STRIDE + kv_pos % PAGE_SIZE * HEAD_DIM
    offs_d = gl.arange(0, blocks.shape[2], gl.SliceLayout(0, layout))[None, :]
    pointers = row_ptrs[:, None] + offs_d
    stage = step % blocks.shape[0]
    mbarrier.wait(free.index(stage), (step // blocks.shape[0] & 1) ^ 1)
    _async_load(blocks.index(stage), pointers, _within_head(mask[:, None], offs_d, HEAD_DIM), cache_modifier=".cg")
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _produce(
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    cache: gl.tuple,
    num_blocks: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> None:
    """Keys run one block ahead of values, as the consumers use them."""
    keys, values, span = cache
    for step in range(num_blocks + 1):
        if step < num_blocks:
            _fill(k_ring, step, keys, span, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)
        if step > 0:
            _fill(v_ring, step - 1, values, span, PAGE_STRIDE, PAGE_SIZE, HEAD_DIM)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax(
    qk: gl.tensor,
    m_i: gl.tensor,
    l_i: gl.tensor,
    distance: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """`distance` [rows] is each query's position less that of the block's first key."""
    WINDOW: gl.constexpr = CONFIG.window
    SOFTCAP: gl.constexpr = CONFIG.softcap
    if SOFTCAP > 0:
        qk = 1.0 - 2.0 / (gl.exp2(qk * (2.0 * LOG2_E * scale / SOFTCAP)) + 1.0)  # tanh(qk * scale / SOFTCAP)
    factor = SOFTCAP * LOG2_E if SOFTCAP > 0 else scale * LOG2_E
    if MASKED:
        offs_n = gl.arange(0, qk.shape[1], gl.SliceLayout(0, qk.type.layout))[None, :]
        is_seen = offs_n <= distance[:, None]
        if WINDOW:
            is_seen &= offs_n > distance[:, None] - WINDOW
        qk = gl.where(is_seen, qk, float("-inf"))
    m_new = gl.maximum(m_i, gl.max(qk, 1) * factor)
    p = gl.exp2(qk * factor - m_new[:, None])
    alpha = gl.exp2(m_i - m_new)
    return p, alpha, m_new, l_i * alpha + gl.sum(p, 1)


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Two 16-bit weights to a word. Carried around a loop singly, each pair would be split and joined again."""
    low, high = gl.split(weights.reshape(weights.shape[0], weights.shape[1] // 2, 2))
    name: gl.constexpr = "bf16" if dtype == gl.bfloat16 else "f16"
    return gl.inline_asm_elementwise("cvt.rn." + name + "x2.f32 $0, $2, $1;", "=r,r,r", [low, high], gl.int32, True, 1)


@gluon.jit
def _unpack(words: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    p = gl.join(low, high).reshape(words.shape[0], 2 * words.shape[1]).to(dtype, bitcast=True)
    return gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, k_width=2), assert_trivial=True)


@gluon.jit
def _attend_block(
    state: gl.tuple,
    step: gl.tensor,
    inputs: gl.tuple,
    CONFIG: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Scores this step's keys, and adds the values of the step before, whose weights `p` are in the state."""
    acc, p, m_i, l_i = state
    q, k_ring, v_ring, distance, scale = inputs
    keys = _acquire(k_ring, step)
    values = _acquire(v_ring, step - 1)
    qk_layout: gl.constexpr = m_i.type.layout.parent
    p = _unpack(p, values.dtype, acc)
    qk = gl.zeros(p.shape, gl.float32, qk_layout)
    qk = hopper.warpgroup_mma(q, keys.permute((1, 0)), qk, use_acc=False, is_async=True)
    acc = hopper.warpgroup_mma(p, values, acc, is_async=True)
    qk = hopper.warpgroup_mma_wait(1, deps=[qk])
    _release(k_ring, step)
    weights, alpha, m_i, l_i = _softmax(qk, m_i, l_i, distance + step * p.shape[1], scale, CONFIG, MASKED)
    # This returns at once, but it ends a basic block. Within one, ptxas would put the softmax behind the next wait.
    _acquire(v_ring, step - 1)
    acc, p, weights, l_i = hopper.warpgroup_mma_wait(0, deps=[acc, p, weights, l_i])
    _release(v_ring, step - 1)
    acc *= gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc, _pack(weights, p.dtype), m_i, l_i


@gluon.jit
def _consume(
    q_smem: gl.shared_memory_descriptor,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    work: gl.tuple,
    CONFIG: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    q_base, out_base, tile, q_len, context_len, scale, last_block, unmasked_from, unmasked_to, num_blocks = work
    NUM_QUERIES_PER_KV: gl.constexpr = CONFIG.num_queries_per_kv
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    HEAD_DIM: gl.constexpr = CONFIG.head_dim
    BLOCK_D: gl.constexpr = k_ring[0].shape[2]
    BLOCK_DV: gl.constexpr = v_ring[0].shape[2]
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    qk_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_DV, 16])
    first_row = tile * BLOCK_M + CONSUMER * WARPGROUP_M
    offs_m = (first_row + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, blocked)))[:, None]
    offs_d = gl.arange(0, BLOCK_D, gl.SliceLayout(0, blocked))[None, :]
    q_ptrs = q_base + (offs_m // NUM_QUERIES_PER_KV).to(gl.int64) * CONFIG.q_token_stride
    q_ptrs = q_ptrs + offs_m % NUM_QUERIES_PER_KV * CONFIG.q_head_stride + offs_d
    q_smem.store(gl.load(q_ptrs, _within_head(offs_m < q_len * NUM_QUERIES_PER_KV, offs_d, HEAD_DIM), 0.0))
    hopper.fence_async_shared()
    # Where they fit, the queries stay in registers, so that each block reads only keys from shared memory.
    q = q_smem.load(gl.DotOperandLayout(0, qk_layout, k_width=2)) if BLOCK_D == 128 else q_smem

    q_pos = context_len + (first_row + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, qk_layout))) // NUM_QUERIES_PER_KV
    distance = q_pos - last_block * BLOCK_N
    m_i = gl.full([WARPGROUP_M], INITIAL_MAX, gl.float32, gl.SliceLayout(1, qk_layout))
    qk = gl.zeros([WARPGROUP_M, BLOCK_N], gl.float32, qk_layout)
    qk = hopper.warpgroup_mma(q, _acquire(k_ring, 0).permute((1, 0)), qk, use_acc=False)
    _release(k_ring, 0)
    p, _, m_i, l_i = _softmax(qk, m_i, gl.zeros_like(m_i), distance, scale, CONFIG, True)
    p = _pack(p, q_smem.dtype)
    state = (gl.zeros([WARPGROUP_M, BLOCK_DV], gl.float32, acc_layout), p, m_i, l_i)

    inputs = (q, k_ring, v_ring, distance, scale)
    for step in range(1, unmasked_from):
        state = _attend_block(state, step, inputs, CONFIG, True)
    for step in range(unmasked_from, unmasked_to):
        state = _attend_block(state, step, inputs, CONFIG, False)
    if CONFIG.window:
        for step in range(unmasked_to, num_blocks):
            state = _attend_block(state, step, inputs, CONFIG, True)

    acc, p, _, l_i = state
    acc = hopper.warpgroup_mma(_unpack(p, q_smem.dtype, acc), _acquire(v_ring, num_blocks - 1), acc)
    acc *= gl.convert_layout(1.0 / l_i, gl.SliceLayout(1, acc_layout))[:, None]
    out_smem = q_smem if BLOCK_DV == BLOCK_D else q_smem.slice(0, BLOCK_DV, dim=1)
    out_smem.store(acc.to(q_smem.dtype))  # Through shared memory, so that each thread writes 16 bytes at once.
    out_ptrs = out_base + (offs_m // NUM_QUERIES_PER_KV).to(gl.int64) * CONFIG.out_token_stride
    out_ptrs += offs_m % NUM_QUERIES_PER_KV * HEAD_DIM
    offs_dv = gl.arange(0, BLOCK_DV, gl.SliceLayout(0, blocked))[None, :]
    mask = _within_head(offs_m < q_len * NUM_QUERIES_PER_KV, offs_dv, HEAD_DIM)
    gl.store(out_ptrs + offs_dv, out_smem.load(blocked), mask)
