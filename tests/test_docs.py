"""The Python examples in the README and the docs run, and their assertions hold."""

import re
import runpy
from math import prod

import pytest

from benchmarks import chart
from benchmarks.tables import read_column
from tests.support.logged import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = re.compile(r"^import .*?\b(torch|onnx)\b", re.MULTILINE)
"""CI installs these last, and then picks the examples that need them by name."""
# By their code, so that one which has not changed since the release runs once.
EXAMPLES = {
    code: f"{page.stem}-{number}" + "-optional" * bool(OPTIONAL.search(code))
    for page in (ROOT / "tests/released_examples.md", *PAGES)
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.get)
@pytest.mark.slow
def test_example(code, tmp_path, monkeypatch):
    assert "assert " in code
    for optional in OPTIONAL.findall(code):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code)
    runpy.run_path(str(script), run_name="__main__")


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page.name,
                anchor,
            )


def test_every_page_is_in_the_readme():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_chart_shows_the_tables_as_they_are():
    rows, drawn = list(chart.summaries()), chart.CHART.read_text()
    for row in rows:
        texts = row.peer, row.rows, *row.figures
        assert all(f">{each}<" in drawn for each in texts), "run python -m benchmarks.chart"
    cells = [x for name in ("gpu", "kinds", "random") for x in read_column(name, "ratio").values()]
    ratios = [float(cell.strip("*×")) for cell in cells]
    # A table's ratio is to the fastest of the peers that the first rows of the chart take apart.
    assert min(row.worst for row in rows[:3]) == pytest.approx(min(ratios), abs=0.006)
    assert prod(ratios) ** (1 / len(ratios)) <= min(rows[0].mean, rows[1].mean)
