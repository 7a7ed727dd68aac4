"""Relax's operators as loop nests. TVM's own definitions serve for all but a few."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir import Call, Var

from autosched.analysis import Program, accept
from autosched.analysis.folds import Commutative, find_fold
from autosched.analysis.sizes import with_sizes
from autosched.analysis.stage import Stage
from autosched.errors import WorkloadError
from autosched.graph import Graph, Value
from autosched.graph.addresses import analyzer_of, new_axis
from autosched.graph.nodes import Reduction, widened
from autosched.tir import ir, symbolic

_DTYPES = frozenset({
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
})  # fmt: skip


def name_of(expr: Any) -> str:
    """The operator that an expression calls, or nothing."""
    is_operator = isinstance(expr, Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_operator else ""


def shape_of(expr: Any) -> tuple[int, ...]:
    return extents_of(expr.ty)


def extents_of(kind: Any) -> tuple[int, ...]:
    """Numbers, and a `Size` for each that depends on the model's symbolic sizes."""
    return tuple(map(symbolic.read_outer, kind.shape.values))


def tensor_type(shape: Sequence[int], dtype: str) -> Any:
    return relax.TensorType(list(map(symbolic.spell_outer, shape)), dtype)


def dtype_of(expr: Any) -> str:
    return str(expr.ty.dtype.dtype)


def is_known(kind: Any) -> bool:
    """Whether a type is a tensor that a graph can hold, or a tuple of them."""
    if isinstance(kind, relax.TupleType):
        return all(map(is_known, kind.fields))
    if not (isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr)):
        return False
    if kind.dtype is None or None in (extents := extents_of(kind)):
        return False
    is_filled = all(extent > 0 for extent in extents)
    # Each axis has a 32-bit index, and with symbolic sizes so have all of them together.
    longest = prod(extents) if symbolic.is_symbolic(*extents) else max(extents, default=1)
    return str(kind.dtype.dtype) in _DTYPES and is_filled and longest < ir.INT32_LIMIT


def tensors_in(expr: Any) -> Iterator[Any]:
    """The variables and constants among a call's arguments."""
    if isinstance(expr, Call | relax.Tuple):
        for each in expr.args if isinstance(expr, Call) else expr.fields:
            yield from tensors_in(each)
    elif isinstance(expr, relax.TupleGetItem):
        yield from tensors_in(expr.tuple_value)
    elif isinstance(expr.ty, relax.TensorType | relax.TupleType):
        yield expr


class _Step(NamedTuple):
    buffer: ir.Buffer
    axes: list[Var]
    value: ir.Expr
    reduction: Reduction | None


@dataclass(frozen=True)
class Definition:
    name: str
    inputs: list[ir.Buffer]
    steps: list[_Step]
    outputs: list[ir.Buffer]

    def apply(self, graph: Graph, inputs: Sequence[Value], dtypes: Sequence[str]) -> list[Value]:
        values = dict(zip(self.inputs, inputs, strict=True))
        declared = dict(zip(self.outputs, dtypes, strict=True))

        def formula(step: _Step) -> Callable[..., ir.Expr]:
            return lambda *indices: ir.rewrite(
                ir.substitute(step.value, dict(zip(step.axes, indices, strict=True))),
                tvm.ir.TensorLoad,
                lambda load: values[load.source](*load.indices),
            )

        for step in self.steps:
            dtype = declared.get(step.buffer, ir.element_type(step.buffer))
            shape = ir.shape_of(step.buffer)
            values[step.buffer] = graph.compute(
                self.name, shape, dtype, formula(step), step.reduction
            )
        return [values[buffer] for buffer in self.outputs]


class Legalizer:
    """A model repeats its operators, so each definition is read once."""

    def __init__(self) -> None:
        self._known: dict[Any, Definition | None] = {}

    def definition(self, call: Call) -> Definition | None:
        """Of the call on widened floats, if it is regular stages."""
        stand_in, inputs = _on_stand_ins(call, widened)
        key = tvm_ffi.StructuralKey([stand_in.op, stand_in.attrs, inputs, stand_in.args])
        if key not in self._known:
            self._known[key] = _read(stand_in, inputs)
        return self._known[key]


def legalized(call: Call) -> tuple[tirx.PrimFunc, list[Any]] | None:
    """TVM's function for a call as it stands, and the tensors that it takes."""
    stand_in, inputs = _on_stand_ins(call, str)
    found = _legalize(stand_in, inputs)
    tensors = list(tensors_in(call))
    if found is None or not all(map(tirx.is_buffer_var, found[0].params)):
        return None
    return found[0], [tensors[n] for n in found[1]]


