"""Our own kernels. They take any head shape and read lengths on the device, so every kind of step can be captured."""

from torch import Tensor

from aserve.attention.base import Attend, AttentionSpec, Backend, Batch, Limits
from aserve.kernels.attention.decode import DecodeAttention
from aserve.kernels.attention.prefill import prefill_attention
from aserve.kernels.launch import interpreting


class TritonBackend(Backend):
    name = "triton"
    captures_decode = True
    captures_prefill = True

    @classmethod
    def refusal(cls, spec: AttentionSpec, limits: Limits) -> str | None:
        return None if limits.device.type == "cuda" or interpreting() else "it needs a GPU"

    def bind(self, batch: Batch) -> Attend:
        spec, page_table = self.spec, batch.page_tables[self.cache_group]
        decode = None
        if batch.max_decodes:
            decode = DecodeAttention(
                page_table=page_table,
                rows=batch.rows,
                positions=batch.positions,
                chunk_bounds=batch.chunk_bounds,
                common_prefixes=batch.common_prefixes,
                max_decodes=batch.max_decodes,
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                v_head_dim=spec.v_head_dim,
                latent=spec.latent,
                dtype=spec.dtype,
                window=spec.window,
            )

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            keys, values = spec.split(cache)
            out = queries.new_empty((queries.shape[0], spec.heads, spec.v_head_dim))
            if decode is not None:
                decode.run(out, queries, keys, values, spec.scale, spec.softcap, sinks)
            if batch.max_chunks:
                prefill_attention(
                    out,
                    queries,
                    keys,
                    values,
                    page_table=page_table,
                    rows=batch.rows,
                    positions=batch.positions,
                    chunk_bounds=batch.chunk_bounds,
                    max_chunks=batch.max_chunks,
                    scale=spec.scale,
                    window=spec.window,
                    softcap=spec.softcap,
                    latent=spec.latent,
                    sinks=sinks,
                    span_ends=batch.span_ends(spec),
                )
            return out

        return attend
