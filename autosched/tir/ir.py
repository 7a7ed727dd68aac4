"""Reading and rewriting TVM expressions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.tir import dtypes, shields, symbolic
from autosched.tir.walking import find as find
from autosched.tir.walking import rewrite as rewrite

Expr = Any
Stmt = Any
Buffer = Any

INT32_LIMIT = 2**31
_ARITHMETIC = (
    tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod,
    tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max,
)  # fmt: skip
COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def dtype_of(expr: Expr) -> str:
    return str(expr.ty)


def element_type(buffer: Buffer) -> str:
    return str(buffer.dtype)


def element_of(expr: Expr) -> str:
    """Its dtype, without a vector's lanes."""
    return dtype_of(expr).partition("x")[0]


def with_element(expr: Expr, element: str) -> str:
    """The dtype of as many lanes."""
    return element + "".join(dtype_of(expr).partition("x")[1:])


def constant_like(expr: Expr, value: float) -> Expr:
    constant, lanes = tirx.const(value, element_of(expr)), expr.ty.dtype.lanes
    return constant if lanes == 1 else tirx.Broadcast(constant, lanes)


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    return tuple(map(extent_of, buffer.shape))


def as_extent(expr: Expr) -> Any:
    """A number; a `Size`, while a kernel for many sizes is compiled; or else None."""
    if domain := symbolic.active():
        return symbolic.read_size(expr, domain.known)
    return int(expr) if isinstance(expr, int | tirx.IntImm) else None


def extent_of(expr: Expr) -> int:
    extent: int | None = as_extent(expr)
    return int(expr) if extent is None else extent


def bytes_of(buffer: Buffer) -> int:
    return prod(shape_of(buffer)) * dtypes.size(element_type(buffer))


def cast(dtype: str, expr: Expr) -> Expr:
    if isinstance(expr, int | float | symbolic.Size):
        return symbolic.as_expr(expr, dtype)
    return expr if dtype_of(expr) == dtype else expr.astype(dtype)


def without_round_trips(root: Any) -> Any:
    """Without the casts to a wider dtype and back."""

    def shortened(outer: Expr) -> Expr:
        inner = outer.value
        is_back = isinstance(inner, tirx.Cast) and dtype_of(inner.value) == dtype_of(outer)
        is_exact = is_back and dtypes.holds(element_of(inner), element_of(outer))
        return inner.value if is_exact else outer

    return rewrite(root, tirx.Cast, shortened)


def unscaled(value: Expr) -> tuple[Expr, float]:
    """As an expression times a constant."""
    if isinstance(value, tirx.Mul) and isinstance(value.a, tirx.FloatImm):
        value = tirx.Mul(value.b, value.a)
    if not (isinstance(value, tirx.Mul | tirx.Div) and isinstance(value.b, tirx.FloatImm)):
        return value, 1.0
    if not 0 < abs(factor := float(value.b.value)) < float("inf"):
        return value, 1.0
    core, scale = unscaled(value.a)
    return core, scale * factor if isinstance(value, tirx.Mul) else scale / factor


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == value


def is_choice(expr: Expr) -> bool:
    """Whether `expr` is an if_then_else, which evaluates only the side that it takes."""
    return isinstance(expr, Call) and getattr(expr.op, "name", "") == "prim.if_then_else"


def every(conditions: Iterable[Expr]) -> Expr:
    needed = [condition for condition in conditions if not is_constant(condition, 1)]
    return reduce(tirx.And, needed) if needed else tirx.const(True, "bool")


def choice_parts(expr: Expr) -> list[Expr] | None:
    """The condition and both sides of a Select or an if_then_else."""
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    return list(expr.args) if is_choice(expr) else None


def operands(expr: Expr, kind: Any) -> list[Expr]:
    """What a tree of one binary operator joins, in order."""
    return operands(expr.a, kind) + operands(expr.b, kind) if type(expr) is kind else [expr]


def conjuncts(condition: Expr) -> list[Expr]:
    return [each for each in operands(condition, tirx.And) if not is_constant(each, 1)]


def without_branches(expr: Expr) -> Expr:
    """With both sides of each `and` and `or` evaluated, unless the second loads."""

    def eager(logic: Expr) -> Expr:
        if any(load.source.scope() != "local" for load in loads(logic.b)):
            return logic
        kind = tirx.BitwiseAnd if isinstance(logic, tirx.And) else tirx.BitwiseOr
        return cast("bool", kind(cast("int32", logic.a), cast("int32", logic.b)))

    return rewrite(expr, (tirx.And, tirx.Or), eager)


def same(left: Any, right: Any) -> bool:
    return bool(tvm_ffi.structural_equal(left, right))


