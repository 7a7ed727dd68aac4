"""The Python examples in the README and the docs run, and their assertions hold."""

import re
import runpy

import pytest

from tests.support.logged import ROOT

EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    assert "assert " in EXAMPLES[name]
    for optional in re.findall(r"^import .*?\b(torch|onnx)\b", EXAMPLES[name], re.MULTILINE):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(EXAMPLES[name])
    runpy.run_path(str(script))
