"""Running the rules over a function, with given or random decisions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from random import Random

from tvm import tirx

from autosched.analysis import Program
from autosched.errors import ArgumentError, ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules import DECISIONS, Draft, GraphRule, Rule, forms
from autosched.rules.draft import Infeasible, StageContext
from autosched.rules.forms import AS_WRITTEN, Form, Part, find_parts
from autosched.rules.protocol import apply_rule
from autosched.rules.tiling import UNTILED
from autosched.space.pins import Pins
from autosched.space.trace import Decider, Decisions, Recalled, Trace
from autosched.steps import Step, apply_steps, block_handles, fingerprint
from autosched.steps.replay import replay_steps
from autosched.tir.relaxations import STRICT, Relaxations

_ATTEMPTS = 2000
_PATIENCE = 3
"""A form that has failed so often in a row gets single attempts, while there are others."""
_INCOMPLETE = (
    "MultiLevelTiling must be followed by CacheRead and CacheWrite, and for an asynchronous "
    "intrinsic by WarpSpecialisation, CooperativeFetch and RingPipeline."
)


class Space:
    """Generating a trace builds no IR, so thousands can be made in a second."""

    def __init__(
        self,
        func: tirx.PrimFunc,
        hardware: Hardware,
        rules: Sequence[Rule | GraphRule],
        intrinsics: tuple[Intrinsic, ...],
        pins: Pins,
        allowed: Relaxations = STRICT,
    ) -> None:
        for rule in rules:
            if isinstance(rule, type) or not isinstance(rule, Rule | GraphRule):
                raise ArgumentError(f"{rule!r} is not a rule: an object with apply(draft).")
        self.func, self.hardware, self.pins, self.allowed = func, hardware, pins, allowed
        self._all_rules, self.intrinsics = rules, intrinsics
        self._rules = [rule for rule in rules if isinstance(rule, Rule)]
        self._intrinsic_names = {UNTILED, *(intrinsic.name for intrinsic in intrinsics)}
        self._prelude: list[Step] = []
        handles = block_handles(func)
        self.program = Program(func)
        for rule in rules:
            if isinstance(rule, GraphRule):
                stages = rule.inlined(self.program)
                inlined = [handles[stage.name] for stage in stages]
                self._prelude += [["inline_stages", inlined]] * bool(inlined)
                self.program = Program(apply_steps(func, self._prelude).mod["main"])
        self._versions = {fingerprint([]): (self.program, handles)}
        pinned = pins.allowed(f".{forms.DECISION}") or forms.NAMES
        merged = [x for x, needs in forms.MERGED.items() if x in pinned and allowed.covers(needs)]
        parts = find_parts(self._rewritten, hardware, intrinsics, merged)
        self._parts = {part[AS_WRITTEN].contexts[0].handle: part for part in parts}
        self._failures = Counter[tuple[str, str]]()
        if unknown := pins.names - DECISIONS:
            rng = Random(0)
            made = {name for _ in range(100) for name in self._decisions_made(rng)}
            pins.refuse(unknown - made, DECISIONS | made)

    def _rewritten(self, steps: list[Step]) -> tuple[Program, dict[str, str]]:
        if (key := fingerprint(steps)) not in self._versions:
            schedule, names = replay_steps(self.func, [*self._prelude, *steps])
            self._versions[key] = Program(schedule.mod["main"]), {x: n for n, x in names.items()}
        return self._versions[key]

    def _decisions_made(self, rng: Random) -> Iterator[str]:
        for context in (x for part in self._parts.values() for x in part[AS_WRITTEN].contexts):
            decider = Decider({}, rng, self.pins)
            self._apply_rules(Draft(context, decider, self.allowed), decider)
            yield from (name.partition(".")[2] for name in decider.options)

    def parts(self) -> dict[str, "Space"]:
        """The space of each part alone, by the handle of its first stage."""
        spaces = {name: copy(self) for name in self._parts}
        for name, space in spaces.items():
            space._prelude, space._parts = [], {name: self._parts[name]}
        return spaces

    def of_another(self, func: tirx.PrimFunc) -> "Space":
        """By the same rules and intrinsics, without the pins."""
        return Space(func, self.hardware, self._all_rules, self.intrinsics, Pins({}), self.allowed)

    def forms(self) -> list[Part]:
        return list(self._parts.values())

    def contexts(self, decisions: Decisions) -> dict[str, StageContext]:
        """By handle, in the forms that these decisions choose."""
        chosen = (
            part[str(decisions.get(f"{name}.{forms.DECISION}", AS_WRITTEN))]
            for name, part in self._parts.items()
        )
        return {context.handle: context for form in chosen for context in form.contexts}

    def stage_parts(self) -> dict[str, str]:
        """The part of each stage of any form, by its handle."""
        return {
            context.handle: name
            for name, part in self._parts.items()
            for form in part.values()
            for context in form.contexts
        }

    def combine(self, pieces: Iterable[Trace]) -> Trace:
        """The whole function's trace, from one of each part's space, in their order."""
        trace = Trace({}, {}, list(self._prelude), {})
        for piece in pieces:
            trace.decisions.update(piece.decisions)
            trace.options.update(piece.options)
            trace.steps.extend(piece.steps)
            trace.usages.update(piece.usages)
        return trace

    def admits(self, decisions: Decisions, needs: Relaxations) -> bool:
        """Whether an earlier trial keeps to this space's pins, intrinsics and relaxations."""
        used = {value for name, value in decisions.items() if name.endswith(".intrinsic")}
        is_allowed = used <= self._intrinsic_names and self.allowed.covers(needs)
        return is_allowed and self.pins.admit(decisions)

    def generate(self, wishes: Decisions, rng: Random) -> Trace | None:
        """The trace nearest to the wishes, or None if it breaks a limit of the hardware."""
        trace = self._draft(wishes, rng, attempts=1)
        return trace if isinstance(trace, Trace) else None

    def recall(self, decisions: Decisions) -> Trace | None:
        """The trace of an earlier trial, if the rules would still decide as they did."""
        trace = self.generate(Recalled(decisions), Random(0))
        news = trace.decisions.items() - decisions.items() if trace else ()
        is_same = all(x not in decisions and (y is False or y == AS_WRITTEN) for x, y in news)
        return trace if is_same else None

    def sample(self, rng: Random) -> Trace:
        trace = self._draft({}, rng, _ATTEMPTS)
        if isinstance(trace, str):
            raise ScheduleError(f"The rules found no schedule that fits the target: {trace}.")
        return trace

    def _draft(self, wishes: Decisions, rng: Random, attempts: int) -> Trace | str:
        pieces = []
        for name in self._parts:
            pieces.append(piece := self._draft_part(name, wishes, rng, attempts))
            if isinstance(piece, str):
                return piece
        return self.combine(each for each in pieces if isinstance(each, Trace))

    def _draft_part(self, name: str, wishes: Decisions, rng: Random, attempts: int) -> Trace | str:
        """With several attempts, a form that has no schedule gives way to another."""
        part, decision = self._parts[name], f"{name}.{forms.DECISION}"
        if len(part) == 1:
            return self._draft_form(part[AS_WRITTEN], wishes, rng, attempts)
        # Decisions from before there were forms mean the first.
        is_older = decision not in wishes and any(x.startswith(f"{name}.") for x in wishes)
        wishes = type(wishes)(wishes | {decision: AS_WRITTEN}) if is_older else wishes
        options = self.pins.among(decision, list(part))
        untried = list(options)
        while True:
            form = Decider(wishes, rng, Pins({}))(decision, untried, untried[1:])
            untried.remove(form)
            is_hopeless = untried and self._failures[name, form] >= _PATIENCE
            trace = self._draft_form(part[form], wishes, rng, 1 if is_hopeless else attempts)
            if isinstance(trace, Trace):
                del self._failures[name, form]
                decisions, every = (
                    {decision: form} | trace.decisions,
                    {decision: options} | trace.options,
                )
                return Trace(decisions, every, trace.steps, trace.usages)
            if attempts == 1 or not untried:
                return trace
            self._failures[name, form] += 1

    def _draft_form(self, form: Form, wishes: Decisions, rng: Random, attempts: int) -> Trace | str:
        trace = Trace({}, {}, list(form.steps), {})
        absorbed: set[str] = set()
        for context in form.contexts:
            if context.handle in absorbed:
                continue
            for _ in range(attempts):
                decider = Decider(wishes, rng, self.pins)
                draft = Draft(context, decider, self.allowed)
                if (problem := self._apply_rules(draft, decider)) is None:
                    break
            else:
                return f"block {context.stage.name} needs {problem}"
            trace.decisions.update(decider.decisions)
            trace.options.update(decider.options)
            trace.steps.extend(draft.steps)
            trace.usages[context.handle] = draft.usage
            absorbed.update(draft.absorbed)
        return trace

    def _apply_rules(self, draft: Draft, decider: Decider) -> str | None:
        try:
            for rule in self._rules:
                apply_rule(rule, draft)
        except Infeasible as reason:
            return f"other decisions ({reason})"
        if draft.tiling is not None and draft.tiling.unplaced:
            raise ArgumentError(_INCOMPLETE)
        if draft.tiling is None and draft.context.fusion and not draft.context.fusion.is_plain:
            return "a tiling, without which it cannot be fused"
        could_be_tiled = f"{draft.block}.intrinsic" in decider.decisions
        if could_be_tiled and (unmet := self.pins.unmet(decider.decisions)):
            return f"a schedule with the decision {unmet}"
        return draft.usage.excess(self.hardware)
