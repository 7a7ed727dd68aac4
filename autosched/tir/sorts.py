"""The packed calls by which TOPI sorts, read as what they compute."""

from math import prod
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Call, StringImm

from autosched.tir import ir

PREFIX = "tvm.contrib.sort."


class Sort(NamedTuple):
    """The first elements of each row in order, and where they were. Equal ones keep their order,
    and a NaN is above all others."""

    source: ir.Buffer
    axis: int
    ascending: bool
    values: ir.Buffer | None
    indices: ir.Buffer | None

    @property
    def results(self) -> list[ir.Buffer]:
        return [each for each in (self.values, self.indices) if each is not None]

    @property
    def length(self) -> int:
        return ir.shape_of(self.source)[self.axis]

    @property
    def kept(self) -> int:
        return ir.shape_of(self.results[0])[self.axis]

    @property
    def stride(self) -> int:
        """Between a row's neighbours."""
        return prod(ir.shape_of(self.source)[self.axis + 1 :])

    @property
    def rows(self) -> int:
        return prod(ir.shape_of(self.source)[: self.axis]) * self.stride


def read_sort(nest: ir.Stmt) -> Sort | None:
    """Of a block that is one such call, on whole buffers."""
    block = nest.block if isinstance(nest, s_tir.SBlockRealize) else nest
    if not isinstance(block, s_tir.SBlock) or block.iter_vars or block.match_buffers:
        return None
    return read_call(block.body.value) if isinstance(block.body, tirx.Evaluate) else None


def read_call(call: ir.Expr) -> Sort | None:
    if not _is_call(call, "tvm_call_packed"):
        return None
    name, *arguments = map(_plain, call.args)
    buffers = [each for each in arguments if tirx.is_buffer_var(each)]
    match str(name).partition(PREFIX), buffers[1:], arguments[len(buffers) :]:
        case ("", _, "sort"), [values], [int(axis), int(ascending)]:
            k, indices = 0, None
        case ("", _, "argsort"), [indices], [int(axis), int(ascending)]:
            k, values = 0, None
        case ("", _, "topk"), [values], [int(k), int(axis), "values", int(ascending)]:
            indices = None
        case ("", _, "topk"), [indices], [int(k), int(axis), "indices", int(ascending)]:
            values = None
        case ("", _, "topk"), [values, indices], [int(k), int(axis), "both", int(ascending)]:
            pass
        case _:
            return None
    shape = list(buffers[0].shape)
    if not -len(shape) <= axis < len(shape) or len(set(buffers)) < len(buffers):
        return None
    if k > getattr(shape[axis], "value", k):
        return None
    shape[axis] = tirx.const(k) if k > 0 else shape[axis]
    fits = all(_same_shape(each.shape, shape) for each in buffers[1:])
    fits &= values is None or values.dtype == buffers[0].dtype
    return Sort(buffers[0], axis % len(shape), bool(ascending), values, indices) if fits else None


def find_sorts(root: Any) -> dict[ir.Stmt, Sort]:
    """By their statements: those that are nests of their own, or in a block that steps made."""
    block = root.block if isinstance(root, s_tir.SBlockRealize) else root
    if sort := read_sort(block):
        return {block.body: sort}
    if isinstance(block, s_tir.SBlock) and (block.name_hint == "root" or block.annotations):
        nests = ir.top_level_nests(block.body)
        return {call: sort for nest in nests for call, sort in find_sorts(nest).items()}
    return {}


def other_calls(root: Any) -> list[Call]:
    """All but those that spell its sorts."""
    own = set(ir.find(list(find_sorts(root)), Call))
    return [call for call in ir.find(root, Call) if call not in own]


def _plain(argument: ir.Expr) -> Any:
    """A Python constant or a whole buffer, if it is one."""
    if isinstance(argument, StringImm | tirx.IntImm):
        return str(argument.value) if isinstance(argument, StringImm) else int(argument.value)
    if not _is_call(argument, "tvm_stack_make_array"):
        return None
    data, shape, strides, _, like, offset = argument.args
    if not (_is_call(data, "buffer_data") and _is_call(shape, "tvm_stack_make_shape")):
        return None
    buffer = data.args[0]
    is_whole = ir.is_constant(strides, 0) and ir.is_constant(offset, 0)
    is_whole &= ir.dtype_of(like) == ir.element_type(buffer)
    return buffer if is_whole and _same_shape(shape.args, buffer.shape) else None


def _same_shape(one: Any, other: Any) -> bool:
    def same(a: ir.Expr, b: ir.Expr) -> bool:
        return ir.same(a, b) if (size := ir.as_extent(a)) is None else bool(size == ir.as_extent(b))

    return len(one) == len(other) and all(map(same, one, other))


def _is_call(expr: ir.Expr, name: str) -> bool:
    return isinstance(expr, Call) and getattr(expr.op, "name", "").endswith(f".{name}")
