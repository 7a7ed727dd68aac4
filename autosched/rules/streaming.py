"""Products of few rows, whose time is that of reading their weights once."""

from functools import partial
from math import log2, prod

from tvm.ir import TensorLoad

from autosched.analysis import Stage
from autosched.analysis.access import main_load, pieces_of, steps_sharing
from autosched.analysis.contraction import find_factors
from autosched.intrinsics.roles import roles_on
from autosched.rules.draft import Draft, StageContext
from autosched.rules.tiles import OperandTile, Tiling
from autosched.steps import Step, marks
from autosched.tir import dtypes, ir

_FEW_USES = 64
"""With more uses of each weight, the matrix cores set a product's pace and not the memory."""
_LEAST_BYTES = 256 << 10
_BYTES_IN_FLIGHT = 128 << 10
"""For each core."""
_BYTES_A_THREAD = 64
"""Of a sweep's weights. With more, too few loads are in flight at once."""
_REPEATING, _REREADING = 1.05, 0.1
"""Cautious guesses, for a sweep that repeats a norm: its threads meet twice, and for each byte of
weights it reads some of the norm's inputs again."""


def streamed_arguments(context: StageContext) -> dict[int, ir.Buffer]:
    """By position, the large arguments that its products read whole, for a few uses each."""
    return context.remembered("streamed", partial(_streamed, context))


def weights_of(tiling: Tiling) -> OperandTile:
    """The operand with more rows or columns of its own."""
    rows, columns, _ = tiling.fusion.contraction.shape
    return tiling.a if rows > columns else tiling.b


def reads_weights_once(draft: Draft, tiling: Tiling) -> bool:
    """Whether it streams them from where they lie, and no two blocks read the same."""
    weights = weights_of(tiling)
    readers = tiling.tiles[1 if weights is tiling.a else 0]
    return readers == 1 and weights.packed_from is None and bool(streamed_arguments(draft.context))


def tally_streaming(draft: Draft) -> None:
    """Steers towards what was fastest on an H100, among a model's other kernels. Left alone, the
    prior sometimes picks a block that takes half as long again."""
    usage, total = draft.usage, sum(map(ir.bytes_of, streamed_arguments(draft.context).values()))
    if total < draft.hardware.cache_bytes / 8 or draft.context.chain:
        return
    if draft.tiling is None:
        each = total / (usage.blocks * usage.threads)
        usage.slowdown *= 1 + 0.1 * min(2, log2(max(1, each / _BYTES_A_THREAD)))
        if draft.context.is_repeated:
            again = max(0, usage.blocks * usage.loaded_bytes / total - 1)
            usage.slowdown *= _REPEATING + _REREADING * again
    elif roles_on(draft.hardware, draft.context.intrinsics):
        usage.is_streaming = True
        _tally_tiles(draft, draft.tiling)


def _tally_tiles(draft: Draft, tiling: Tiling) -> None:
    """The fastest had roles, a deep ring on most cores, no cluster, and few parts."""
    hardware, usage, contraction = draft.hardware, draft.usage, tiling.fusion.contraction
    weights = weights_of(tiling)
    if not weights.factor.compact:
        return
    together = min(-(-usage.blocks // hardware.cores), usage.resident(hardware))
    usage.slowdown *= 1 if reads_weights_once(draft, tiling) else 1.06
    if weights.late:
        is_bulk = tiling.specialisation and weights.role in tiling.specialisation.bulk
        usage.slowdown *= 1 if is_bulk else 1.15
        # A group waits for its own decoding, so a core needs two.
        usage.slowdown *= 1 if tiling.group_count * together > 1 else 1.1
        return
    ahead = max(
        0, usage.tile_bytes - _bytes_of(tiling.a) - (tiling.whole_bytes or _bytes_of(tiling.b))
    )
    # Rows that only pad a tile are not read from memory.
    filled = sum(map(min, contraction.shape, tiling.shape)) / sum(tiling.shape)
    wanted = min(_BYTES_IN_FLIGHT / together, usage.loaded_bytes / 2)
    usage.slowdown *= 1 + 0.7 * max(0, 1 - filled * ahead / wanted)
    usage.slowdown *= 1 + 0.3 * max(0, 0.75 - usage.blocks / hardware.cores)
    usage.slowdown *= 1 if tiling.specialisation else 1.2
    usage.slowdown *= 1.1 if any(_is_clustered(step) for step in draft.steps) else 1
    if tiling.parts * tiling.cluster_parts > 1:
        usage.slowdown *= 1.05 if usage.blocks <= hardware.cores else 1.2


def _is_clustered(step: Step) -> bool:
    return step[0] == "annotate" and step[-1].get(marks.CLUSTER, 1) > 1


def _bytes_of(tile: OperandTile) -> int:
    return len(tile.blocks) * prod(tile.shape) * dtypes.size(tile.operand.dtype)


def _streamed(context: StageContext) -> dict[int, ir.Buffer]:
    program, chain, fusion = context.program, context.chain, context.fusion
    if (chain and chain.masks) or (fusion and fusion.sparsity):
        return {}
    stages = chain.stages if chain else [context.stage, *context.epilogue.values()]
    if context.is_repeated:
        stages = [member.stage for member in context.sweeps[-1].members]
    products = (x for x in stages if x.irregular is None and program.contraction(x))
    found = {buffer for stage in products for buffer in _read_whole(stage)}
    return {n: x for n, x in enumerate(program.func.params) if x in found}


def _read_whole(stage: Stage) -> list[ir.Buffer]:
    found: list[ir.Buffer] = []
    for factor in find_factors(stage) or ():
        loads = [each.value for each in pieces_of(factor)] or [main_load(factor)]
        if loads[0] is None or any(ir.loads(list(load.indices)) for load in loads):
            continue
        buffers = list(dict.fromkeys(load.source for load in loads))
        elements = sum(prod(ir.shape_of(each)) for each in buffers)
        weights = elements * _packed_in(stage, loads[0])
        is_large = sum(map(ir.bytes_of, buffers)) >= _LEAST_BYTES
        if is_large and elements <= stage.iterations <= _FEW_USES * weights:
            found += (load.source for load in ir.loads(factor))  # With their scales.
    return found


def _packed_in(stage: Stage, load: TensorLoad) -> int:
    """How many weights share one of the loaded elements, as eight int4 share a word."""
    extents = {axis.var: axis.extent for axis in stage.axes}
    return prod(steps_sharing(load, x, extents) for x in ir.variables(load) & extents.keys())
