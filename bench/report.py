"""Print the recorded results beside the peers' as Markdown, and draw them as one SVG chart."""

import argparse
import json
from html import escape
from pathlib import Path

from bench.peers import LATENCY_WORKLOADS, Row, headline, peer_rows, speedup
from bench.shapes import SHAPES
from bench.workloads import EXTRA, STANDARD

Results = dict[tuple[str, str], Row]
_COLOURS = {"aserve": "#0b6bcb", "aserve, where it loses": "#d1242f", "Best of SGLang and vLLM": "#8a939e"}


def read_results(path: Path) -> Results:
    """The latest row of each model and workload, among those at full size and with default flags."""
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    return {(row["model"], row["workload"]): row for row in rows if not row.keys() & {"layers", "shrink", "flags"}}


def table(results: Results) -> str:
    lines = [
        "| Model | Workload | aserve | Best peer | Speed against it | First token, ms | Stall, ms | Commit |",
        "|---|---|--:|---|--:|--:|--:|---|",
    ]
    for model in SHAPES:
        for workload in (*STANDARD, *EXTRA, "start", "cold-start"):
            if not (row := results.get((model, workload))):
                continue
            peers = peer_rows(model, workload)
            cells = [model, f"{workload}, {headline(row)[1]}", _figure(row), "", ""]
            if peers:
                peer = peers[0]
                ratio = speedup(row, peer)
                cells[3:] = f"{_figure(peer)}, {peer['engine']}", f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"
            for key in ("ttft_ms", "stall_ms"):
                shown = headline(row)[1] == "tok/s" and key in row
                cells.append(_latency(row[key], [peer[key] for peer in peers]) if shown else "")
            lines.append(f"| {' | '.join([*cells, row.get('commit', '')])} |")
    return "\n".join(lines)


def chart(results: Results) -> str:
    """A panel for each workload and a row for each model. Bars are speeds relative to the best peer."""
    cells = {key: row for key, row in results.items() if key[1] in STANDARD and peer_rows(*key)}
    models = [model for model in SHAPES if any(key[0] == model for key in cells)]
    longest = max([1.0, *(speedup(row, peer_rows(*key)[0]) for key, row in cells.items())])
    left, top, panel, band, bar = 124, 78, 124, 38, 13
    width, height = left + panel * len(STANDARD), top + band * len(models)

    shapes = [f'<rect width="{width}" height="{height}" rx="6" fill="white"/>']
    title = f"Speed through HTTP on {_hardware(cells)}. Longer is faster. * may understate the peer."
    shapes.append(_text(12, 22, title, size=14))
    for i, (name, colour) in enumerate(_COLOURS.items()):
        shapes.append(f'<rect x="{12 + 160 * i}" y="33" width="11" height="11" fill="{colour}"/>')
        shapes.append(_text(28 + 160 * i, 43, name))
    for column, workload in enumerate(STANDARD):
        unit = "ms" if workload in LATENCY_WORKLOADS else "tok/s"
        shapes.append(_text(left + panel * column, top - 9, f"{workload} ({unit})"))
    shapes += [_text(12, top + band * i + 18, model) for i, model in enumerate(models)]
    winning, losing, of_peer = _COLOURS.values()
    for (model, workload), row in cells.items():
        peer = peer_rows(model, workload)[0]
        for i, (entry, colour) in enumerate([(row, winning if speedup(row, peer) >= 1 else losing), (peer, of_peer)]):
            x, y = left + panel * STANDARD.index(workload), top + band * models.index(model) + (bar + 1) * i
            length = round((panel - 48) * speedup(entry, peer) / longest)
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="{bar}" fill="{colour}"/>')
            shapes.append(_text(x + length + 4, y + bar - 3, _figure(entry), size=10))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: int, y: int, text: str, size: int = 12) -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}" fill="#1f2328">{escape(text)}</text>'


def _figure(row: Row) -> str:
    value = headline(row)[0]
    return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") + "*" * ("doubtful" in row)


def _latency(ms: float, peers_ms: list[float]) -> str:
    if not peers_ms:
        return f"{ms:,.0f}"
    lowest = round(min(peers_ms))
    return (f"**{ms:,.0f}**" if round(ms) > lowest else f"{ms:,.0f}") + f" ({lowest:,})"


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
