"""Random scatters, of any operator, dtype and loop order, with the stages before them."""

from random import Random

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.steps.editing import loop, plain_nest, scope
from autosched.tir import dtypes, ir

_FLOATS = ("float32", "float32", "float16", "bfloat16", "float64")
_INTEGERS = ("int32", "int64", "uint32", "int8", "uint16")


def generate_scatter(seed: int, elements: int) -> tirx.PrimFunc:
    """Of about so many terms."""
    rng = Random(seed)
    dtype = rng.choice(_FLOATS if rng.random() < 0.65 else _INTEGERS)
    before, after = rng.choice((1, 1, 3)), rng.choice((1, 2, 5, 8, 12, 64))
    updates = max(2, elements // (before * after) + rng.randrange(7))
    rows = rng.choice((1, 3, 17, updates // 2 + 1, 5 * updates))
    b, i, j = axes = _axes(before, updates, after)
    steering = [i, *(each for each in (b, j) if rng.random() < 0.25)]
    ids = ir.new_buffer("Ids", [each.extent for each in steering], rng.choice(("int32", "int64")))
    x = ir.new_buffer("X", [before, updates, after], dtype)
    y = ir.new_buffer("Y", [before, rows, after], dtype)
    nests, source = [], x
    if rng.random() < 0.3:
        source, own = ir.new_buffer("Scaled", x.shape, dtype), _axes(before, updates, after)
        at = [each.var for each in own]
        value = x[*at] * tirx.const(3, dtype)
        nests.append(plain_nest("Scale", own, [tirx.BufferStore(source, value, at)], []))
    if rng.random() < 0.6:
        own, value = _axes(before, rows, after), tirx.const(rng.choice((0, 0, 2)), dtype)
        nests.append(
            plain_nest("Start", own, [tirx.BufferStore(y, value, [x.var for x in own])], [])
        )

    index = row = ids[*(each.var for each in steering)]
    if rng.random() < 0.3:  # Most go to one row.
        row = tirx.Select(index % 4 > 0, ir.constant_like(index, rows // 2), index)
    at = [b.var, row, j.var]
    body = tirx.BufferStore(y, _combined(rng, y[*at], source[b.var, i.var, j.var]), at)
    if rng.random() < 0.3:
        body = tirx.IfThenElse(rng.choice([index % 3 < 2, i.var % 5 > 0]), body, None)
    for axis in rng.sample(axes, len(axes)):
        body = loop(axis.var, axis.extent, body)
    nests.append(scope("Scatter", body, [], {}))
    root = s_tir.SBlock([], [], [], "root", ir.sequence(nests), None, [source] * (source is not x))
    attrs = {"global_symbol": "main", "s_tir": True}
    return tirx.PrimFunc([x, ids, y], s_tir.SBlockRealize([], True, root)).with_attr(attrs)


def _axes(*extents: int) -> list[Axis]:
    return [Axis(Var(name, "int32"), n, False) for name, n in zip("bij", extents, strict=True)]


def _combined(rng: Random, held: ir.Expr, term: ir.Expr) -> ir.Expr:
    values = [held + term, held + term, term + held, held - term, term]
    values += [tirx.min(held, term), tirx.max(term, held)]
    if not dtypes.is_float(ir.dtype_of(held)):
        values += [held ^ term, held * tirx.const(3, ir.dtype_of(held)) + term]
    return rng.choice(values)
