"""Gradient-boosted trees that correct an estimate of the logarithm of a time."""

import gzip
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autosched.cost_model.features import Features

_COMMON = {"max_bin": 64, "nthread": 1, "base_score": 0, "disable_default_eval_metric": True}
_FAILURE = 1.0
"""A failure counts as this much above its group's best, or as estimated if that is more."""
_CARE_FOR_SLOW = 0.04
_CARE_HALVES_AT = 0.25
_CARE_FOR_LEVEL = 0.1
"""How much an error counts that a whole group shares, and that so changes no order."""


class Group(NamedTuple):
    """Candidates for one function."""

    features: Sequence[Features]
    """A row for each kernel."""
    estimated: Any
    """For each row, the logarithm of the seconds that it adds to its candidate."""
    measured: Any
    """For each candidate, the logarithm of its seconds; NaN for a failure."""
    kernels: Sequence[int] | int = 1
    """The rows of each candidate."""

    @property
    def owners(self) -> Any:
        return np.repeat(np.arange(len(self.measured)), self.kernels)


@dataclass(frozen=True)
class Trees:
    columns: dict[str, int]
    booster: Any

    @classmethod
    def fit(cls, groups: Sequence[Group], rounds: int, settings: Mapping[str, Any]) -> "Trees":
        """Errors count most among the fastest of a group, which is where a search must choose.
        A candidate's error is laid on its kernels by their shares of its time."""
        import xgboost  # Slow to import, and building from a log never needs it.

        rows = [row for group in groups for row in group.features]
        columns = {name: n for n, name in enumerate(sorted(set().union(*rows)))}
        wanted, care = (np.concatenate(x) for x in zip(*map(_targets, groups), strict=True))
        counts = [len(group.measured) for group in groups]
        member = np.repeat(np.arange(len(groups)), counts)
        firsts = np.cumsum([0, *counts[:-1]])
        owner = np.concatenate([n + x.owners for n, x in zip(firsts, groups, strict=True)])
        estimated = np.concatenate([group.estimated for group in groups])

        def objective(corrections: Any, _: Any) -> tuple[Any, Any]:
            seconds = np.exp(estimated + corrections)
            totals = np.bincount(owner, seconds)
            errors = np.clip(np.log(totals) - wanted, -1, 1)
            level = np.bincount(member, care * errors) / np.bincount(member, care)
            errors -= (1 - _CARE_FOR_LEVEL) * level[member]
            weights = seconds * (care / totals)[owner]
            return weights * errors[owner], weights

        data = xgboost.DMatrix(_matrix(rows, columns), nthread=1)
        return cls(columns, xgboost.train(_COMMON | dict(settings), data, rounds, obj=objective))

    def corrections(self, rows: Sequence[Features]) -> Any:
        if not rows:
            return np.zeros(0)
        return self.booster.inplace_predict(_matrix(rows, self.columns)).astype("float64")

    def save(self, path: Path) -> None:
        self.booster.set_attr(columns=json.dumps(list(self.columns)))
        path.write_bytes(gzip.compress(self.booster.save_raw("ubj"), mtime=0))

    @classmethod
    def load(cls, path: Path) -> "Trees":
        import xgboost

        booster = xgboost.Booster(model_file=bytearray(gzip.decompress(path.read_bytes())))
        booster.set_param({"nthread": 1, "base_score": 0})  # Before 3.1, it misreads the score.
        return cls({name: n for n, name in enumerate(json.loads(booster.attr("columns")))}, booster)


def _targets(group: Group) -> tuple[Any, Any]:
    best = np.nanmin(group.measured)
    estimated = np.log(np.bincount(group.owners, np.exp(group.estimated)))
    failed = np.maximum(best + _FAILURE, estimated)
    measured = np.where(np.isnan(group.measured), failed, group.measured)
    # One that looks fast but is slow matters as much as one that is fast.
    behind = np.minimum(measured - best, estimated - estimated.min() + _CARE_HALVES_AT)
    return measured, _CARE_FOR_SLOW + 0.5 ** (behind / _CARE_HALVES_AT)


def _matrix(rows: Sequence[Features], columns: Mapping[str, int]) -> Any:
    return np.array([[row.get(name, 0) for name in columns] for row in rows], "float32")
