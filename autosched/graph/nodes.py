"""Nodes, which are loop nests with a result in memory, and values, which are ways to read them.

Reshapes, transposes, slices and padding make no node: they become index arithmetic in whatever
reads them. A node lays its result out as its main input lies, so a layout spreads by itself.
Arithmetic on small floats is in float32, and a result is rounded when it leaves its kernel.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad

from autosched.analysis.stage import Axis
from autosched.graph import addresses
from autosched.graph.addresses import new_axis
from autosched.graph.folding import can_evaluate
from autosched.graph.sizes import sizes_in
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic, sampled

_MOST_REPEATED = 120
"""The expression nodes of a value that is worked out again wherever it is read."""
Formula = Callable[..., ir.Expr]


def widened(dtype: str) -> str:
    return "float32" if dtypes.is_float(dtype) and dtypes.size(dtype) < 4 else dtype


class Reduction(NamedTuple):
    extents: Sequence[int]
    kind: type = tirx.Add
    start: ir.Expr = 0
    is_product: bool = False
    finds: bool = False
    """Whether its result is where the first extreme lies, rather than that value."""


class Update(NamedTuple):
    """A node that starts as another value, and then has some of its elements changed."""

    start: "Value"
    """Over the axes of the node's buffer."""
    places: Sequence[ir.Expr]
    """Where the node's value goes."""
    kind: type | None
    """How that meets what is there, unless it replaces it."""


class Scan(NamedTuple):
    """A node whose elements each combine its values so far along one axis."""

    axis: int
    kind: type


@dataclass(frozen=True, eq=False)
class Sort:
    """What the two nodes of a sort, its values and their positions, share."""

    shape: tuple[int, ...]
    """Of its source."""
    axis: int
    ascending: bool


@dataclass(eq=False)
class Node:
    name: str
    buffer: ir.Buffer
    """Of the widened dtype."""
    dtype: str
    is_fixed: bool
    """Whether it depends on the weights alone."""
    origin: Any = None
    """What the graph's maker knows it as, if it is given rather than computed."""
    axes: Sequence[Axis] = ()
    """Those of the buffer, and then any that are reduced."""
    value: ir.Expr = None
    reduction: Reduction | None = None
    sources: dict[ir.Buffer, "Node"] = field(default_factory=dict)
    """The node behind each buffer that it loads."""
    makers: list[Any] = field(default_factory=list)
    """The operator that it is part of, and any others that work out the same."""
    update: Update | None = None
    """If it has one, its axes are those of the changes."""
    scan: Scan | None = None
    sort: Sort | None = None

    @property
    def bytes(self) -> int:
        return self.size * dtypes.size(self.dtype)

    @property
    def size(self) -> int:
        return prod(ir.shape_of(self.buffer))

    @property
    def iterations(self) -> int:
        return prod(axis.extent for axis in self.axes)

    @property
    def is_product(self) -> bool:
        return self.reduction is not None and self.reduction.is_product

    @property
    def is_reduction(self) -> bool:
        """Other than a product."""
        return self.reduction is not None and not self.reduction.is_product

    @property
    def is_map(self) -> bool:
        return self.origin is None and not (self.reduction or self.scan or self.is_apart)

    @property
    def is_apart(self) -> bool:
        """Whether its function holds nothing else."""
        return bool(self.update or self.sort)

    @property
    def beginning(self) -> "Node":
        """What it is elementwise work on, or else itself."""
        node = self
        while node.is_map and (alike := [x for x in node.sources.values() if x.size == node.size]):
            node = min(alike, key=lambda each: each.origin is not None)
        return node


def reads_windows(readers: Sequence[Node], made: Sequence[Node]) -> bool:
    """Whether a convolution among `readers` slides along several dimensions of a node in `made`.
    Each tile then needs results from its neighbours, so that the two cannot share a kernel."""
    for node in (each for each in readers if each.is_product and each.name == "conv"):
        summed = {axis.var for axis in node.axes if axis.reduction}
        loads = (x for x in ir.loads(node.value) if node.sources[x.source] in made)
        used = [ir.variables(index) for load in loads for index in load.indices]
        if sum(bool(x & summed and x - summed) for x in used) > 1:
            return True
    return False


def users_of(nodes: Sequence[Node]) -> dict[Node, set[Node]]:
    users: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for source in node.sources.values():
            users[source].add(node)
    return users


