"""What must hold of a kernel in the tile IR, whoever made it."""

from itertools import pairwise

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.errors import ScheduleError
from autosched.layout import Layout
from autosched.lowering.tile_ir.nodes import Dot, Kernel, Load, Map, Reduce, Store, TileOp
from autosched.steps import marks
from autosched.tir import ir


def expect(holds: bool, block: str, what: str) -> None:
    if not holds:
        raise ScheduleError(f"Block {block} is marked as a tile program, but lacks {what}.")


def verify(kernel: Kernel) -> None:
    """Every tile is defined once, before it is used, and is read only where it was written."""
    defined: list[TileOp] = list(kernel.prologue)
    for op in kernel.loop.body:
        if isinstance(op, Dot):
            _verify_dot(kernel.name, op, defined)
        else:
            defined.append(op)
    (_verify_carried if kernel.loop.between else _verify_products)(kernel)


def _verify_products(kernel: Kernel) -> None:
    first, *others = kernel.loop.dots
    skips, is_plain = (
        kernel.work.skips or kernel.loop.skips,
        all(x is kernel.store for x in kernel.epilogue),
    )
    expect(kernel.work.hoists or not skips, kernel.name, "the hoisting that skipping needs")
    expect(not kernel.work.hoists or is_plain, kernel.name, "the lone store that hoisting needs")
    for dot in others:
        expect(dot.transposed == first.transposed, kernel.name, "one order for each side's tiles")
        expect(len(dot.scales) == len(first.scales), kernel.name, "as many scales for each product")
    results = {x for op in kernel.epilogue if isinstance(op, Reduce) for x in op.results}
    segments = {dot.sums: 1 for dot in kernel.loop.dots}
    expect(len(segments) == len(kernel.loop.dots), kernel.name, "an accumulator for each product")
    for each in kernel.epilogue:
        if isinstance(each, Reduce):
            segments |= dict.fromkeys(each.results, each.segment)
        unready = results - segments.keys()
        read = {load.source for load in ir.loads(each.body)}
        expect(not read & unready, each.name, "the reductions that it reads, before it")
        _verify_place(kernel, each, segments)
        if each.marks.get(marks.STAGED, 0):
            expect(not read & results, each.name, "a direct store, which reading a reduction needs")
    wide = [op for op in kernel.epilogue if op.segment == 1]
    expect(len(wide) <= 1, kernel.name, "a single block for the stores of whole tiles")


def _verify_carried(kernel: Kernel) -> None:
    """Of a loop with work between its dots. Its tiles take turns in one accumulator's registers,
    and each lane has only its own share of a sum until the loop ends."""
    loop, ops = kernel.loop, [*kernel.prologue, *kernel.loop.body, *kernel.epilogue]
    firsts, later = loop.firsts, [*loop.seconds, *loop.crossings]
    body = [op for op in loop.body if not isinstance(op, Load | Store)]
    is_chain = bool(firsts and loop.seconds) and all(isinstance(x.operands[0], Map) for x in later)
    is_chain &= all(x is y for x, y in zip([*firsts, *loop.between, *later], body, strict=True))
    expect(is_chain, kernel.name, "one dot that feeds another")
    last = later[0]
    _verify_partners(kernel, later)
    shapes = {(dot.intrinsic.name, dot.groups, dot.repeats) for dot in firsts}
    expect(len(shapes) == 1, kernel.name, "one layout for all its scores")
    for before, each in pairwise(body):
        if isinstance(each, Reduce) and isinstance(before, Map) and before.columns > 1:
            expect(
                isinstance(each.body.value.b, TensorLoad),
                each.name,
                "the map before it as its term",
            )
    sums = {x.body.buffer for x in body if isinstance(x, Reduce) and type(x.body.value) is tirx.Add}
    tiles = {
        x.sums if isinstance(x, Dot) else x.body.buffer for x in ops if not isinstance(x, Store)
    }
    live, latest = {last.sums}, firsts[0].sums
    for op in ops:
        if isinstance(op, Dot):
            live.add(op.sums)
            continue
        reads = [load for load in ir.loads(op.body) if load.source in tiles]
        expect(all(x.source in live for x in reads), op.name, "the tiles that it reads, before it")
        batch, row, column = (axis.var for axis in op.axes)
        for load in reads:
            along = op.within.var if isinstance(op, Reduce) else column
            own = ir.same(load.indices[:2], [batch, row]) and (
                load.indices[2].same_as(along) or ir.is_constant(load.indices[2], 0)
            )
            expect(own, op.name, f"reads of {load.source.name} at its own element only")
        if any(op is each for each in body):
            others = {load.source for load in reads} - {op.body.buffer}
            expect(not others & sums, op.name, "the end of the loop before it reads a sum")
        takes_turns = len(later) == 1 and isinstance(op, Map) and op.columns > 1
        if takes_turns and not op.body.buffer.same_as(last.sums):
            live, latest = live - {latest}, op.body.buffer
        if isinstance(op, Map):
            live.add(op.body.buffer)