def variables(root: Any) -> set[Var]:
    """Without the sizes, which are constants to a kernel."""
    found, domain = set(find(root, Var)), symbolic.active()
    return found - domain.known.keys() if domain else found


def unloaded_variables(root: Any) -> set[Var]:
    """Those that it uses other than as indices."""
    found: set[Var] = set()
    kinds = [(TensorLoad, lambda _: tvm_ffi.WalkResult.SKIP), (Var, found.add)]
    tvm_ffi.structural_walk(root, kinds, order="pre")
    return found


def substitute(root: Any, values: Mapping[Var, Expr]) -> Any:
    """Replace variables, each by a value of its own type."""
    typed = {
        var: value if tirx.is_buffer_var(var) else cast(dtype_of(var), value)
        for var, value in values.items()
    }
    return rewrite(root, Var, lambda var: typed.get(var, var))


def loads(root: Any) -> list[TensorLoad]:
    return find(root, TensorLoad)


def terms(expr: Expr) -> list[Expr]:
    """An integer expression as the summands that it spells out."""
    if isinstance(expr, tirx.Add):
        return terms(expr.a) + terms(expr.b)
    if isinstance(expr, tirx.Sub):
        return terms(expr.a) + [term * -1 for term in terms(expr.b)]
    if isinstance(expr, tirx.Mul) and isinstance(expr.b, tirx.IntImm):
        return [term * expr.b for term in terms(expr.a)]
    return [expr]


def index_type(count: int) -> str:
    if symbolic.is_symbolic(count) and (domain := symbolic.active()) and domain.dtype == "int64":
        return "int64"
    return "int32" if count < INT32_LIMIT else "int64"


def flat_offset(buffer: Buffer, indices: Iterable[Expr]) -> Expr:
    """The element offset of an access to a row-major buffer."""
    shape = shape_of(buffer)
    dtype = index_type(prod(shape))
    offset = tirx.const(0, dtype)
    for extent, index in zip(shape, indices, strict=True):
        offset = offset * extent + cast(dtype, index)
    return offset


def merged_offset(buffer: Buffer, indices: Iterable[Expr], analyzer: shields.Analyzer) -> Expr:
    """`flat_offset`, with the digits of one position put together again.

    TVM does that only if the position is a variable, so each sum that is divided poses as one.
    """
    indices = list(indices)
    bases = (as_extent(digit.b) for digit in find(indices, tirx.FloorMod))
    if symbolic.active() and symbolic.is_symbolic(*bases):
        flat = (known := symbolic.Indices()).offset(buffer, indices)
        is_narrow = index_type(prod(shape_of(buffer))) == "int32"
        if flat is not None and is_narrow and not known.divisions(flat):
            return known.spell(flat)
    stand_ins: list[tuple[Expr, Var]] = []

    def pose(digit: Expr) -> Expr:
        bound = analyzer.const_int_bound(digit.a)
        if (
            not isinstance(digit.a, tirx.Add)
            or bound.min_value < 0
            or bound.max_value >= INT32_LIMIT - 1
        ):
            return digit
        var = next((var for total, var in stand_ins if same(total, digit.a)), None)
        if var is None:
            stand_ins.append((digit.a, var := Var("position", dtype_of(digit.a))))
            bind_extent(analyzer, var, int(bound.max_value) + 1)
        return type(digit)(var, digit.b)

    offset = rewrite(flat_offset(buffer, indices), (tirx.FloorDiv, tirx.FloorMod), pose)
    offset = analyzer.simplify(offset) if stand_ins else offset
    for total, var in reversed(stand_ins):
        offset = substitute(offset, {var: total})
    return offset


def analyzer_over(extents: Mapping[Var, int]) -> shields.Analyzer:
    """An analyzer that knows each variable to lie in [0, extent)."""
    analyzer = shields.Analyzer()
    if domain := symbolic.active():
        for var, size in domain.known.items():
            low, high = domain.bounds(size)
            analyzer.bind(var, tvm.ir.Range(cast(domain.dtype, low), cast(domain.dtype, high + 1)))
    for var, extent in extents.items():
        bind_extent(analyzer, var, extent)
    return analyzer


