"""From a log's program back to a function.

A log may come from anyone. So the function can hold arithmetic, loads and stores and nothing else:
no strings, addresses, pragmas, or calls other than to the mathematical functions listed here.
TOPI's sorts are calls only in name: each is a nest of its own, which the lowering replaces.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, Op, Range, StringImm, Var

from autosched.analysis.limits import check_size
from autosched.logs.encoding import BINARY
from autosched.tir import effects, ir, sorts

_ARITY = {
    name: count
    for count, names in {
        1: "acos acosh asin asinh atan atanh ceil clz cos cosh erf exp exp10 exp2 fabs floor "
        "isfinite isinf isnan likely log log10 log1p log2 nearbyint popcount reinterpret round "
        "rsqrt sigmoid sin sinh sqrt tan tanh trunc",
        2: "atan2 copysign fmod hypot ldexp nextafter pow",
        3: "fma if_then_else",
        4: "q_multiply_shift",
        7: "q_multiply_shift_per_axis",
        0: "break_loop continue_loop",
    }.items()
    for name in names.split()
}
_IN_PRIM = ("ceil", "clz", "if_then_else", "likely", "log2")
_OPERATORS = {
    name.lower(): getattr(tirx, name)
    for name in (*BINARY, "Not", "BitwiseNot", "Select", "Ramp", "Broadcast")
}
_DTYPE = re.compile(r"(bool|u?int\d+|b?float\d+(_e\dm\d[a-z0-9]*?)?)(x\d+)?")
_SCOPES = ("global", "local", "shared", "shared.dyn")
_DETECT_ACCESSES = {"tirx.script_parsing_detect_access": tirx.IntImm("int32", 3)}


def decode(
    program: Any, names: Sequence[str], size_names: Sequence[str], owners: Mapping[str, int]
) -> tirx.PrimFunc:
    """Raises a ValueError, or whatever TVM raises, if the program is malformed."""
    if not (isinstance(program, list) and len(program) == 2):
        raise ValueError("it has no program")
    decoder = _Decoder(size_names, owners)
    if len(names) != len(program[0]):
        names = [""] * len(program[0])
    params = [decoder.parameter(*each) for each in zip(program[0], names, strict=True)]
    body = decoder.statement(program[1])
    if not isinstance(body, s_tir.SBlockRealize):
        raise ValueError("its body is not a block")
    func = tirx.PrimFunc(params, body).with_attr({"global_symbol": "main", "s_tir": True})
    if called := effects.host_calls(body):
        raise ValueError(f"it calls {called[0]!r}, which a log may not do")
    check_size(func)
    func = tvm.get_global_func("script.Complete")(func, [], True)
    if not s_tir.analysis.verify_well_formed(func, assert_mode=False):
        raise ValueError("it uses a variable where that is not defined")
    return func


class _Decoder:
    """Fields are read in the order in which they were written, since that numbers the variables."""

    def __init__(self, size_names: Sequence[str], owners: Mapping[str, int]) -> None:
        self._variables: list[Any] = []
        self._size_names, self._owners = iter(size_names), owners
        self._allocated: dict[int, list[ir.Buffer]] = defaultdict(list)
        self._blocks = 0

    def parameter(self, node: Any, name: str) -> Var:
        match node:
            case ["buffer", *_]:
                return self._new_buffer(node, name)
            case ["new", dtype]:
                return self._new_variable(dtype, name)
        return self.expression(node)

    def expression(self, node: Any) -> ir.Expr:
        match node:
            case ["var", int(number)] if not tirx.is_buffer_var(self._known(number)):
                return self._known(number)
            case ["new", dtype]:
                return self._new_variable(dtype, next(self._size_names, ""))
            case ["int", dtype, int(value)]:
                return tirx.IntImm(_dtype(dtype), value)
            case ["float", dtype, str(value)]:
                return tirx.FloatImm(_dtype(dtype), float.fromhex(value))
            case ["cast", dtype, value]:
                return tirx.Cast(_dtype(dtype), self.expression(value))
            case ["load", buffer, indices]:
                return tirx.BufferLoad(self._buffer(buffer), self._expressions(indices))
            case ["let", var, value, body]:
                return tirx.Let(self._defined(var), *self._expressions([value, body]))
            case ["shuffle", vectors, indices]:
                return tirx.Shuffle(self._expressions(vectors), self._expressions(indices))
            case ["call", dtype, str(name), list(arguments)]:
                if _ARITY.get(name) != len(arguments):
                    raise ValueError(f"it calls {name!r}, which a log may not do")
                op = Op.get(f"{'prim' if name in _IN_PRIM else 'tirx'}.{name}")
                result = _dtype(dtype) if arguments else "void"
                return Call(op, self._expressions(arguments), ret_ty=result)
            case [str(tag), *operands] if tag in _OPERATORS:
                return _OPERATORS[tag](*self._expressions(operands))
        raise _unexpected(node, "an expression")

    def statement(self, node: Any) -> ir.Stmt:
        match node:
            case ["store", buffer, indices, value]:
                buffer, indices = self._buffer(buffer), self._expressions(indices)
                return tirx.BufferStore(buffer, self.expression(value), indices)
            case ["for", var, start, extent, step, 0 | 1 | 2 | 3 as kind, body]:
                head = self._defined(var), *self._expressions([start, extent])
                step = _maybe(self.expression, step)
                return tirx.For(*head, kind, self.statement(body), step=step)
            case ["while", condition, body]:
                return tirx.While(self.expression(condition), self.statement(body))
            case ["if", condition, then, otherwise]:
                taken = self.expression(condition), self.statement(then)
                return tirx.IfThenElse(*taken, _maybe(self.statement, otherwise))
            case ["seq", list(statements)]:
                return tirx.SeqStmt([self.statement(each) for each in statements])
            case ["bind", var, value]:
                return tirx.Bind(self._defined(var), self.expression(value))
            case [
                "evaluate",
                ["call", dtype, "tvm_call_packed", [["string", str(name)], *rest]],
            ] if name.startswith(sorts.PREFIX):
                given = [StringImm(name), *map(self._sort_argument, rest)]
                return tirx.Evaluate(Call("tirx.tvm_call_packed", given, ret_ty=_dtype(dtype)))
            case ["evaluate", value]:
                return tirx.Evaluate(self.expression(value))
            case ["allocate", buffer]:
                return tirx.AllocBuffer(self._new_buffer(buffer))
            case ["assert", condition]:
                return tirx.AssertStmt(tvm.ir.StringImm("RuntimeError"), self.expression(condition))
            case ["attribute", "extern_scope", value, body]:
                return tirx.AttrStmt(
                    0, "extern_scope", self.expression(value), self.statement(body)
                )
            case ["attribute", "pragma_scope", ["string", "seq"], body]:
                return tirx.AttrStmt(0, "pragma_scope", StringImm("seq"), self.statement(body))
            case ["break"]:
                return tirx.Break()
            case ["continue"]:
                return tirx.Continue()
            case ["realize", values, predicate, ["block", list(), list(), _, _] as block]:
                bound = self._expressions(values), self.expression(predicate)
                return s_tir.SBlockRealize(*bound, self._block(*block[1:]))
        raise _unexpected(node, "a statement")

    def _sort_argument(self, node: Any) -> ir.Expr:
        match node:
            case ["string", "values" | "indices" | "both" as wanted]:
                return StringImm(wanted)
            case ["call", _, "tvm_stack_make_array", [[_, _, _, [data]], [_, _, _, shape], *rest]]:
                parts = (
                    self._buffer(data).data,
                    tirx.tvm_stack_make_shape(*self._expressions(shape)),
                )
                return tirx.tvm_stack_make_array(*parts, *self._expressions(rest))
        return self.expression(node)

    def _block(self, axes: list[Any], views: list[Any], init: Any, body: Any) -> Any:
        number, self._blocks = self._blocks, self._blocks + 1
        axes, views = list(map(self._axis, axes)), list(map(self._view, views))
        init, body = _maybe(self.statement, init), self.statement(body)
        name, notes = (f"block{number - 1}", _DETECT_ACCESSES) if number else ("root", {})
        if isinstance(body, tirx.Evaluate) and sorts.read_call(body.value):
            notes = {}  # TVM cannot see what a call touches, and `accept` will say.
        return s_tir.SBlock(axes, [], [], name, body, init, self._allocated[number], views, notes)

    def _axis(self, node: Any) -> Any:
        match node:
            case ["axis", var, int(kind), start, extent] if 0 <= kind <= tirx.IterVar.Opaque:
                return tirx.IterVar(
                    var=self._defined(var), dom=self._span([start, extent]), iter_type=kind
                )
        raise _unexpected(node, "an axis")

    def _view(self, node: Any) -> Any:
        match node:
            case ["match", view, source, list(spans)]:
                view, source = self._new_buffer(view, is_view=True), self._buffer(source)
                region = tirx.BufferRegion(source, list(map(self._span, spans)))
                return s_tir.MatchBufferRegion(view, region)
        raise _unexpected(node, "a matched region")

    def _span(self, node: Any) -> Range:
        start, extent = self._expressions(node)
        return Range.from_min_extent(start, extent)

    def _expressions(self, nodes: Any) -> list[ir.Expr]:
        if not isinstance(nodes, list):
            raise _unexpected(nodes, "a list")
        return [self.expression(each) for each in nodes]

    def _known(self, number: int) -> Var:
        if not 0 <= number < len(self._variables) or self._variables[number] is None:
            raise ValueError(f"it has no variable {number}")
        return self._variables[number]

    def _defined(self, node: Any) -> Var:
        match node:
            case ["new", dtype]:
                return self._new_variable(dtype, "")
            case ["var", _]:
                return self.expression(node)
        raise _unexpected(node, "a variable")

    def _new_variable(self, dtype: Any, name: str) -> Var:
        self._variables.append(Var(_name(name, f"v{len(self._variables)}"), _dtype(dtype)))
        return self._variables[-1]

    def _buffer(self, node: Any) -> ir.Buffer:
        match node:
            case ["var", int(number)] if tirx.is_buffer_var(self._known(number)):
                return self._known(number)
        owner = self._owners.get(str(len(self._variables)), 0)
        self._allocated[owner].append(buffer := self._new_buffer(node))
        return buffer

    def _new_buffer(self, node: Any, name: str = "", is_view: bool = False) -> ir.Buffer:
        match node:
            case ["buffer", dtype, shape, scope] if scope in _SCOPES:
                number = len(self._variables)
                self._variables.append(None)
                shape, name = self._expressions(shape), _name(name, f"buffer{number}")
                strides = [Var("stride", ir.dtype_of(size)) for size in shape]
                view = {"strides": strides, "offset_factor": 1} if is_view else {}
                buffer = tirx.decl_buffer(
                    shape, _dtype(dtype), name, scope=scope, layout=None, **view
                )
                self._variables[number] = buffer
                return buffer
        raise _unexpected(node, "a buffer")


def _maybe(read: Callable[[Any], Any], node: Any) -> Any:
    return None if node is None else read(node)


def _name(wanted: str, otherwise: str) -> str:
    return wanted if wanted.isidentifier() else otherwise


def _dtype(name: Any) -> str:
    if not (isinstance(name, str) and _DTYPE.fullmatch(name)):
        raise _unexpected(name, "a dtype")
    return name


def _unexpected(node: Any, wanted: str) -> ValueError:
    return ValueError(f"it has {repr(node)[:60]} where a log may only have {wanted}")
