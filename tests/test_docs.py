"""The Python examples in the README and the docs run, and their assertions hold."""

import re
import runpy

import pytest

from tests.support.logged import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_example(name, tmp_path, monkeypatch):
    assert "assert " in EXAMPLES[name]
    for optional in re.findall(r"^import .*?\b(torch|onnx)\b", EXAMPLES[name], re.MULTILINE):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(EXAMPLES[name])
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
