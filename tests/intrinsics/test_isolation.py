"""The driver, the search and the cost model know intrinsics only through the hook."""

import re

import grimp
import pytest

from autosched.intrinsics import catalog
from tests.support.logged import ROOT

HOOK = "autosched.intrinsics"
DRIVERS = ("rules", "space", "search", "cost_model", "lowering")


@pytest.fixture
def graph():
    return grimp.build_graph("autosched", cache_dir=None)


def leaks(graph):
    """The catalog counts as a family, and so does whatever of theirs the hook itself lacks."""
    families = {family.__name__ for family in catalog.FAMILIES}
    used = {each for family in families for each in graph.find_upstream_modules(family)}
    theirs = {x for x in used - graph.find_upstream_modules(HOOK) if x.startswith(f"{HOOK}.")}
    forbidden = families | theirs | {catalog.__name__}
    return {
        (driver, module)
        for driver in DRIVERS
        for module in graph.find_upstream_modules(f"autosched.{driver}", as_package=True)
        if module in forbidden
    }


def test_no_driver_imports_a_family(graph):
    assert leaks(graph) == set()


@pytest.mark.parametrize("module", ["amd_wmma", "ptx"])
def test_an_indirect_import_would_be_noticed(graph, module):
    graph.add_import(importer="autosched.rules.estimate", imported=f"{HOOK}.{module}")
    assert ("cost_model", f"{HOOK}.{module}") in leaks(graph)


def test_the_hardware_table_has_every_family():
    rows = [line.split("|") for line in (ROOT / "docs/hardware.md").read_text().splitlines()]
    for family in {".".join(name.split(".")[:2]) for name in catalog.SHIPPED}:
        evidence = [row[-2].split()[0] for row in rows if len(row) > 1 and f"`{family}" in row[1]]
        assert evidence and {x.strip(",") for x in evidence} <= {"measured", "emulated", "compiled"}


def test_the_hardware_table_says_which_families_are_unconfirmed():
    rows = [x for x in (ROOT / "docs/hardware.md").read_text().splitlines() if x.startswith("| `")]
    for name, intrinsic in catalog.SHIPPED.items():
        family = ".".join(name.split(".")[:2])
        own = [row for row in rows if re.search(rf"`{family}[.`]", row.split("|")[1])]
        assert {"unconfirmed" not in row for row in own} == {intrinsic.confirmed}, name