def _verify_partners(kernel: Kernel, later: list[Dot]) -> None:
    """Several `later` dots have only their weights before them, and each a store of its own."""
    loop, name = kernel.loop, kernel.name
    additions = [op for op in loop.body if isinstance(op, Store)]
    stores, sums = [*kernel.stores, *additions], {dot.sums for dot in later}
    counts = len(kernel.stores), len(additions)
    is_each = counts == (len(loop.seconds), len(loop.crossings)) and len(additions) < 2
    expect(is_each and all(x is loop.body[-1] for x in additions), name, "a store for each product")
    if len(later) == 1:
        return
    weights = {dot.operands[0].body.buffer for dot in later}
    is_plain = {op.body.buffer for op in loop.between} == weights
    is_plain &= weights.isdisjoint(x.source for op in loop.between for x in ir.loads(op.body))
    is_plain &= len(kernel.epilogue) == len(kernel.stores)
    expect(is_plain, name, "weights that come straight from the scores, as several products need")
    for dot, store in zip(later, stores, strict=True):
        expect(ir.variables(store.body) & sums <= {dot.sums}, store.name, "its own product's sums")
    expect(all(marks.ADDS in op.marks for op in additions), name, "an addition in its loop")


def _verify_dot(name: str, dot: Dot, defined: list[TileOp]) -> None:
    intrinsic = dot.intrinsic
    is_defined = all(any(op is each for each in defined) for op in dot.operands)
    expect(is_defined, name, "the loads of its operands before their product")
    expect(len(dot.operands) == len(intrinsic.inputs), name, f"the inputs of {intrinsic.name}")
    pairs = zip(dot.operands, intrinsic.inputs, strict=True)
    tiles = {
        op.body.buffer: x.operand.dtype
        for op, x in pairs
        if isinstance(op, Load) and not x.is_coded
    }
    is_converted = dot.scales or (dot.afresh and intrinsic.c.dtype == "int32")
    tiles |= {} if is_converted else {dot.sums: intrinsic.c.dtype}
    wanted = list(tiles.values())
    expect(list(map(ir.element_type, tiles)) == wanted, name, f"tiles of the dtypes {wanted}")
    is_ordered = len(dot.recoding) == 16 and all(x % 4 < x // 4 for x in dot.recoding)
    expect(is_ordered or not intrinsic.positions, name, "ascending positions")
    expect(not (intrinsic.memory and dot.scales), name, "sums in registers, which a scale needs")
    for given, flag in zip(intrinsic.inputs, dot.transposed, strict=True):
        expect(flag in given.orders, name, f"tiles in an order that {intrinsic.name} reads")
    width = dot.repeats[1]
    expect(width in (intrinsic.widths or [width]), name, f"a width that {intrinsic.name} has")
    if dot.scales:
        known = isinstance(intrinsic.c.fragment, Layout)
        expect(known, name, "an accumulator with a known layout, which a scale needs")
        in_runs = len(dot.scales) == 1 or intrinsic.asynchrony is not None
        expect(in_runs, name, "a scale that is the same along a tile's K")


def _verify_place(kernel: Kernel, op: TileOp, segments: dict[ir.Buffer, int]) -> None:
    """`segments` are those of the tiles in registers."""
    dot = kernel.loop.dots[0]
    within = op.within.var if isinstance(op, Reduce) else Var("within", "int32")
    ranges = {each.var: each.extent for each in kernel.work.loops}
    ranges |= {axis.var: axis.extent for axis in op.axes}
    analyzer = ir.analyzer_over(ranges | {within: op.segment})
    corner = [*op.origin[:2], op.origin[2] * op.segment]
    covers = (op.rows, op.columns * op.segment) == (dot.extent(0), dot.extent(1))
    same = all(map(analyzer.can_prove_equal, corner, dot.origin))
    expect(covers and same, op.name, "the very tile that is summed")
    if op.segment > 1:
        known = isinstance(dot.intrinsic.c.fragment, Layout)
        whole = op.segment % dot.intrinsic.shape[1] == dot.strip(1) % op.segment == 0
        expect(known and whole, op.name, "segments that lie in one group's registers")
    batch, row, column = (axis.var for axis in op.axes)
    for load in (each for each in ir.loads(op.body) if each.source in segments):
        place = [batch, row, (column * op.segment + within) // segments[load.source]]
        own = all(map(analyzer.can_prove_equal, load.indices, place))
        expect(own, op.name, f"reads of {load.source.name} at its own element only")
