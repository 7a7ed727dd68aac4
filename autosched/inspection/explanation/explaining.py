"""`explain`."""

from collections.abc import Sequence
from math import prod

from autosched.analysis import FunctionLike, accept
from autosched.analysis.chain import NO_CHAIN, Chain, find_chain
from autosched.analysis.constants import ConstantsLike, with_constants
from autosched.errors import ScheduleError
from autosched.hardware import TargetLike, describe
from autosched.inspection.explanation.counting import count_schedules
from autosched.inspection.explanation.findings import Explanation, StageExplanation
from autosched.inspection.explanation.watching import Seen, Watcher
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import IntrinsicsLike, permitted, select, trusted
from autosched.logs import Workload
from autosched.rules import Chaining, default_rules
from autosched.rules.draft import StageContext
from autosched.rules.encodings import block_of, read_encoded
from autosched.rules.tiling import UNTILED, mismatch
from autosched.search.setup import RulesLike, default_trace, make_space
from autosched.space import Space
from autosched.space.cliffs import find_cliffs
from autosched.space.pins import Pins
from autosched.steps import apply_steps
from autosched.tir import dtypes
from autosched.tir.relaxations import Relaxations

_WALKS = 3000


def explain(
    func: FunctionLike,
    target: TargetLike,
    *,
    tf32: bool = False,
    deterministic: bool = True,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    constants: ConstantsLike = None,
    **pins: object,
) -> Explanation:
    """The space that `tune` would search with these options. Print it, or read its fields."""
    func = with_constants(accept(func), constants)
    hardware, chosen, watcher = describe(target), select(intrinsics), Watcher()
    rules = plain_rules = default_rules() if rules is None else rules
    if isinstance(rules, Sequence):
        rules = [watched for rule in rules for watched in watcher.watch(rule)]
    allowed = Relaxations.of_options(tf32, deterministic)
    space = make_space(func, hardware, rules, permitted(chosen, tf32), Pins(pins, explain), allowed)
    parts = space.parts().values()
    walks = max(50, _WALKS // max(1, len(parts)))
    counts = [count_schedules(part, walks, watcher.keep) for part in parts]
    sure = trusted(space.intrinsics, hardware)
    if (
        {name for x in watcher.seen.values() for name in x.used}
        - {x.name for x in sure}
        - {UNTILED}
    ):
        space = make_space(func, hardware, plain_rules, sure, Pins({}), allowed)
    return Explanation(
        f"{Workload.of(func).signature} on {hardware.name}",
        size=prod(count for count, _ in counts),
        exact=all(exact for _, exact in counts),
        inlined=tuple(watcher.inlined),
        stages={x.context.stage.name: _stage(x, chosen, tf32) for x in watcher.seen.values()},
        cliffs=_untuned_cliffs(space),
    )


def _untuned_cliffs(space: Space) -> dict[str, str]:
    try:
        return find_cliffs(space, apply_steps(space.func, default_trace(space).steps).mod["main"])
    except ScheduleError:  # A rule that is still being written may make steps that do not replay.
        return {}


def _stage(seen: Seen, intrinsics: Sequence[Intrinsic], tf32: bool) -> StageExplanation:
    context, unused = seen.context, [each for each in intrinsics if each.name not in seen.used]
    declined = {
        rule: _rule_reason(rule, str(reasons.most_common(1)[0][0]), context)
        for rule, reasons in seen.outcomes.items()
        if None not in reasons
    }
    used = [each for each in intrinsics if each.name in seen.used]
    return StageExplanation(
        rules=tuple(rule for rule in seen.outcomes if rule not in declined),
        declined_rules=declined,
        intrinsics=tuple(each.name for each in used),
        declined_intrinsics={x.name: _intrinsic_reason(x, seen, used, tf32) for x in unused},
        fused=tuple(seen.absorbed),
    )


def _rule_reason(rule: str, given: str, context: StageContext) -> str:
    """Some rules are brief, since they run for every candidate."""
    if not given or any(given.startswith(f"{each.name} ") for each in context.intrinsics):
        return "no intrinsic fits"
    if rule != Chaining.__name__ or context.chain is not None:
        return given
    chain = find_chain(context.program, context.stage)
    if isinstance(chain, Chain):
        return "it ends a chain, but no pair of intrinsics suits that one's dtypes and widths"
    return given if chain == NO_CHAIN else f"it ends no chain: {chain}"


def _intrinsic_reason(intrinsic: Intrinsic, seen: Seen, used: list[Intrinsic], tf32: bool) -> str:
    context = seen.context
    if context.recurrence and used:
        return "a recurrence's chunks take a synchronous instruction, as exact as its results"
    if (contraction := context.contraction) is None and context.chain is None:
        return "the stage is no sum of products"
    if missing := intrinsic.requires - context.hardware.features:
        return f"needs {', '.join(sorted(missing))}"
    if intrinsic.is_encoded and intrinsic.name not in seen.offered:
        found = read_encoded(context.stage, block_of(intrinsic))
        why = f", but {found}" if isinstance(found, str) else ""
        return f"takes {intrinsic.encoding}{why}"
    if context.fusion is not None and (
        reason := mismatch(context.fusion, intrinsic, context.hardware)
    ):
        return reason
    if contraction is not None:
        types = contraction.a.dtype, contraction.b.dtype, contraction.dtype
        if reason := intrinsic.mismatch(*types, context.hardware):
            return reason
    if intrinsic.approximate and not tf32:
        return "drops bits of its inputs, which needs tf32=True"
    if intrinsic.name in seen.offered:
        return "no schedule that was tried with it fits the target and the pins"
    if context.chain is not None and used:
        return "a chain's two products cannot hand their registers over with it"
    if not used:
        return "no rule tiles the stage"
    best = max(used, key=lambda each: each.rate)
    if _widths(best) < _widths(intrinsic):
        return f"{best.name} has narrower dtypes"
    if intrinsic.rate < best.rate / 2:
        return f"is rated under half as fast as {best.name}"
    return "the pins or the rules leave it out"


def _widths(intrinsic: Intrinsic) -> list[int]:
    return [dtypes.size(each.dtype) for each in (intrinsic.c, intrinsic.a, intrinsic.b)]
