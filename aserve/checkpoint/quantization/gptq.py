"""The configs of GPTQ and AWQ."""

from typing import Any

from aserve.checkpoint.quantization.scheme import Scheme, all_but, matching, read_group_size, require, selecting
from aserve.layers.quant.integer import AWQFormat, GPTQFormat


def read_awq(stored: dict[str, Any]) -> Scheme:
    """AutoAWQ's own file has older names for two entries."""
    bits, group_size = stored.get("bits", stored.get("w_bit", 4)), stored.get("group_size", stored.get("q_group_size"))
    version = str(stored.get("version") or stored.get("format") or "gemm").lower()
    require({"bits": bits, "version": version}, "", bits=(4,), version=("gemm",))
    require(stored, "", backend=("autoawq", "auto", None))
    symmetric = not stored.get("zero_point", True)
    format = AWQFormat("awq", 4, read_group_size(128 if group_size is None else group_size), symmetric)
    return Scheme.of(format, all_but(stored.get("modules_to_not_convert")))


def read_gptq(stored: dict[str, Any]) -> Scheme:
    """`dynamic` maps patterns to other settings, or with "-:" before them to float."""
    dynamic = stored.get("dynamic") or {}
    exceptions = [
        (matching([pattern.removeprefix("+:")]), _gptq_format(stored | changes, f"dynamic.{pattern}."))
        for pattern, changes in dynamic.items()
        if not pattern.startswith("-:")
    ]
    skipped = [pattern.removeprefix("-:") for pattern in dynamic if pattern.startswith("-:")]
    return Scheme.of(_gptq_format(stored, ""), selecting([".*"], skipped), *exceptions)


def _gptq_format(entry: dict[str, Any], place: str) -> GPTQFormat:
    label = str(entry.get("checkpoint_format") or entry.get("format") or "gptq").lower()
    require({"checkpoint_format": label}, place, checkpoint_format=("gptq", "gptq_v2"))
    require(entry, place, bits=(4, 8), pack_dtype=("int32", None), is_marlin_format=(False, None), adapter=(None,))
    group_size = read_group_size(entry.get("group_size", -1), place)
    act_order = bool(entry.get("desc_act")) and group_size is not None and not entry.get("static_groups")
    return GPTQFormat("gptq", entry["bits"], group_size, entry.get("sym", True), act_order, label == "gptq")
