"""The tiles of a chain on a CPU, and what they cost."""

from autosched.analysis.chain import Chain
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.draft import Draft
from autosched.rules.estimate import ResourceEstimate
from autosched.steps.chain import ChainPlan
from autosched.tir import dtypes, ir

_VECTOR_CYCLES_A_SCORE, _CYCLES_AN_ELEMENT = 14, 2
_SEEN_UNDER_A_MASK = 0.5


def fitting_vectors(
    chain: Chain, hardware: Hardware, intrinsics: tuple[Intrinsic, ...]
) -> list[Intrinsic]:
    """The fastest that multiply a vector of float32 by one element, if the rows fill it."""
    if len(chain.firsts) > 1:
        return []
    inputs = chain.firsts[0].a, chain.firsts[0].b, chain.c
    types = [*(ir.dtype_of(each.value) for each in inputs), chain.weight_type]
    fitting = [
        each
        for each in intrinsics
        if each.shape[::2] == (1, 1)
        and 1 < each.shape[1] <= chain.row.extent
        and each.setup is None
        and {each.a.dtype, each.b.dtype, each.c.dtype} == {"float32"}
        and each.mismatch("float32", "float32", "float32", hardware) is None
        and all(dtypes.holds("float32", dtype) for dtype in types)
    ]
    return [each for each in fitting if each.rate == max(x.rate for x in fitting)]


def choose_strips(draft: Draft, chain: Chain, intrinsic: Intrinsic) -> ChainPlan:
    lanes, hardware = intrinsic.shape[1], draft.hardware
    vectors = [
        n for n in range(1, 2 + hardware.registers // 8) if (n - 1) * lanes < chain.row.extent
    ]
    rows = lanes * draft.choose("repeat_rows", vectors, vectors[-2:])
    counts = [n for n in (1, 2, 4, 8) if (n - 1) * rows < chain.row.extent]
    strips = draft.choose("group_rows", counts)
    sizes = [n * lanes for n in (1, 2, 3, 4, 6, 8, 12, 16) if (n - 1) * lanes < chain.key.extent]
    keys = draft.choose("keys", sizes, [48, 64, 96])
    columns = -(-chain.column.extent // lanes) * lanes
    names = intrinsic.name, intrinsic.name
    plan = ChainPlan(
        *names, strips, rows, keys, chain.depth, columns, 1, False, "direct", on_cpu=True
    )
    draft.usage = _tally(chain, plan, intrinsic, hardware)
    return plan


def _tally(
    chain: Chain, plan: ChainPlan, intrinsic: Intrinsic, hardware: Hardware
) -> ResourceEstimate:
    lanes, width = intrinsic.shape[1], plan.depth + plan.columns
    keys: float = -(-chain.key.extent // plan.keys) * plan.keys
    if chain.masks:
        keys = min(keys, _SEEN_UNDER_A_MASK * (keys + plan.keys + plan.repeats))
    vectors = plan.repeats // lanes
    broadcasts = min(8, (hardware.registers - 1) // vectors - 1)
    # A multiply-add waits for the last one, or for its loads, and its sums are put away at the end.
    slowness = (
        max(1, 8 / (vectors * broadcasts), 1 / vectors + 1 / broadcasts + 0.3) + 4 / plan.keys
    )
    each_score = width * slowness / intrinsic.rate + _VECTOR_CYCLES_A_SCORE / lanes
    return ResourceEstimate(
        blocks=chain.batch.extent * -(-chain.row.extent // plan.rows),
        tile_bytes=4 * (plan.rows + plan.keys) * width,
        math_cycles=plan.rows * (keys * each_score + width * _CYCLES_AN_ELEMENT)
        + 2 * keys * width / lanes,
        loaded_bytes=4 * (keys * width + plan.rows * plan.depth),
        stored_bytes=4 * plan.rows * plan.columns,
        waits=0,
        notes={"keys": plan.keys, "rows": plan.rows},
    )
