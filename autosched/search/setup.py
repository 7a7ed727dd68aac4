"""Putting a function's space and its search together."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from tvm import tirx

from autosched.cost_model import BoostedModel, Prior
from autosched.errors import ArgumentError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules import GraphRule, Rule, default_rules
from autosched.search import Hint, PartSearch
from autosched.space import Space, Trace
from autosched.space.pins import Pins
from autosched.tir.relaxations import STRICT, Relaxations

RulesLike = Sequence[Rule | GraphRule] | None
_ON_A_CPU = 0.4
"""Its spaces are smaller, and scoring takes the cores that would measure."""
_TINY, _FOR_TINY = 1 << 18, 0.2
"""So few iterations take about the time of a launch, however they are scheduled."""


class Experience(NamedTuple):
    """What a search knows before it starts."""

    prior: Prior
    hints: Mapping[str, Sequence[Hint]]
    """By part."""


def make_space(
    func: tirx.PrimFunc,
    hardware: Hardware,
    rules: RulesLike,
    intrinsics: tuple[Intrinsic, ...],
    pins: Pins | Mapping[str, object] | None = None,
    allowed: Relaxations = STRICT,
) -> Space:
    if rules is not None and not isinstance(rules, Sequence):
        raise ArgumentError(f"rules must be a list of rules, not a {type(rules).__name__}.")
    pins = pins if isinstance(pins, Pins) else Pins(pins or {})
    rules = default_rules() if rules is None else rules
    return Space(func, hardware, rules, intrinsics, pins, allowed)


def default_trace(space: Space) -> Trace:
    """The cost model's first pick before any measurement."""
    return make_search(space, seed=0).propose(1)[0]


def make_search(
    space: Space, seed: int, experience: Experience | None = None, effort: float = 1
) -> PartSearch:
    prior, hints = experience or (Prior.of(space.hardware), {})
    effort *= 1 if space.hardware.is_gpu else _ON_A_CPU
    if space.hardware.is_gpu and sum(x.iterations for x in space.program.stages) < _TINY:
        effort *= _FOR_TINY
    search = PartSearch(space, lambda part: BoostedModel(part, prior, seed), seed, effort)
    for part, own in hints.items():
        search.hint(part, own)
    return search


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise ArgumentError(f"seed must be a whole number from 0 up, not {seed!r}.")