def analyzer_within(nest: Stmt) -> shields.Analyzer:
    """An analyzer that knows the ranges of a nest's loops and block axes."""
    spans: dict[Var, list[tvm.ir.Range]] = defaultdict(list)
    for axis in (axis for block in find(nest, s_tir.SBlock) for axis in block.iter_vars):
        spans[axis.var].append(axis.dom)
    for loop in find(nest, tirx.For):
        spans[loop.loop_var].append(tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    analyzer = analyzer_over({})
    for var, (span, *others) in spans.items():
        # Unrolled copies may share a variable, and differ in its range.
        if all(same(span, other) for other in others):
            analyzer.bind(var, span)
    return analyzer


def bind_extent(analyzer: shields.Analyzer, var: Var, extent: int) -> None:
    dtype, end = dtype_of(var), symbolic.most(extent)
    # A bound that comes of several symbolic sizes' may be more than the variable can hold.
    end = min(end, INT32_LIMIT - 1) if dtype == "int32" else end
    analyzer.bind(var, _range_to(end, dtype))


@lru_cache(maxsize=1024)
def _range_to(end: int, dtype: str) -> tvm.ir.Range:
    return tvm.ir.Range(tirx.const(0, dtype), tirx.const(end, dtype))


def narrow_indices(root: Any, analyzer: shields.Analyzer) -> Any:
    """Do 64-bit arithmetic in 32 bits wherever its bounds allow."""

    def fits(expr: Expr) -> bool:
        bound = analyzer.const_int_bound(expr)
        return bound.min_value >= -INT32_LIMIT and bound.max_value < INT32_LIMIT

    def narrow(expr: Expr) -> Expr | None:
        if dtype_of(expr) != "int64":
            return None
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "int32":
            return expr.value
        if isinstance(expr, tirx.IntImm) and fits(expr):
            return tirx.const(expr.value, "int32")
        return None

    def replace(expr: Expr) -> Expr:
        if isinstance(expr, TensorLoad | tirx.BufferStore):
            indices = [index if (to := narrow(index)) is None else to for index in expr.indices]
            if isinstance(expr, TensorLoad):
                return tirx.BufferLoad(expr.source, indices)
            return tirx.BufferStore(expr.buffer, expr.value, indices)
        left, right = narrow(expr.a), narrow(expr.b)
        if left is None or right is None:
            return expr
        if isinstance(expr, COMPARISONS):
            return type(expr)(left, right)
        return tirx.Cast("int64", type(expr)(left, right)) if fits(expr) else expr

    return rewrite(root, (*_ARITHMETIC, *COMPARISONS, TensorLoad, tirx.BufferStore), replace)


def with_plain_indices(root: Any) -> Any:
    """With each index that is a variable or a constant spelled the same, whatever its width."""

    def plain(index: Expr) -> Expr:
        while isinstance(index, tirx.Cast) and dtype_of(index.value) in ("int32", "int64"):
            if not isinstance(index.value, Var | tirx.Cast | tirx.IntImm):
                break
            index = index.value
        fits = isinstance(index, tirx.IntImm) and abs(index.value) < INT32_LIMIT
        return tirx.const(index.value, "int32") if fits else index

    def replace(access: Any) -> Any:
        indices = [plain(index) for index in access.indices]
        if isinstance(access, TensorLoad):
            return tirx.BufferLoad(access.source, indices)
        return tirx.BufferStore(access.buffer, access.value, indices)

    return rewrite(root, (TensorLoad, tirx.BufferStore), replace)


def sequence(statements: Iterable[Stmt]) -> Stmt:
    flat = [each for statement in statements for each in tirx.stmt_list(statement)]
    if not flat:
        return tirx.Evaluate(0)
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


def top_level_nests(body: Stmt) -> list[Stmt]:
    """The statements of a body; all as one if any of them defines something for the rest."""
    nests = tirx.stmt_list(body)
    defining = (tirx.Bind, tirx.AllocBuffer, tirx.DeclBuffer)
    return [body] if any(isinstance(nest, defining) for nest in nests) else nests


def new_buffer(
    name: str, shape: Iterable[int], dtype: str, scope: str = "global", alignment: int = 16
) -> Buffer:
    extents = (cast(index_type(x), x) if symbolic.is_symbolic(x) else x for x in shape)
    return tirx.decl_buffer(
        tuple(extents), dtype, name, scope=scope, data_alignment=alignment, layout=None
    )


def with_fields(block: Any, **changes: Any) -> Any:
    """A copy of a block with some fields replaced."""
    names = (
        "iter_vars", "reads", "writes", "name_hint", "body",
        "init", "alloc_buffers", "match_buffers", "annotations",
    )  # fmt: skip
    return tvm.s_tir.SBlock(*(changes.get(name, getattr(block, name)) for name in names))


def with_root(func: tirx.PrimFunc, **changes: Any) -> tirx.PrimFunc:
    """A copy of a function with some fields of its root block replaced."""
    root = with_fields(func.body.block, **changes)
    return func.with_body(tvm.s_tir.SBlockRealize([], True, root))
