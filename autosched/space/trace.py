"""One point of the space."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from autosched.rules.draft import Infeasible, Option
from autosched.rules.estimate import ResourceEstimate
from autosched.space.pins import Pins
from autosched.steps import Step, fingerprint
from autosched.tir.relaxations import Relaxations

Value = int | str | bool
Decisions = dict[str, Value]
_FAVOUR = 0.6


@dataclass(frozen=True)
class Trace:
    decisions: Decisions
    options: dict[str, Sequence[Value]]
    """What each decision could have been, given those before it."""
    steps: list[Step]
    usages: dict[str, ResourceEstimate]
    """By the handle of each stage."""

    @property
    def needs(self) -> Relaxations:
        each = (Relaxations(x.approximate, x.nondeterministic) for x in self.usages.values())
        return Relaxations.union(each)

    @property
    def shape(self) -> Hashable:
        """Equal for candidates that cut the work up alike."""
        return tuple((usage.blocks, usage.threads) for usage in self.usages.values())

    @cached_property
    def key(self) -> str:
        return fingerprint(self.steps)


class Recalled(dict[str, Value]):
    """The decisions of an earlier trial. A switch that the rules have gained since was off."""


class Decider:
    """Takes each decision as wished, or as nearly as it can; with no wish, at random."""

    def __init__(self, wishes: Decisions, rng: Random, pins: Pins) -> None:
        self._is_recalling = isinstance(wishes, Recalled)
        self.decisions: Decisions = {}
        self.options: dict[str, Sequence[Value]] = {}
        self._wishes, self._rng, self._pins = wishes, rng, pins

    def __call__(self, name: str, options: Sequence[Option], likely: Sequence[Option]) -> Option:
        if name in self.decisions:
            raise ValueError(f"two decisions of one stage are both called {name!r}")
        if (allowed := self._pins.allowed(name)) is not None:
            options = [option for option in options if option in allowed]
            if not options:
                self.options[name] = options
                raise Infeasible(f"{name.partition('.')[2]} cannot be {allowed}")
        wish = self._wishes.get(name)
        if wish is None and self._is_recalling and type(options[0]) is bool:
            wish = False
        if wish is not None and wish in options:
            value = options[options.index(wish)]
        elif type(wish) is int and type(options[0]) is int:
            value = min(options, key=lambda option: abs(int(option) - wish))
        else:
            favoured = likely and [option for option in likely if option in options]
            value = self._rng.choice(
                favoured if favoured and self._rng.random() < _FAVOUR else options
            )
        self.decisions[name], self.options[name] = value, options
        return value

    def unless_pinned(self, name: str) -> bool:
        value = True in (self._pins.allowed(name) or [True])
        value &= not self._is_recalling or bool(self._wishes.get(name))
        self.decisions[name], self.options[name] = value, [value]
        return value

    def is_pinned(self, name: str) -> bool:
        return self._pins.allowed(name) is not None