def _on_stand_ins(call: Call, retyped: Callable[[str], str]) -> tuple[Call, list[Var]]:
    inputs: list[Var] = []

    def replaced(expr: Any) -> Any:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([replaced(each) for each in expr.fields])
        if not isinstance(expr.ty, relax.TensorType):
            return expr
        kind = tensor_type(shape_of(expr), retyped(dtype_of(expr)))
        inputs.append(_stand_in(len(inputs), kind))
        return inputs[-1]

    return Call(call.op, [replaced(each) for each in call.args], call.attrs), inputs


_STAND_INS: dict[Any, Var] = {}


def _stand_in(number: int, kind: Any) -> Var:
    """The same variable each time, so that equal calls compare equal."""
    key = number, tvm_ffi.StructuralKey(kind)
    return _STAND_INS.setdefault(key, relax.Var(f"x{number}", kind))


def _legalize(call: Call, inputs: list[Var]) -> tuple[tirx.PrimFunc, list[int]] | None:
    """Also which input each of the function's first arguments is."""
    legalize, builder = call.op.get_attr("FLegalize"), relax.BlockBuilder()
    if legalize is None:
        return None
    try:
        with builder.testing_scope(def_vars=[]):
            result = legalize(builder, builder.normalize(call))
    except (RuntimeError, ValueError, TypeError, AssertionError, LookupError):
        return None  # TVM's own pipeline will meet it again, and say what is wrong.
    if name_of(result) != "call_tir" or len(result.args) != 2:
        return None
    places = {var: n for n, var in enumerate(inputs)}
    given = (each for each in result.args[1].fields if symbolic.read_outer(each) is None)
    order = [places.get(each) if isinstance(each, Var) else None for each in given]
    known = [place for place in order if place is not None]
    return (builder.get()[result.args[0]], known) if len(known) == len(order) else None


def _read(call: Call, inputs: list[Var]) -> Definition | None:
    if (found := _legalize(call, inputs)) is None:
        return None
    try:
        func = _with_model_sizes(accept(found[0], symbolic=True))
    except WorkloadError:
        return None
    program, params = Program(func), list(filter(tirx.is_buffer_var, func.params))
    steps = [step for step in map(_step, program.stages) if step is not None]
    if len(steps) < len(program.stages) or any(len(x) > 1 for x in program.writers.values()):
        return None
    taken = dict(zip(found[1], params, strict=False))
    buffers = [taken.get(n, Var("unused", "int32")) for n in range(len(inputs))]
    return Definition(name_of(call).removeprefix("nn."), buffers, steps, params[len(found[1]) :])


def _with_model_sizes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's function has copies of Relax's variables, by the same names."""
    sizes = {name: symbolic.read_outer(x.outer) for name, x in symbolic.model_sizes().items()}
    if not sizes:
        return func
    scalars = {x: sizes[x.name] for x in func.params if not tirx.is_buffer_var(x)}
    func = with_sizes(func, sizes)
    return func.with_body(ir.substitute(func.body, scalars))


def _step(stage: Stage) -> _Step | None:
    if stage.irregular or stage.in_place:
        return None
    store, value, reduction = stage.store, stage.store.value, None
    extents = {axis.var: axis.extent for axis in stage.axes}
    shape, reduced = ir.shape_of(store.buffer), [x.var for x in stage.axes if x.reduction]
    spanned = tuple(extents[x] if isinstance(x, Var) else 1 for x in store.indices)
    buffers = [store.buffer, *(load.source for load in ir.loads(value))]
    if spanned != shape or any(widened(t := ir.element_type(x)) != t for x in buffers[1:]):
        return None
    if reduced:
        fold = find_fold(stage.stores)
        if not isinstance(fold, Commutative) or ir.variables(stage.init):
            return None
        value = fold.terms[0]
        reduction = Reduction([extents[var] for var in reduced], fold.kinds[0], stage.init)
    axes = [new_axis(extent) for extent in (*shape, *(extents[var] for var in reduced))]
    pairs = zip((*store.indices, *reduced), axes, strict=True)
    values = dict.fromkeys(extents, 0) | {x: axis.var for x, axis in pairs if isinstance(x, Var)}
    value = ir.narrow_indices(ir.substitute(value, values), analyzer_of(axes))
    return _Step(store.buffer, [axis.var for axis in axes], value, reduction)
