"""Draw the README's chart from the tables in docs/benchmarks.md. It needs no GPU.

uv run --with matplotlib python -m benchmarks.chart
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.tables import ROOT, read_column

CHART = ROOT / "docs" / "speed.svg"
_SINGLE = "gpu", "kinds", "random"
# The peer, what its rows are, and the tables with its column and ours. With none of ours, the
# column holds ratios.
_PEERS = [
    ("eager PyTorch", "single operators", _SINGLE, "PyTorch, µs", "ours, µs"),
    ("torch.compile, max-autotune", "single operators", _SINGLE, "torch.compile, µs", "ours, µs"),
    ("Helion", "kernels that it has", ("gpu", "kinds", "attention"), "Helion, µs", "ours, µs"),
    ("cuDNN or FlexAttention", "kinds of attention", ("attention",), "ratio", None),
    ("best of eager and compile", "model operators", ("operators",), "ratio", None),
    ("eager PyTorch", "whole models", ("models",), "eager, µs", "backend, µs"),
    ("torch.compile", "whole models", ("models",), "torch.compile, µs", "backend, µs"),
]
_UNEVEN = "hstu", "hstu_no_tma"
"""Their peer pads a jagged batch, and so does far more work."""


class Summary(NamedTuple):
    peer: str
    rows: str
    mean: float
    worst: float
    worst_row: str

    @property
    def figures(self) -> tuple[str, str]:
        return f"{self.mean:.2f}×", f"{self.worst:.2f}× {self.worst_row}"


def summaries() -> Iterator[Summary]:
    """For each peer that has figures."""
    for peer, kind, tables, column, own in _PEERS:
        theirs, ours = _numbers(tables, column), _numbers(tables, own) if own else {}
        if ratios := {x: n / ours.get(x, 1) for x, n in theirs.items() if x not in _UNEVEN}:
            worst, mean = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
            yield Summary(peer, f"{len(ratios)} {kind}", mean, ratios[worst], worst)


def _numbers(tables: Sequence[str], column: str) -> dict[str, float]:
    cells = [
        (f"{table} {row}" if row.isdigit() else row, cell)
        for table in tables
        for row, cell in read_column(table, column).items()
    ]
    return {row: float(found[0]) for row, cell in cells if (found := re.search(r"[\d.]+", cell))}


def draw(rows: list[Summary]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, axes = pyplot.subplots(figsize=(8.6, 1 + 0.56 * len(rows)), layout="constrained")
    bars = (-0.19, "geometric mean", "#2f6db5"), (0.19, "worst row", "#a9c4e4")
    for n, (shift, label, colour) in enumerate(bars):
        places, ratios = [y + shift for y in range(len(rows))], [(x.mean, x.worst)[n] for x in rows]
        drawn = axes.barh(places, ratios, 0.36, label=label, color=colour)
        backing = {"color": "white", "pad": 0.5}
        axes.bar_label(drawn, [x.figures[n] for x in rows], padding=4, fontsize=9, bbox=backing)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(rows)), [f"{x.peer}\n{x.rows}" for x in rows])
    axes.set(xlim=(0, 1.2 * max(x.mean for x in rows)), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("the peer's time over autosched's, on an H100 (above 1, autosched is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(
        CHART, bbox_inches="tight", pad_inches=0.2, metadata={"Date": None, "Creator": None}
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    draw(rows := list(summaries()))
    for row in rows:
        print(f"{row.peer}, {row.rows}: {', worst '.join(row.figures)}")


if __name__ == "__main__":
    main()
