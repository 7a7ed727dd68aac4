"""What is known of a device before a search measures anything."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autosched.cost_model.features import KernelView, kernels_of
from autosched.cost_model.roofline import added_seconds
from autosched.cost_model.trees import Group, Trees
from autosched.errors import ArgumentError
from autosched.hardware import Hardware
from autosched.hardware.calibration import prior_path
from autosched.rules.scanning import CARRIED
from autosched.space import Space, Trace

FOLDER = Path(__file__).parent / "priors"
_BELOW_STREAMING = 0.25
_LESSON_ROUNDS = 60
_LESSON_SETTINGS = {"max_depth": 5, "eta": 0.1, "min_child_weight": 2, "colsample_bynode": 0.5}

Measured = Sequence[tuple[Trace, float | None]]


class Prior(NamedTuple):
    """Each layer corrects those before it, and the first the roofline."""

    layers: tuple[Trees, ...] = ()

    @classmethod
    def shipped(cls, hardware: Hardware) -> "Prior":
        """Trees speak only for the architecture that they were trained on."""
        trees = _load(hardware.arch) if hardware.is_gpu else None
        return cls((trees,) if trees else ())

    @classmethod
    def of(cls, hardware: Hardware) -> "Prior":
        """The shipped one, corrected by what this user has calibrated."""
        path, layers = prior_path(hardware), cls.shipped(hardware).layers
        if not os.path.isfile(path):
            return cls(layers)
        try:
            return cls((*layers, _load_own(path, path.stat().st_mtime_ns)))
        except (OSError, EOFError, ValueError, TypeError) as error:
            raise ArgumentError(
                f"{path} cannot be read. Delete it, or run autosched calibrate again."
            ) from error

    def log_seconds(self, kernels: Sequence[KernelView]) -> Any:
        rows = [kernel.features for kernel in kernels]
        start = np.log([kernel.seconds for kernel in kernels])
        # No tree has seen a recurrence's kernel, so its own estimate stands.
        is_known = np.array([CARRIED not in row for row in rows])
        found = sum((layer.corrections(rows) for layer in self.layers), 0 * start) * is_known
        # Nothing is faster than memory, whatever the trees have seen of inputs that fit in a cache.
        is_doubted = (found < 0) & np.array([kernel.is_streaming for kernel in kernels], bool)
        return start + found * np.where(is_doubted, _BELOW_STREAMING, 1)

    def taught(self, lessons: Iterable[tuple[Space, Measured]]) -> "Prior":
        """With one more layer, from measurements of other functions on the same device."""
        groups = [group for lesson in lessons if (group := self.group(*lesson))]
        if not groups:
            return self
        return Prior((*self.layers, Trees.fit(groups, _LESSON_ROUNDS, _LESSON_SETTINGS)))

    def group(self, space: Space, measured: Measured) -> Group | None:
        times = np.log([seconds or np.nan for _, seconds in measured])
        if np.isfinite(times).sum() < 2:
            return None
        candidates = [kernels_of(trace, space) for trace, _ in measured]
        kernels = [kernel for each in candidates for kernel in each]
        alone = iter(np.exp(self.log_seconds(kernels)))
        added = [added_seconds([next(alone) for _ in x], space.hardware) for x in candidates]
        rows = [kernel.features for kernel in kernels]
        return Group(rows, np.log(np.concatenate(added)), times, list(map(len, candidates)))


@cache
def _load_own(path: Path, changed: int) -> Trees:
    return Trees.load(path)


@cache
def _load(arch: str) -> Trees | None:
    path = FOLDER / f"{arch}.ubj.gz"
    return Trees.load(path) if path.is_file() else None
