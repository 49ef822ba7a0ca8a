"""Writes the results of single_kernels.py between the two marks of docs/reference/benchmarks.md, and draws the chart.

Usage: python benchmarks/table.py [TIMES]
"""

import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "benchmarks.md"
CHART = PAGE.with_suffix(".png")
MARK = "<!-- Written by benchmarks/table.py -->"
PEERS = {"eager": "PyTorch eager", "other layout": "Other layout", "compiled": "`torch.compile`", "JAX": "JAX"}
Row = dict[str, Any]


def ratios(row: Row, side: str) -> list[float]:
    return [theirs / ours for theirs, ours in zip(row["times"][side], row["times"]["ours"], strict=True)]


def speedup(row: Row, side: str = "") -> float:
    """The median speedup over one implementation, or by default over the fastest alternative."""
    return min(statistics.median(ratios(row, name)) for name in ([side] if side else PEERS) if name in row["times"])


def title(row: Row) -> str:
    return f"{row['name']} | {' × '.join(f'{n:,}' for n in row['shape'])}"


def summary(rows: list[Row]) -> Iterator[str]:
    yield (
        "| Kernels | Sizes | Threads | Cases | Speedup over eager | Lowest "
        "| Over the fastest alternative | Lowest | Cases slower |"
    )
    yield "|---" * 9 + "|"
    groups = dict.fromkeys(row["group"] for row in rows)
    for group, sizes, threads in itertools.product(groups, (("medium", "large"), ("small",)), (1, 2)):
        cases = [row for row in rows if (row["group"], row["threads"]) == (group, threads) and row["size"] in sizes]
        if cases:
            eager, fastest = ([speedup(row, side) for row in cases] for side in ("eager", ""))
            figures = " | ".join(f"{statistics.geometric_mean(xs):.2f}× | {min(xs):.2f}×" for xs in (eager, fastest))
            slower = sum(ratio < 1 for ratio in fastest)
            yield f"| {group.capitalize()} | {', '.join(sizes)} | {threads} | {len(cases)} | {figures} | {slower} |"


def table(rows: list[Row]) -> Iterator[str]:
    """A line for each case. A cell has the figure for each thread count, separated by slashes."""
    peers = [side for side in PEERS if any(side in row["times"] for row in rows)]
    names = " | ".join(PEERS[side] for side in peers)
    yield f"| Case | Input | Threads | Time, ms | {names} | Time relative to a copy |"
    yield "|---" * (len(peers) + 5) + "|"
    for case, runs in itertools.groupby(rows, title):
        columns = zip(*(cells(row, peers) for row in runs), strict=True)
        yield f"| {case} | {' | '.join(' / '.join(column) if any(column) else '' for column in columns)} |"


def cells(row: Row, peers: list[str]) -> list[str]:
    speedups = [cell(ratios(row, side)) if side in row["times"] else "fails" * (side in row["wrong"]) for side in peers]
    over_copy = "" if row["size"] == "small" else f"{1 / speedup(row, 'copy'):.1f}×"
    return [str(row["threads"]), f"{1e3 * statistics.median(row['times']['ours']):.3g}", *speedups, over_copy]


def cell(rounds: list[float]) -> str:
    """The median, in bold if we are slower, and half the interquartile range."""
    low, median, high = statistics.quantiles(rounds, method="inclusive")
    return f"{'**' * (median < 1)}{median:.2f}×{'**' * (median < 1)} ±{(high - low) / 2 / median:.0%}"


def draw(rows: list[Row]) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, side, label in zip(
        figure.subplots(1, 2, sharey=True), ("eager", ""), ("PyTorch eager", "the fastest alternative"), strict=True
    ):
        for group in dict.fromkeys(row["group"] for row in rows):
            speeds = sorted(speedup(row, side) for row in rows if row["group"] == group and row["size"] != "small")
            axes.plot([100 * (k + 0.5) / len(speeds) for k in range(len(speeds))], speeds, ".", label=group)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"Speedup over {label}", xlabel="Cases from worst to best, %", yscale="log")
        axes.set_yticks(ticks := [0.25, 0.5, 1, 2, 4, 8, 16, 32], [f"{tick:g}×" for tick in ticks])
        axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(CHART, dpi=100)


def main(path: str = "out/race.jsonl") -> None:
    head, *records = map(json.loads, Path(path).read_text().splitlines())
    order = list(dict.fromkeys(map(title, records)))
    latest = {(order.index(title(row)), row["threads"]): row for row in records}
    rows = [latest[key] for key in sorted(latest)]
    lines = [f"{head['machine']}.", "", *summary(rows), "", f"![Medium and large cases, sorted by speed]({CHART.name})"]
    for group in dict.fromkeys(row["group"] for row in rows):
        lines += ["", f"#### {group.capitalize()}", "", *table([row for row in rows if row["group"] == group])]
    before, _, after = PAGE.read_text("utf-8").split(MARK)
    PAGE.write_text("\n".join([before + MARK, *lines, MARK + after]), "utf-8")
    draw(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
