"""The recorded figures of SGLang and vLLM, and how a result compares with them."""

import csv
from pathlib import Path
from typing import Any

Row = dict[str, Any]
LATENCY_WORKLOADS = ("prefill", "long")


def peer_rows(model: str, workload: str) -> list[Row]:
    """The peers that were measured on this, the best one first."""
    lines = Path(__file__).with_name("peers.csv").read_text().splitlines()
    rows = [
        {key: value if key in ("engine", "model", "workload") else float(value) for key, value in row.items() if value}
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
        if (row["model"], row["workload"]) == (model, workload)
    ]
    return sorted(rows, key=_speed, reverse=True)


def headline(row: Row) -> tuple[float, str]:
    """The one figure by which a workload is judged, and its unit."""
    if row["workload"].endswith("start"):
        return row["seconds"], "s"
    return (row["ttft_ms"], "ms") if row["workload"] in LATENCY_WORKLOADS else (row["output_tok_s"], "tok/s")


def speedup(row: Row, other: Row) -> float:
    """Above 1 if the first is faster."""
    return _speed(row) / _speed(other)


def _speed(row: Row) -> float:
    value, unit = headline(row)
    return value if unit == "tok/s" else 1 / value
