"""The API page is a promise: each call keeps the signature that it gives."""

import inspect
import re
from functools import reduce
from importlib import import_module

import pytest

from tests.support.logged import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text()
SECTIONS = dict(re.findall(r"^## `(.+?)`\n(.*?)(?=^## )", PAGE, re.DOTALL | re.MULTILINE))
WHOLLY_PUBLIC = "autosched", "autosched.workloads", "autosched.relax", "autosched.torch"


def signature_of(thing):
    bare = (x.replace(annotation=x.empty) for x in inspect.signature(thing).parameters.values())
    return str(inspect.Signature(list(bare)))


@pytest.mark.parametrize("name", SECTIONS)
def test_a_module_is_as_its_section_says(name):
    if name == "autosched.torch":
        pytest.importorskip("torch")
    module, cells = import_module(name), re.findall(r"^\| (`.*?) \|", SECTIONS[name], re.MULTILINE)
    listed = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells)))
    assert listed
    for path, promised in listed.items():
        thing = reduce(getattr, path.split("."), module)
        assert not promised or signature_of(thing).startswith(promised.removesuffix("...)")), path
    if name in WHOLLY_PUBLIC:
        assert set(listed) == set(module.__all__) - {"workloads"}
