"""The tiles of a chain on a CPU, and what they cost."""

from autosched.analysis.chain import Chain
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic, Opaque
from autosched.intrinsics.reading import broadcasts
from autosched.rules.draft import Draft
from autosched.rules.estimate import ResourceEstimate
from autosched.steps.chain_plan import ChainPlan
from autosched.tir import dtypes, ir

_VECTOR_CYCLES_A_SCORE, _CYCLES_AN_ELEMENT = 14, 2
_SEEN_UNDER_A_MASK = 0.5


def fitting_vectors(
    chain: Chain, hardware: Hardware, intrinsics: tuple[Intrinsic, ...]
) -> dict[str, tuple[Intrinsic, Intrinsic]]:
    """By the first one's name: the fastest for the two products, and the fastest in float32."""
    if len(chain.firsts) > 1:
        return {}
    a, b, c = (ir.dtype_of(x.value) for x in (chain.firsts[0].a, chain.firsts[0].b, chain.c))
    usable = [x for x in intrinsics if x.requires <= hardware.features and _takes_strips(x, chain)]
    if max(dtypes.size(a), dtypes.size(b)) > 1:  # Scores are float32, which holds sums of bytes.
        usable = [x for x in usable if x.c.dtype == "float32"]

    def holding(*types: str) -> list[Intrinsic]:
        fitting = (x for x in usable if all(dtypes.holds(x.a.dtype, dtype) for dtype in types))
        return sorted(fitting, key=lambda each: -each.rate)

    firsts, pairs = holding(a, b), {}
    for first in (*firsts[:1], *[x for x in firsts if x.a.dtype == "float32"][:1]):
        seconds = (
            x
            for x in holding(chain.weight_type, c)
            if x.a.dtype == "float32" or (x is first and x.c.dtype == "float32")
        )
        if second := next((x for x in seconds if first.shape[1] % x.shape[1] == 0), None):
            pairs[first.name] = first, second
    return pairs


def _takes_strips(intrinsic: Intrinsic, chain: Chain) -> bool:
    """Whether its sums are vectors that the rows fill."""
    (rows, lanes, depth), a, b, c = intrinsic.shape, intrinsic.a, intrinsic.b, intrinsic.c
    if isinstance(c.fragment, Opaque):
        is_known = bool(c.fragment.resume and c.fragment.clear and b.interleave and rows == lanes)
    else:
        is_known = rows == 1 and (b.interleave or 1) == depth
    is_narrow = (
        a.dtype == b.dtype and dtypes.size(c.dtype) == 4 and (depth > 1 or a.dtype == "float32")
    )
    return is_known and is_narrow and 1 < lanes <= chain.row.extent


def choose_strips(draft: Draft, chain: Chain, first: Intrinsic, second: Intrinsic) -> ChainPlan:
    lanes, hardware = first.shape[1], draft.hardware
    most = first.b.dedicated or 1 + hardware.registers // 8
    vectors = [n for n in range(1, 1 + most) if (n - 1) * lanes < chain.row.extent]
    rows = lanes * draft.choose("repeat_rows", vectors, vectors[-2:])
    counts = [n for n in (1, 2, 4, 8) if (n - 1) * rows < chain.row.extent]
    strips = draft.choose("group_rows", counts)
    unit = max(lanes, second.shape[2])
    sizes = [n * lanes for n in (1, 2, 3, 4, 6, 8, 12, 16) if n * lanes % unit == 0]
    keys = draft.choose("keys", [n for n in sizes if n - unit < chain.key.extent], [48, 64, 96])
    depth, columns = (
        -(-extent // n) * n
        for extent, n in ((chain.depth, first.shape[2]), (chain.column.extent, lanes))
    )
    plan = ChainPlan(
        first.name, second.name, strips, rows, keys, depth, columns, 1, False, "direct", on_cpu=True
    )
    draft.usage = _tally(chain, plan, first, second, hardware)
    return plan


def _slowness(intrinsic: Intrinsic, plan: ChainPlan, hardware: Hardware) -> float:
    """A multiply-add waits for the last one, or for its loads, and its sums are then put away."""
    vectors = plan.repeats // intrinsic.shape[1]
    count = broadcasts(intrinsic, vectors, hardware.registers)
    waiting = max(1, 8 / (vectors * count), 1 / vectors + 1 / count + 0.3)
    return waiting + intrinsic.biased / vectors + 4 / plan.keys


def _tally(
    chain: Chain, plan: ChainPlan, first: Intrinsic, second: Intrinsic, hardware: Hardware
) -> ResourceEstimate:
    lanes, width = first.shape[1], plan.depth + plan.columns
    keys: float = -(-chain.key.extent // plan.keys) * plan.keys
    if chain.masks:
        keys = min(keys, _SEEN_UNDER_A_MASK * (keys + plan.keys + plan.repeats))
    products = (first, plan.depth), (second, plan.columns)
    each_score = sum(n * _slowness(x, plan, hardware) / x.rate for x, n in products)
    each_score += _VECTOR_CYCLES_A_SCORE / lanes
    # An instruction of several rows needs its values turned, one by one.
    turning = keys * plan.columns * (second.shape[0] > 1)
    return ResourceEstimate(
        blocks=chain.batch.extent * -(-chain.row.extent // plan.rows),
        tile_bytes=4 * (plan.rows + plan.keys) * width,
        math_cycles=plan.rows * (keys * each_score + width * _CYCLES_AN_ELEMENT)
        + 2 * keys * width / lanes
        + turning,
        loaded_bytes=4 * (keys * width + plan.rows * plan.depth),
        stored_bytes=4 * plan.rows * plan.columns,
        waits=0,
        notes={"keys": plan.keys, "rows": plan.rows},
    )
