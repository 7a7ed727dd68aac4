"""A loop that carries state, as equations: each state's start and update, and what is stored.

Where a state lives, how the other loops are nested and what the temporaries are called is gone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.stage import Axis
from autosched.tir import ir


class State(NamedTuple):
    old: Var
    new: Var
    """They stand for its value before a step, and after it."""
    start: ir.Expr
    update: ir.Expr
    """In terms of the old states."""


class Sum(NamedTuple):
    """Over one of the axes, at every step."""

    var: Var
    axis: Axis
    term: ir.Expr


class When(Enum):
    FIRST, EVERY, LAST = range(3)


class Output(NamedTuple):
    when: When
    """The last ones read the new states of the last step."""
    guard: ir.Expr
    store: ir.Stmt


@dataclass(frozen=True)
class Recurrence:
    """No two iterations store to one element. Loads see memory as it was before the nest."""

    axes: tuple[Axis, ...]
    step: Axis
    states: tuple[State, ...]
    sums: tuple[Sum, ...]
    outputs: tuple[Output, ...]

    @property
    def expressions(self) -> list[Any]:
        return [
            [[x.start, x.update] for x in self.states],
            [x.term for x in self.sums],
            [[x.guard, x.store] for x in self.outputs],
        ]

    def stored(self, when: When) -> list[Output]:
        return [output for output in self.outputs if output.when is when]

    def mapped(self, change: Callable[[Any], Any]) -> "Recurrence":
        return replace(
            self,
            states=tuple(
                x._replace(start=change(x.start), update=change(x.update)) for x in self.states
            ),
            sums=tuple(x._replace(term=change(x.term)) for x in self.sums),
            outputs=tuple(Output(x.when, change(x.guard), change(x.store)) for x in self.outputs),
        )

    def substituted(self, values: Mapping[Var, ir.Expr]) -> "Recurrence":
        return self.mapped(lambda root: ir.substitute(root, values))


def choice(condition: ir.Expr, taken: ir.Expr, other: ir.Expr) -> ir.Expr:
    """Only the side that is taken may load."""
    return taken if ir.same(taken, other) else tirx.if_then_else(condition, taken, other)
