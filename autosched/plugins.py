"""What installed packages add through their entry points."""

import sys
import warnings
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from autosched.errors import AutoschedWarning, summary

_loaded: dict[tuple[str, ...], list[Any]] = {}
_packages: dict[int, dict[str, str]] = {}
"""By the identity of each loaded object."""


def installed(group: str, admit: Callable[[Any, list[Any]], None]) -> list[Any]:
    """The objects that a group's entry points name, each one or a list.

    `admit` is given each with those before it. If it raises, or the import does, that entry point
    is left out with a warning, so that one broken package does not stop every search.
    """
    key = group, *sys.path
    if key not in _loaded:
        # A plug-in that calls the package as it is imported finds those loaded so far.
        found = _loaded[key] = []
        for point in sorted(entry_points(group=group), key=lambda each: (each.name, each.value)):
            try:
                found += _load(point, admit, found)
            except Exception as error:
                package = f" of the package {point.dist.name}" if point.dist else ""
                warnings.warn(
                    f"The plug-in {point.name} ({point.value}){package} is left out: "
                    f"{type(error).__name__}: {summary(error)}",
                    AutoschedWarning,
                    stacklevel=2,
                )
    return list(_loaded[key])


def package_of(loaded: object) -> dict[str, str]:
    """The name and version of the package that brought it, if any did."""
    return _packages.get(id(loaded), {})


def _load(
    point: EntryPoint, admit: Callable[[Any, list[Any]], None], found: list[Any]
) -> list[Any]:
    named = point.load()
    objects = list(named) if isinstance(named, Iterable) and not isinstance(named, str) else [named]
    for number, each in enumerate(objects):
        admit(each, found + objects[:number])
    if point.dist:
        _packages.update({id(each): {point.dist.name: point.dist.version} for each in objects})
    return objects
