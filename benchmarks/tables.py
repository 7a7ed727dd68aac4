"""Keeping the tables in the docs up to date."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"


def write_table(name: str, header: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    """Replace the given rows of a marked table, keep its others, and print it."""
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, table, after = re.split(f"{start}|{end}", PAGE.read_text())
    lines = {line.split("|")[1].strip(): line for line in table.splitlines()[2:]}
    lines |= {f"`{label}`": _row([f"`{label}`", *cells]) for label, cells in rows.items()}
    table = "\n".join([_row(header), _row(["---"] * len(header)), *lines.values(), ""])
    PAGE.write_text(before + start + table + end + after)
    print(table)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
