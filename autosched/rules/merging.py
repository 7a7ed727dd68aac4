"""What the partners of a chain ask of its block."""

from autosched.analysis.chain import Chain
from autosched.analysis.merging import loads_along_keys
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.layout.banks import LINE_BYTES, SWIZZLE_PERIOD_BYTES
from autosched.rules.estimate import LAUNCH_CYCLES, ResourceEstimate, streaming_cycles
from autosched.steps.chain_plan import ChainPlan, crossing_groups
from autosched.tir import dtypes, ir

_BESIDE_SUMS = 40
_MOST_REGISTERS = 232
"""What two groups of consumers can have."""
_SUM_BYTES = 4


def suits(chain: Chain, first: Intrinsic, second: Intrinsic, hardware: Hardware) -> bool:
    """Whether a block of these intrinsics has room for its partners."""
    types = {(ir.dtype_of(x.weight), ir.dtype_of(x.c.value)) for x in chain.partners}
    if first.memory or types != {(chain.weight_type, ir.dtype_of(chain.c.value))}:
        return False
    keys, counts = second.shape[2], [1]
    if crossing := chain.crossing:
        is_alike = (first.a.dtype, first.b.dtype) == (second.a.dtype, second.b.dtype)
        sums = chain.batch.extent * chain.key.extent * (crossing.column.extent + 3)
        if not (first.roles and first.roles.bulk.add and is_alike and sums < ir.INT32_LIMIT):
            return False
        keys, counts = first.shape[0], [1, 2][: -(-chain.row.extent // first.shape[0])]
    most = min(_MOST_REGISTERS, hardware.registers)
    return any(
        can_share(chain, first, n, keys) and registers(chain, first, n, 1, keys) <= most
        for n in counts
    )


def can_share(chain: Chain, first: Intrinsic, groups: int, keys: int) -> bool:
    """Whether so many groups can share a tile of the product that crosses, if there is one."""
    if chain.crossing is None:
        return True
    columns, (height, width, depth) = crossing_columns(chain, first), first.shape
    if (shares := crossing_groups(keys, height, groups)) is None:
        return False
    return columns % (shares[1] * depth) == 0 and columns // shares[1] // width in first.widths


def crossing_columns(chain: Chain, first: Intrinsic) -> int:
    """As many as the first product's tile that they are read from is deep."""
    return _whole(chain.crossing.column.extent, first) if chain.crossing else 0


def registers(chain: Chain, first: Intrinsic, groups: int, repeats: int, keys: int) -> int:
    """The scores have become operands by the time that the crossing product needs its sums."""
    rows = repeats * first.shape[0]
    columns = [chain.column, *(x.column for x in chain.partners if not x.crosses)]
    scoring = rows * keys * max(len(chain.firsts), len(columns))
    mixing = rows * keys * len(columns) // 2 + keys * crossing_columns(chain, first) // groups
    totals = rows * sum(_whole(each.extent, first) for each in columns)
    return (totals + max(scoring, mixing)) // first.lanes + _BESIDE_SUMS


def streamed_columns(chain: Chain, plan: ChainPlan) -> int:
    """Of the partners' values that no first product's tile holds."""
    pairs = zip(chain.partners, plan.further_columns, strict=True)
    return sum(n for x, n in pairs if x.holder is None or n > plan.depths[x.holder])


def inputs_by_key(chain: Chain) -> int:
    return len(loads_along_keys(chain.weights, chain.batch, chain.key))


def staging_bytes(plan: ChainPlan, first: Intrinsic, inputs: int) -> int:
    """Of the panels that bulk stores leave from, and of so many inputs with a value a key."""
    rings = inputs * (SWIZZLE_PERIOD_BYTES + 4 * plan.keys * _SUM_BYTES)
    return plan.slots * plan.groups * first.shape[0] * LINE_BYTES + rings


def tally(
    usage: ResourceEstimate, chain: Chain, plan: ChainPlan, first: Intrinsic, hardware: Hardware
) -> None:
    """Beyond what the chain asks alone."""
    rows, size = plan.groups * plan.repeats * first.shape[0], dtypes.size(first.a.dtype)
    keys, columns = usage.notes["trips"] * plan.keys, sum(plan.further_columns)
    crossing = crossing_columns(chain, first)
    usage.registers = registers(chain, first, plan.groups, plan.repeats, plan.keys)
    usage.math_cycles += rows * keys * columns / first.rate
    usage.move_cycles += keys * columns * size * plan.groups * plan.repeats / 128
    usage.stored_bytes += rows * (columns - crossing) * size + keys * crossing * _SUM_BYTES
    if crossing:
        moved = chain.batch.extent * keys * crossing * (2 * _SUM_BYTES + size)
        usage.tile_bytes += 2 * rows * plan.keys * size
        usage.side_cycles += 2 * LAUNCH_CYCLES + streaming_cycles(moved, hardware)
        usage.nondeterministic = True


def _whole(extent: int, first: Intrinsic) -> int:
    return -(-extent // first.shape[2]) * first.shape[2]
