"""Tracing integers back to the arguments that they come from."""

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, TensorRegion, Var

from autosched import ir
from autosched.reference.guards import operands

Slopes = dict[int, float]
"""By an argument's position, roughly how fast a value grows with it."""


class Flow:
    """Follows values through loops, bindings and the buffers of earlier stages."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.integers = [n for n, param in enumerate(func.params) if "int" in element_type(param)]
        """The positions of the integer arguments."""
        self._slopes: dict[Var, Slopes] = {func.params[n]: {n: 1.0} for n in self.integers}
        kinds = tirx.For, s_tir.SBlockRealize, tirx.Bind, tirx.Let, tirx.BufferStore
        definitions = ir.find(func.body, kinds) if self.integers else []
        for node in definitions * 2:  # The second time, for what a loop carries round.
            for var, value in _defined_by(node):
                known = self._slopes.get(var, {})
                self._slopes[var] = self.sources(value) | known

    def sources(self, expr: ir.Expr) -> Slopes:
        if isinstance(expr, Var | TensorLoad | TensorRegion):
            return self._slopes.get(expr if isinstance(expr, Var) else expr.source, {})
        constant = isinstance(getattr(expr, "b", None), tirx.IntImm) and int(expr.b)
        if constant and isinstance(expr, tirx.FloorMod | tirx.BitwiseAnd):
            return {}
        parts = operands(expr)
        factors = [1.0, -1.0 if isinstance(expr, tirx.Sub) else 1.0, 1.0]
        if isinstance(expr, tirx.Select) or ir.is_choice(expr):
            parts = parts[1:]
        elif isinstance(expr, tirx.Mul):
            factors = [float(each.value) if _is_number(each) else 1.0 for each in parts[::-1]]
        elif constant and isinstance(expr, tirx.Div | tirx.FloorDiv):
            factors[0] = 1 / constant
        elif constant and isinstance(expr, tirx.LShift | tirx.RShift):
            factors[0] = 2.0 ** (constant if isinstance(expr, tirx.LShift) else -constant)
        found: Slopes = {}
        for part, factor in zip(parts, factors, strict=False):
            for position, slope in self.sources(part).items() if factor else ():
                found[position] = max(slope * factor, found.get(position, slope * factor))
        return found


def element_type(param: Var) -> str:
    return ir.element_type(param) if tirx.is_buffer_var(param) else ir.dtype_of(param)


def _is_number(expr: ir.Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm)


def _defined_by(node: ir.Stmt) -> list[tuple[Var, ir.Expr]]:
    if isinstance(node, tirx.For):
        return [(node.loop_var, node.min), (node.loop_var, node.extent)]
    if isinstance(node, s_tir.SBlockRealize):
        axes = zip((axis.var for axis in node.block.iter_vars), node.iter_values, strict=True)
        return [*axes, *((match.buffer, match.source) for match in node.block.match_buffers)]
    if isinstance(node, tirx.BufferStore):
        return [(node.buffer, node.value)] if "int" in ir.element_type(node.buffer) else []
    return [(node.var, node.value)]