@dataclass(frozen=True, eq=False)
class Value:
    axes: Sequence[Axis]
    dtype: str
    expr: ir.Expr
    """Of the widened dtype."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    def __call__(self, *indices: ir.Expr) -> ir.Expr:
        """One element. It is broadcast as in NumPy, so there may be more indices than axes."""
        pairs = zip(self.axes, indices[len(indices) - len(self.axes) :], strict=True)
        return ir.substitute(self.expr, {axis.var: index for axis, index in pairs})


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.maker: Any = None
        """The operator that is being translated."""
        self._owners: dict[ir.Buffer, Node] = {}
        self._aliases: dict[tuple[Node, tuple[int, ...]], ir.Buffer] = {}
        self._maps: dict[Any, Value] = {}
        """By their formulas, so that what every layer works out alike, as a mask, is done once."""
        self._copies: dict[Any, Node] = {}
        self._numbered: list[ir.Expr] = []

    def given(self, origin: Any, shape: Sequence[int], dtype: str, is_fixed: bool) -> Value:
        buffer = ir.new_buffer("given", shape, widened(dtype))
        node = self._add(Node("given", buffer, dtype, is_fixed and not is_symbolic(*shape), origin))
        return self._seen_as(node, shape, dtype)

    def compute(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        formula: Formula,
        reduction: Reduction | None = None,
        *,
        in_order: bool = False,
    ) -> Value:
        """`formula` takes the indices, and then the reduced ones. With `in_order` the result is
        stored, and in row-major order."""
        spatial = [new_axis(extent) for extent in shape]
        reduced = [new_axis(extent, True) for extent in (reduction.extents if reduction else ())]
        value = formula(*(_index(axis) for axis in (*spatial, *reduced)))
        axes = [axis for axis in (*spatial, *reduced) if axis.extent != 1]
        value = value if reduction and reduction.finds else ir.cast(widened(dtype), value)
        value = addresses.tidied(value, axes)
        if reduction or in_order:
            return self._stored(name, Value(spatial, dtype, value), axes, reduction, in_order)
        result = Value(spatial, dtype, value)
        if self._is_light(value, dtype):
            return result
        if (key := self.key_of(result)) not in self._maps:
            self._maps[key] = self._stored(name, result, axes, None, False)
        else:
            self.owner(self._maps[key].expr).makers.append(self.maker)
        return self._maps[key]

    def key_of(self, value: Value) -> Any:
        """Equal for values with the same formula."""
        rank = len(value.axes)
        self._numbered += [new_axis(1).var for _ in range(len(self._numbered), rank)]
        return value.shape, value.dtype, tvm_ffi.StructuralKey(value(*self._numbered[:rank]))

    def _stored(
        self,
        name: str,
        formula: Value,
        axes: list[Axis],
        reduction: Reduction | None,
        in_order: bool,
    ) -> Value:
        spatial, shape, dtype, value = formula.axes, formula.shape, formula.dtype, formula.expr
        places = {axis.var: axis.var for axis in axes}
        while division := addresses.find_division(value, axes):
            var, inner = division
            n = next(n for n, axis in enumerate(axes) if axis.var.same_as(var))
            axes, value = addresses.split(axes, value, var, inner)
            places |= {axes[n].var: places[var] // inner, axes[n + 1].var: places[var] % inner}
        if reduction and not (reduction.is_product or reduction.finds):
            axes, value = _without_repeats(axes, value, reduction)
        kept = [axis for axis in axes if not axis.reduction]
        if not (in_order or (reduction and reduction.is_product)):
            used = ir.variables(value)
            kept = _in_memory_order([axis for axis in kept if axis.var in used], axes, value)
        sources = self.sources_of(value)
        is_fixed = not reduction and all(each.is_fixed for each in sources.values())
        is_fixed &= not (is_symbolic(*(axis.extent for axis in kept)) or sizes_in(value))
        buffer = ir.new_buffer(name, [axis.extent for axis in kept], widened(dtype))
        node = Node(name, buffer, dtype, is_fixed and can_evaluate(value), None)
        node.axes = [*kept, *(axis for axis in axes if axis.reduction)]
        node.value, node.reduction, node.sources = value, reduction, sources
        self._add(node)
        if in_order:
            return self._seen_as(node, shape, dtype)
        return Value(spatial, dtype, tirx.BufferLoad(buffer, [places[x.var] for x in kept]))

    def updated(
        self, name: str, start: Value, places: Sequence[Value], new: Value, kind: type | None
    ) -> Value:
        """`start` with the elements of `new` at their places, one for each of its axes. It lies in
        memory as `start` does."""
        order, axes = self.order_of(start), [new_axis(extent) for extent in new.shape]
        indices, axes = list(map(_index, axes)), [axis for axis in axes if axis.extent != 1]
        start = self.permute(start, order)
        buffer = ir.new_buffer(name, start.shape, widened(start.dtype))
        place = tirx.BufferLoad(buffer, [places[n](*indices) for n in order])
        place = addresses.tidied(ir.narrow_indices(place, addresses.analyzer_of(axes)), axes)
        value = addresses.tidied(new(*indices), axes)
        node = Node(name, buffer, start.dtype, False, None, axes, value)
        node.update = Update(start, list(place.indices), kind)
        node.sources = self.sources_of([start.expr, value, list(place.indices)])
        return self.permute(self.whole(node), [order.index(n) for n in range(len(order))])

    def scanned(self, name: str, x: Value, axis: int, kind: type) -> Value:
        if x.shape[axis] == 1:
            return x
        axes = [new_axis(extent) for extent in x.shape]
        kept = [each for each in axes if each.extent != 1]
        value = addresses.tidied(x(*map(_index, axes)), kept)
        kept = _in_memory_order(kept, kept, value)
        buffer = ir.new_buffer(name, [each.extent for each in kept], widened(x.dtype))
        node = Node(name, buffer, x.dtype, False, None, kept, value, None, self.sources_of(value))
        node.scan = Scan([each is axes[axis] for each in kept].index(True), kind)
        self._add(node)
        return Value(axes, x.dtype, tirx.BufferLoad(buffer, [each.var for each in kept]))

    def whole(self, node: Node) -> Value:
        """Adds a node, and gives all of its buffer."""
        return self._seen_as(self._add(node), ir.shape_of(node.buffer), node.dtype)

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        return Value([value.axes[n] for n in order], value.dtype, value.expr)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if node := self.stored_in(value):
            return self._seen_as(node, shape, value.dtype)

        def element(*indices: ir.Expr) -> ir.Expr:
            # Dimensions are regrouped in the shortest stretches, so that indices stay simple.
            found, old, new = [], list(value.shape), list(zip(indices, shape, strict=True))
            while old:
                merged, own, extents = [old.pop(0)], list[ir.Expr](), list[int]()
                while prod(extents) != prod(merged):
                    if _is_less(prod(extents), prod(merged)):
                        index, extent = new.pop(0)
                        own, extents = [*own, index], [*extents, extent]
                    else:
                        merged.append(old.pop(0))
                found += addresses.digits(addresses.position(own, extents), merged)
            return value(*found)

        return self.compute("reshape", shape, value.dtype, element)

    def dense(self, value: Value) -> Value:
        """As a whole buffer in row-major order. A copy joins its producer's kernel if it can."""
        if (node := self.stored_in(value)) and node.dtype == value.dtype:
            return self._seen_as(node, value.shape, value.dtype)
        self.copy(value)
        node = self._copies.setdefault(self._contents(self.nodes[-1]), self.nodes[-1])
        if node is not self.nodes[-1]:
            self.nodes.pop()
        return self._seen_as(node, value.shape, value.dtype)

    def _contents(self, node: Node) -> Any:
        """Equal for maps with the same elements, in whatever shapes they see their sources."""
        analyzer = addresses.analyzer_of(node.axes)

        def flat(load: TensorLoad) -> ir.Expr:
            source = self.owner(load)
            whole = self._alias(source, [source.size])
            return tirx.BufferLoad(whole, [addresses.offset_of(load, analyzer)])

        return self.key_of(Value(node.axes, node.dtype, ir.rewrite(node.value, TensorLoad, flat)))

    def copy(self, value: Value) -> Value:
        return self.compute("copy", value.shape, value.dtype, value, in_order=True)

    def order_of(self, value: Value) -> list[int]:
        """Its axes as they lie, if it is all of some node's memory; or else as they come."""
        strides = addresses.strides_in(value.expr, value.axes)
        order = sorted(range(len(strides)), key=lambda n: -strides[n])
        return order if self.stored_in(self.permute(value, order)) else sorted(order)

    def stored_in(self, value: Value) -> Node | None:
        """The node whose memory the value is, in that very order."""
        if not isinstance(value.expr, TensorLoad):
            return None
        axes = [axis for axis in value.axes if axis.extent != 1]
        order = addresses.covering(value.expr, axes)
        is_same = order is not None and list(map(id, order)) == list(map(id, axes))
        return self.owner(value.expr) if is_same else None

    def owner(self, load: TensorLoad) -> Node:
        return self._owners[load.source]

    def sources_of(self, root: Any) -> dict[ir.Buffer, Node]:
        return {load.source: self.owner(load) for load in ir.loads(root)}

    def is_fixed(self, value: Value) -> bool:
        return all(self.owner(load).is_fixed for load in ir.loads(value.expr))

    def _add(self, node: Node) -> Node:
        node.makers = [self.maker]
        self.nodes.append(node)
        self._owners[node.buffer] = node
        return node

    def _alias(self, node: Node, shape: Sequence[int]) -> ir.Buffer:
        fresh = ir.new_buffer(node.name, shape, widened(node.dtype))
        buffer = self._aliases.setdefault((node, tuple(shape)), fresh)
        self._owners[buffer] = node
        return buffer

    def _seen_as(self, node: Node, shape: Sequence[int], dtype: str) -> Value:
        buffer, axes = self._alias(node, shape), [new_axis(extent) for extent in shape]
        return Value(axes, dtype, tirx.BufferLoad(buffer, list(map(_index, axes))))

    def _is_light(self, value: ir.Expr, dtype: str) -> bool:
        """Whether it only moves or scales data, or is simple arithmetic on indices."""
        parts = ir.find(value, Expr)
        if len(parts) > _MOST_REPEATED:
            return False
        if not any(isinstance(part, TensorLoad) for part in parts):
            return all(ir.is_choice(part) for part in parts if isinstance(part, Call))
        core, _ = ir.unscaled(value)
        if isinstance(core, TensorLoad) and not core.same_as(value):
            # Were it to be rounded before it is scaled, it might overflow.
            return _only_moves(core) and self.owner(core).dtype == dtype
        return _only_moves(value)


