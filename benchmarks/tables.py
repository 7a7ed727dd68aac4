"""Keeping the tables in the docs up to date."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"


def read_table(name: str) -> dict[str, list[str]]:
    """The cells of a marked table, by the label of their row."""
    return {label.strip("`"): cells for label, *cells in _cells(name)[2:]}


def read_column(name: str, heading: str) -> dict[str, str]:
    rows = read_table(name).items()
    return {label: cells[_cells(name)[0].index(heading) - 1] for label, cells in rows}


def write_table(name: str, header: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    """Replace the given rows of a marked table, keep its others, and print the new ones."""
    before, _, after = _parts(name)
    lines = (
        _row([f"`{label}`", *cells]) for label, cells in (read_table(name) | dict(rows)).items()
    )
    table = "\n".join([_row(header), _row(["---"] * len(header)), *lines, ""])
    PAGE.write_text(f"{before}<!-- {name} -->\n{table}<!-- end of {name} -->\n{after}")
    print(*(_row([label, *cells]) for label, cells in rows.items()), sep="\n", flush=True)


def _cells(name: str) -> list[list[str]]:
    lines = _parts(name)[1].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def _parts(name: str) -> list[str]:
    return re.split(f"<!-- (?:end of )?{name} -->\n", PAGE.read_text())


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
