"""What the cost model sees of a candidate. None of it needs the candidate to be built.

Names say nothing of the function, so what is learnt on one applies to another.
"""

from math import gcd, inf, log1p, prod
from typing import NamedTuple

from autosched.analysis import Stage
from autosched.cost_model.roofline import roofline, seconds_of
from autosched.intrinsics import Intrinsic
from autosched.layout.banks import LINE_BYTES
from autosched.rules import forms
from autosched.rules.draft import StageContext
from autosched.rules.estimate import ResourceEstimate, streaming_cycles
from autosched.space import Space, Trace
from autosched.tir import dtypes

Features = dict[str, float]


class KernelView(NamedTuple):
    features: Features
    seconds: float
    """By the roofline."""
    is_streaming: bool


def kernels_of(trace: Trace, space: Space) -> list[KernelView]:
    """One for each stage that no other absorbs."""
    decided: dict[str, Features] = {handle: {} for handle in trace.usages}
    for full_name, value in trace.decisions.items():
        handle, _, name = full_name.partition(".")
        if name != forms.DECISION:
            decided[handle] |= {f"{name}={value}": 1} if isinstance(value, str) else {name: value}
    contexts = space.contexts(trace.decisions)
    return [_kernel(contexts[x], usage, decided[x]) for x, usage in trace.usages.items()]


def unlikeness(one: Space, other: Space) -> float:
    """Of two parts' problems: about the sum of the logarithms of the ratios of their sizes."""
    contexts = (next(iter(part.contexts({}).values())) for part in (one, other))
    mine, theirs = (_problem(context, _longest_sweep(context)) for context in contexts)
    if mine.keys() != theirs.keys():
        return inf
    derived = ("bytes", "products", "intensity", "result_line")
    return sum(abs(log1p(mine[x]) - log1p(theirs[x])) for x in mine if x not in derived)


def _longest_sweep(context: StageContext) -> int:
    return 0 if context.chain or context.fusion else max(context.walks, default=0)


def _kernel(context: StageContext, usage: ResourceEstimate, decided: Features) -> KernelView:
    hardware, problem = context.hardware, _problem(context, int(decided.get("fused", 0)))
    bounds = roofline(usage, hardware)
    unavoidable = streaming_cycles(problem["bytes"], hardware) * hardware.is_gpu
    seconds = seconds_of(max(bounds.cycles, unavoidable), hardware)
    cycles = max(bounds.cycles, unavoidable, 1)
    traffic = usage.blocks * (usage.loaded_bytes + usage.stored_bytes)
    found = {
        "seconds": seconds,
        "blocks": usage.blocks,
        "threads": usage.threads,
        "registers": usage.registers,
        "spare_registers": hardware.register_limit(usage.threads) - usage.registers,
        "tile_bytes": usage.tile_bytes,
        "bank_conflicts": usage.bank_conflicts,
        "waits": usage.waits,
        "blocks_a_core": usage.blocks / hardware.cores,
        "resident": bounds.resident,
        "occupancy": bounds.resident * usage.threads / hardware.threads_per_core,
        "waves": bounds.waves,
        "tail": -bounds.waves % 1,
        "balance": bounds.balance,
        "block_cycles": usage.math_cycles,
        "thread_bytes": usage.loaded_bytes / usage.threads,
        "bytes_in_flight": usage.loaded_bytes * bounds.resident / max(usage.waits, 1),
        "rereading": traffic / max(problem["bytes"], 1),
        "math_share": bounds.math / cycles,
        "moves_share": bounds.moves / cycles,
        "cache_share": bounds.memory / cycles,
        "waiting_share": bounds.waiting / cycles,
        "side_share": usage.side_cycles / cycles,
        "memory_share": unavoidable / cycles,
        "core_share": bounds.cycles / cycles,
    }
    found |= problem | usage.notes | decided
    if intrinsic := next((x for x in context.intrinsics if f"intrinsic={x.name}" in decided), None):
        del found[f"intrinsic={intrinsic.name}"]
        found |= _instruction(intrinsic)
        found["useful_share"] = (
            problem.get("products", 0) / intrinsic.rate / hardware.cores / cycles
        )
        found |= _tiles(found, usage, context) if "tile_depth" in found else {}
    return KernelView(found, seconds * usage.slowdown, usage.is_streaming)


def _instruction(intrinsic: Intrinsic) -> Features:
    return {
        "rate": intrinsic.rate,
        "lanes": intrinsic.lanes,
        "atom": prod(intrinsic.shape),
        "a_registers": intrinsic.a.bytes,
        "operand_size": dtypes.size(intrinsic.a.dtype),
        "short_sums": intrinsic.short_sums,
    }


