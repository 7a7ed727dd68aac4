"""Each file of the gallery runs, and its check holds."""

import runpy
import sys

import pytest

from tests.support.logged import ROOT

GALLERY = sorted((ROOT / "examples" / "kernels").glob("*.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The log .* has no record")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("script", GALLERY, ids=lambda script: script.stem)
def test_an_example_gives_what_numpy_does(script, target, tmp_path, monkeypatch):
    assert "assert_allclose" in script.read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, target])
    runpy.run_path(str(script))
