"""Indices that wrap around, however they are spelt."""

from tvm import tirx

from autosched.lowering.bounds import Bounds
from autosched.tir import ir


def with_floor_wraps(index: ir.Expr, needs: list[ir.Expr]) -> ir.Expr:
    """With `a % b` for each wrap. Adds to `needs` the tests that must hold for it to be right."""

    def as_floor(node: ir.Expr) -> ir.Expr:
        a, b = node.a, node.b
        if isinstance(node, tirx.Mod):
            needs.extend([a >= 0, b > 0])
            return tirx.FloorMod(a, b)
        is_low_bits = isinstance(b, tirx.IntImm) and 0 < b.value < 1 << 30
        return a % (b + 1) if is_low_bits and (b.value + 1).bit_count() == 1 else node

    index = ir.rewrite(index, (tirx.Mod, tirx.FloorMod), _wrapped_once)
    return ir.rewrite(index, (tirx.Mod, tirx.BitwiseAnd), as_floor)


def laps(wrap: ir.Expr, bounds: Bounds) -> list[int]:
    """The wrap's quotient a quarter of the way through the loops, and three quarters."""
    found = (bounds.sampled(wrap.a // wrap.b, part) for part in (0.25, 0.75))
    return [x.value if isinstance(x, tirx.IntImm) else 0 for x in found]


def _wrapped_once(wrap: ir.Expr) -> ir.Expr:
    """`(a % b + b) % b` is how C makes a remainder positive."""
    if isinstance(total := wrap.a, tirx.Add):
        for inner, period in ((total.a, total.b), (total.b, total.a)):
            is_wrap = isinstance(inner, tirx.Mod | tirx.FloorMod)
            if is_wrap and ir.same([inner.b, wrap.b], [period, period]):
                return tirx.FloorMod(inner.a, period)
    return wrap