def _tiles(found: Features, usage: ResourceEstimate, context: StageContext) -> Features:
    """Several accumulators count as one that is so many times as wide."""
    products = len(context.fusion.contractions) if context.fusion else 1
    rows, columns, depth = found["tile_rows"], found["tile_columns"] * products, found["tile_depth"]
    iterations = -(-found["depth"] // (depth * found.get("split_k", 1)))
    if context.fusion and context.fusion.sparsity:
        iterations = max(1, iterations * (context.fusion.sparsity.summed or 1))
    row_bytes = depth * found["operand_size"]
    lines = [found[f"{role}_line"] for role in ("ba" if found.get("swap") else "ab")]
    straddling = rows * (lines[0] < LINE_BYTES) + columns * (lines[1] < LINE_BYTES)
    straddling /= rows + columns
    engines = {each.roles.bulk.name for each in context.intrinsics if each.roles}
    band_rows = found["band"] * rows
    together = min(usage.blocks, usage.blocks / found["waves"]) * rows * columns
    return {
        "straddling": straddling,
        "lines_share": found["cache_share"] * (1 + straddling),
        "bulk_copies": sum(found.get(f"copy_{x}={name}", 0) for x in "ab" for name in engines),
        "wave_aspect": band_rows**2 / together,
        "trips": iterations,
        "trip_cycles": usage.math_cycles / iterations,
        "tile_area": rows * columns,
        "reuse": rows * columns / (rows + columns),
        "depth_bytes": row_bytes,
        "ring_bytes": found.get("stages", 1) * (rows + columns) * row_bytes,
        "ring_trips": found.get("stages", 1) / iterations,
        "groups": found["group_rows"] * found["group_columns"],
        "drain_share": found.get("drain_cycles", 0) / usage.math_cycles,
        "filled": found["products"] / (usage.blocks * rows * columns * depth * iterations),
    }


def _problem(context: StageContext, fused: int) -> Features:
    """What no decision changes, but for how many stages a sweep fuses."""
    return context.remembered(
        ("problem", fused),
        lambda: _sweep(context, fused) if fused else _chain(context) or _contraction(context),
    )


def _contraction(context: StageContext) -> Features:
    found: Features = {
        "bytes": _outside_bytes(context, [context.stage, *context.epilogue.values()])
    }
    if (contraction := context.contraction) is None:
        return found
    products = len(context.fusion.contractions) if context.fusion else 1
    if context.fusion and context.fusion.is_flipped:
        contraction = contraction.flipped()
    found |= dict(zip(("rows", "columns", "depth"), contraction.shape, strict=True))
    found["batches"], found["products"] = contraction.batches, context.stage.iterations * products
    if context.fusion and context.fusion.sparsity:
        found["products"] *= context.fusion.sparsity.share
    found["intensity"] = found["products"] / max(found["bytes"], 1)
    found["epilogue"], found["result_box"] = (
        context.epilogue_operations(),
        context.result_box_dimensions,
    )
    rows, columns, depth = contraction.shape
    found["result_line"] = gcd(columns, LINE_BYTES)
    for role, factor, own in (("a", contraction.a, rows), ("b", contraction.b, columns)):
        # Rows that do not start on a line of the cache cost more of them.
        row_bytes = (depth if factor.depth_major else own) * dtypes.size(factor.dtype)
        found[f"{role}_line"] = gcd(row_bytes, LINE_BYTES)
        found[f"{role}_run"] = factor.run * dtypes.size(factor.dtype)
        found[f"{role}_box"], found[f"{role}_plain"] = factor.box_dimensions, factor.plain
        found[f"{role}_depth_major"], found[f"{role}_bytes"] = factor.depth_major, factor.bytes_each
    return found


def _chain(context: StageContext) -> Features:
    if (chain := context.chain) is None:
        return {}
    scores = chain.batch.extent * chain.row.extent * chain.key.extent
    return {
        "bytes": _outside_bytes(context, list(chain.stages)),
        "products": scores * (chain.depth + chain.column.extent),
        "batches": chain.batch.extent,
        "queries": chain.row.extent,
        "all_keys": chain.key.extent,
        "head": chain.depth + chain.column.extent,
        "masks": len(chain.masks),
        "divides": chain.divides,
    }


def _sweep(context: StageContext, fused: int) -> Features:
    walk = context.walks[fused]
    return {
        "bytes": _outside_bytes(context, [member.stage for member in walk.sweep.members]),
        "length": walk.length,
        "all_rows": prod(walk.extents),
        "row_groups": len(walk.extents),
        "walks": walk.passes,
        "reductions": len(walk.sweep.reductions),
        "operations": walk.operations[walk.length > 1],
        "streams": len(walk.streams),
        "element_size": min(stream.size for stream in walk.streams),
        "directions": len({stream.closest for stream in walk.streams} - {None}),
        "taps": max(prod(stream.taps) for stream in walk.streams),
    }


def _outside_bytes(context: StageContext, stages: list[Stage]) -> int:
    """Of the buffers that these stages share with the caller or with other stages."""
    program, touched = context.program, {x for stage in stages for x in stage.reads | stage.writes}
    return sum(
        max(program.bytes_touched(x, buffer) for x in stages if buffer in x.reads | x.writes)
        for buffer in touched
        if program.is_argument(buffer)
        or not {*program.readers[buffer], *program.writers[buffer]} <= set(stages)
    )