def _only_moves(value: ir.Expr) -> bool:
    if parts := ir.choice_parts(value):
        return not ir.loads(parts[0]) and all(map(_only_moves, parts[1:]))
    if isinstance(value, TensorLoad):
        return not ir.loads(value.indices)
    return isinstance(value, tirx.IntImm | tirx.FloatImm)


def _is_less(one: int, other: int) -> bool:
    """A size that is 1 at the sample still counts as a factor."""
    return sampled(one) < sampled(other) or (is_symbolic(one, other) and other % one == 0)


def _index(axis: Axis) -> ir.Expr:
    return axis.var if axis.extent != 1 else tirx.const(0, "int32")


def _without_repeats(
    axes: list[Axis], value: ir.Expr, reduction: Reduction
) -> tuple[list[Axis], ir.Expr]:
    """A reduction of what has been broadcast or upsampled takes each element once."""
    used, is_sum = ir.variables(value), reduction.kind is tirx.Add
    reduced = [axis for axis in axes if axis.reduction]
    idle = [x for x in reduced if x.var not in used and type(x.extent) is int and x.extent]
    is_plain = (
        dtypes.is_float(ir.dtype_of(value)) if is_sum else reduction.kind in (tirx.Max, tirx.Min)
    )
    if not (is_plain and 0 < len(idle) < len(reduced)):
        return axes, value
    repeats = tirx.const(prod(axis.extent for axis in idle), ir.dtype_of(value)) if is_sum else None
    left = [axis for axis in axes if not any(axis is each for each in idle)]
    return left, value if repeats is None else value * repeats


def _in_memory_order(kept: list[Axis], axes: Sequence[Axis], value: ir.Expr) -> list[Axis]:
    """As they lie in the first input that has them all."""
    for load in ir.loads(value):
        form = addresses.linear_form(load, axes) or []
        strides = {axis.var: abs(sampled(stride)) for axis, stride in zip(axes, form, strict=False)}
        if all(strides.get(axis.var) for axis in kept):
            return sorted(kept, key=lambda axis: -strides[axis.var])
    return kept
