"""Print the recorded results beside the peers' as Markdown, and draw them as one SVG chart."""

import argparse
import json
from html import escape
from pathlib import Path

from bench.peers import Row, headline, peer_rows, speedup
from bench.shapes import SHAPES
from bench.workloads import EXTRA, STANDARD

Results = dict[tuple[str, str], Row]
_COLOURS = {"aserve": "#0b6bcb", "SGLang": "#e08a1e", "vLLM": "#8a939e"}


def read_results(path: Path) -> Results:
    """The latest row of each model and workload, among those at full size and with default flags."""
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    return {(row["model"], row["workload"]): row for row in rows if not row.keys() & {"layers", "shrink", "flags"}}


def table(results: Results) -> str:
    lines = [
        "| Model | Workload | aserve | SGLang | vLLM | Speed against the better peer | First token, ms | Stall, ms |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for model in SHAPES:
        for workload in (*STANDARD, *EXTRA, "start", "cold-start"):
            if not (row := results.get((model, workload))):
                continue
            peers = peer_rows(model, workload)
            by_engine = {peer["engine"]: _figure(peer) for peer in peers}
            cells = [model, f"{workload}, {headline(row)[1]}", _figure(row)]
            cells += [by_engine.get("SGLang", ""), by_engine.get("vLLM", "")]
            cells.append(f"{speedup(row, peers[0]):.2f}" if peers else "")
            for key in ("ttft_ms", "stall_ms"):
                shown = headline(row)[1] == "tok/s"
                cells.append(f"{row[key]:,.0f}" + (f" ({peers[0][key]:,.0f})" if peers else "") if shown else "")
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"The better peer's latencies are in brackets. aserve ran on: {_hardware(results)}."])


def chart(results: Results) -> str:
    """A panel for each workload and a row for each model. Bars are speeds relative to the better peer."""
    cells = {key: row for key, row in results.items() if key[1] in STANDARD and peer_rows(*key)}
    models = [model for model in SHAPES if any(key[0] == model for key in cells)]
    longest = max([1.0, *(speedup(row, peer_rows(*key)[0]) for key, row in cells.items())])
    left, top, panel, band, bar = 124, 78, 160, 54, 13
    width, height = left + panel * len(STANDARD), top + band * len(models)

    shapes = [f'<rect width="{width}" height="{height}" rx="6" fill="white"/>']
    shapes.append(_text(12, 22, f"Speed through HTTP on {_hardware(cells)}. Longer is faster.", size=14))
    for i, (engine, colour) in enumerate(_COLOURS.items()):
        shapes.append(f'<rect x="{12 + 80 * i}" y="33" width="11" height="11" fill="{colour}"/>')
        shapes.append(_text(28 + 80 * i, 43, engine))
    for column, workload in enumerate(STANDARD):
        unit = "ms" if workload == "prefill" else "tok/s"
        shapes.append(_text(left + panel * column, top - 9, f"{workload} ({unit})"))
    shapes += [_text(12, top + band * i + 25, model) for i, model in enumerate(models)]
    for (model, workload), row in cells.items():
        peers = peer_rows(model, workload)
        for entry in [{**row, "engine": "aserve"}, *peers]:
            x = left + panel * STANDARD.index(workload)
            y = top + band * models.index(model) + (bar + 1) * list(_COLOURS).index(entry["engine"])
            length = round((panel - 48) * speedup(entry, peers[0]) / longest)
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="{bar}" fill="{_COLOURS[entry["engine"]]}"/>')
            shapes.append(_text(x + length + 4, y + bar - 3, _figure(entry), size=10))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: int, y: int, text: str, size: int = 12) -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}" fill="#1f2328">{escape(text)}</text>'


def _figure(row: Row) -> str:
    value = headline(row)[0]
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _hardware(results: Results) -> str:
    return ", ".join(sorted({row["hardware"] for row in results.values()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path("bench/results.jsonl"), help="from bench.yardstick")
    parser.add_argument("--chart", type=Path, default=Path("docs/performance.svg"), help="where to write the chart")
    args = parser.parse_args()
    if not args.results.exists() or not (results := read_results(args.results)):
        parser.error(f"{args.results} has no full-size results; record some with bench.yardstick --append")
    print(table(results))
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    args.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
