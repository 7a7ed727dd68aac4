"""What a rule is."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from autosched.analysis import Program, Stage
from autosched.rules.draft import Draft


@dataclass(frozen=True)
class Declined:
    reason: str


@runtime_checkable
class Rule(Protocol):
    """Schedules one stage. To see the irregular stages too, a rule adds `apply_irregular`."""

    def apply(self, draft: Draft) -> Declined | None:
        """Add steps to the draft, taking every decision through `draft.choose`."""


@runtime_checkable
class GraphRule(Protocol):
    """Removes stages, once, before any is scheduled."""

    def inlined(self, program: Program) -> list[Stage]:
        """The stages to compute inside their consumers, in program order."""


def apply_rule(rule: Rule, draft: Draft) -> Declined | None:
    if draft.stage.irregular is None:
        return rule.apply(draft)
    apply = getattr(rule, "apply_irregular", None)
    return apply(draft) if apply else Declined(draft.stage.irregular)
