"""The tile IR as text."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from autosched.lowering.tile_ir.nodes import Dot, Kernel, Load, Map, Reduce, Store, TileOp, Work
from autosched.steps import marks
from autosched.tir import ir


def format_kernel(kernel: Kernel) -> str:
    loop = kernel.loop
    named = "stages", "prefetch", "interleave", "overlap", "ping_pong", "quick", "skips"
    options = {name: getattr(loop, name) for name in named}
    options["parts"] = loop.part and loop.part.extent != 1 and loop.part.extent
    lines = [f"kernel {kernel.name}{_options(_sharing(kernel.work))}"]
    lines += (f"for {each.var.name} in {each.extent}:" for each in kernel.work.loops)
    lines += (f"  {axis.var.name} = {_text(value)}" for axis, value in kernel.work.entering)
    lines += (f"  {line}" for op in kernel.prologue for line in _lines(op))
    lines.append(f"  for {loop.var.name} in {loop.extent}{_options(options)}:")
    lines += (f"    {line}" for op in loop.body for line in _lines(op))
    lines += (f"  {line}" for op in kernel.epilogue for line in _lines(op))
    return "\n".join(lines)


def _sharing(work: Work) -> dict[str, Any]:
    plain = vars(Work(work.loops, entering=work.entering, apart=work.apart, band=work.band))
    given = vars(work) | {"counter": work.counter is not None or None}
    return {name: value for name, value in given.items() if value is not plain[name]}


def _lines(op: Load | Dot | Map | Reduce | Store) -> Iterator[str]:
    if isinstance(op, Dot):
        operands = ", ".join(
            load.body.buffer.name + ".T" * turned
            for load, turned in zip(op.operands, op.transposed, strict=True)
        )
        how = {"intrinsic": op.intrinsic.name, "groups": op.groups, "repeats": op.repeats}
        scale = f" * ({', '.join(_text(x.body) for x in op.scales)})" if op.scales else ""
        tile = f"{op.sums.name}: {op.extent(0)}×{op.extent(1)} {op.sums.dtype}"
        yield f"{tile} {'=' if op.afresh else '+='} dot({operands}){scale}{_options(how)}"
        return
    notes = {key.removeprefix(marks.PREFIX): value for key, value in op.marks.items()}
    if isinstance(op, Store):
        yield f"store {op.rows}×{op.columns} {_place(op)}{_options(notes)}"
        yield from (f"  {line}" for line in _statements(op.body))
        return
    tiles = op.results if isinstance(op, Reduce) else [op.body.buffer]
    defined = ", ".join(f"{tile.name}: {op.rows}×{op.columns} {tile.dtype}" for tile in tiles)
    if isinstance(op, Load | Map):
        verb, notes = "load" if isinstance(op, Load) else "map", notes | {"map": 0}
        yield from (
            f"{defined} = {verb} {_place(op)}{_options(notes)}",
            f"  {_text(op.body.value)}",
        )
        return
    over = f"{op.within.var.name} in {op.within.extent}"
    yield f"{defined} = reduce {_place(op)} over {over}{_options(notes)}"
    yield f"  starting at {', '.join(map(_text, op.inits))}" if op.inits else "  carried"
    yield from (f"  {line}" for line in _statements(op.body))


def _statements(body: ir.Stmt) -> Iterator[str]:
    if isinstance(body, tirx.IfThenElse):
        yield f"if {_text(body.condition)}:"
        yield from (f"  {line}" for line in _statements(body.then_case))
        return
    for store in tirx.stmt_list(body):
        yield f"{_text(tirx.BufferLoad(store.buffer, store.indices))} = {_text(store.value)}"


def _place(op: TileOp) -> str:
    corners = zip(op.axes, op.origin, strict=True)
    return f"from {', '.join(f'{axis.var.name}={_text(x)}' for axis, x in corners)}"


def _options(options: dict[str, Any]) -> str:
    given = [f"{name}={value}" for name, value in options.items() if value]
    return f"  [{', '.join(given)}]" if given else ""


def _text(expr: ir.Expr) -> str:
    """TVM's printer declares the variables and buffers first, a line each."""
    return str(expr).splitlines()[-1].replace("T.", "")
