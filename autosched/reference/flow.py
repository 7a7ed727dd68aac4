"""Tracing values back to the arguments that they come from."""

from collections.abc import Iterator

from tvm import s_tir, tirx
from tvm.ir import Call, PrimType, TensorLoad, TensorRegion, Var

from autosched.reference import functions
from autosched.tir import dtypes, effects, ir
from autosched.tir.sorts import other_calls

_DEFINITIONS = tirx.For, s_tir.SBlockRealize, tirx.Bind, tirx.Let, tirx.BufferStore
DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
SHIFTS = tirx.LShift, tirx.RShift

Slopes = dict[int, float]
"""By an argument's position, roughly how fast a value grows with it."""


class Flow:
    """Follows values through loops, bindings and the buffers of earlier stages."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.integers = [n for n, param in enumerate(func.params) if "int" in element_type(param)]
        """The positions of the integer arguments."""
        self._slopes: dict[Var, Slopes] = {func.params[n]: {n: 1.0} for n in self.integers}
        definitions = ir.find(func.body, _DEFINITIONS) if self.integers else []
        for node in definitions * 2:  # The second time, for what a loop carries round.
            for var, value in _defined_by(node):
                if not (tirx.is_buffer_var(var) and dtypes.is_float(ir.element_type(var))):
                    self._slopes[var] = self.sources(value) | self._slopes.get(var, {})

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


def steering_arguments(func: tirx.PrimFunc) -> set[int]:
    """The positions of those that reach an index, a test of a position, a loop's end, a divisor,
    a shift or a call of which nothing is known. Odd values may crash the function or hang it."""
    reached = ir.variables(list(_steered(func.body)))
    definitions = [each for node in ir.find(func.body, _DEFINITIONS) for each in _defined_by(node)]
    while found := [value for var, value in definitions if var in reached]:
        definitions = [each for each in definitions if each[0] not in reached]
        reached |= ir.variables(found)
    return {n for n, param in enumerate(func.params) if param in reached}


def _steered(body: ir.Stmt) -> Iterator[ir.Expr]:
    for access in ir.find(body, (TensorLoad, tirx.BufferStore)):
        yield from access.indices
    for loop in ir.find(body, (tirx.For, tirx.While)):
        yield from [loop.min, loop.extent] if isinstance(loop, tirx.For) else [loop.condition]
    for each in ir.find(body, (*DIVISIONS, *SHIFTS)):
        yield from [] if dtypes.is_float(ir.dtype_of(each)) else [each.b]
    counters = {loop.loop_var for loop in ir.find(body, tirx.For)}
    counters |= {axis.var for axis in ir.find(body, tirx.IterVar)}
    for test in ir.find(body, ir.COMPARISONS):
        is_on_positions = "int" in ir.dtype_of(test.a) and ir.unloaded_variables(test) & counters
        yield from [test] if is_on_positions else []
    for match in ir.find(body, s_tir.MatchBufferRegion):
        yield from (span.min for span in match.source.region)
    yield from foreign_calls(body)


def foreign_calls(root: ir.Stmt) -> list[Call]:
    """Those that the reference can make, but knows nothing of."""
    known = {*functions.KNOWN, "if_then_else", "likely", "reinterpret"}
    return [call for call in other_calls(root) if effects.call_name(call) not in known]


def decides_by_floats(root: ir.Stmt) -> bool:
    """Whether a rounding could change an integer, a truth value or a float's whole part."""

    def decides(expr: ir.Expr) -> bool:
        name = effects.call_name(expr) if isinstance(expr, Call) else ""
        if name in functions.DISCONTINUOUS or name == "reinterpret":
            return True
        if name in ("if_then_else", "likely") or not any(map(_is_float, operands(expr))):
            return False
        return isinstance(expr, tirx.FloorDiv | tirx.FloorMod | tirx.Mod) or not _is_float(expr)

    kinds = *ir.COMPARISONS, *DIVISIONS, tirx.Cast, Call
    return any(map(decides, ir.find(root, kinds)))


def operands(expr: ir.Expr) -> list[ir.Expr]:
    """What an expression is computed from; not a load's indices."""
    if isinstance(expr, Call):
        return list(expr.args)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast | tirx.Broadcast):
        return [expr.value]
    return [getattr(expr, name) for name in ("a", "b", "base", "body") if hasattr(type(expr), name)]


def _is_float(expr: ir.Expr) -> bool:
    return isinstance(expr.ty, PrimType) and dtypes.is_float(ir.dtype_of(expr))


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
        return [(node.buffer, node.value)]
    return [(node.var, node.value)]
