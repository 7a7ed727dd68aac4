"""Nests that store under a condition, to places that they compute."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Var

from autosched import ir
from autosched.reference.chunks import Chunk, map_chunks
from autosched.reference.estimates import Array, Estimate, working_type
from autosched.reference.expressions import Points
from autosched.reference.hazards import Hazard, out_of_bounds
from autosched.reference.loops import Update, read_block, require

_MOST_PLACES = 1 << 24
Buffers = Mapping[ir.Buffer, Estimate]


@dataclass(frozen=True)
class Scatter:
    buffer: ir.Buffer
    indices: list[ir.Expr]
    guard: ir.Expr
    dense: Update
    """The stored values, in a buffer of their own with an axis for each loop."""

    def footprint(self, buffers: Buffers) -> Array:
        """Which elements are stored to. No two iterations may store to the same."""
        shape, extents = ir.shape_of(self.buffer), self.dense.extents
        swept = self._swept_axes()
        others = [axis for axis in range(len(shape)) if axis not in swept]
        whole = set(swept.values())
        loops = {var: np.arange(1 if var in whole else n) for var, n in extents.items()}
        _, places = self.places(loops, buffers)
        counts = np.zeros([1 if axis in swept else n for axis, n in enumerate(shape)], "int32")
        for axis in others:
            for index in (places[axis].min(initial=0), places[axis].max(initial=0)):
                if not 0 <= index < shape[axis]:
                    raise out_of_bounds(self.buffer, axis, self.indices[axis], int(index))
        np.add.at(counts, places, 1)
        if counts.max(initial=0) > 1:
            self._refuse_unsorted_offsets(buffers)
            require(False)
        return np.broadcast_to(counts > 0, shape)

    def places(self, loops: Mapping[Var, Array], buffers: Buffers) -> tuple[Array, tuple[Array]]:
        """Over a grid of the loops' values, which iterations store, and the indices of those."""
        grid = dict(zip(loops, np.ix_(*loops.values()), strict=True))
        bound = {var: Estimate(each.astype(ir.dtype_of(var))) for var, each in grid.items()}
        holds = Points({}, buffers, False, bound).evaluate(self.guard)
        at = Points({}, buffers, False, bound, (holds.value,))
        indices = [at.evaluate(index) for index in self.indices]
        require(all(each.error is None for each in (holds, *indices)))
        stores = np.broadcast_to(holds.value, [len(each) for each in loops.values()])
        chosen: Array = tuple(np.broadcast_to(each.value, stores.shape)[stores] for each in indices)
        return stores, chosen

    def apply(self, stored: Estimate, buffers: Buffers) -> Estimate:
        """What the buffer holds afterwards, given what the dense one does."""
        before = buffers[self.buffer]
        value = before.value.astype(working_type(ir.element_type(self.buffer)), "C")
        exact = before.error is None and stored.error is None
        error: Array = None if exact else np.zeros(value.shape) + before.slack

        def work(chunk: Chunk) -> None:
            spans = zip(self.dense.extents, chunk, strict=True)
            loops = {var: np.arange(span.start, span.stop) for var, span in spans}
            stores, places = self.places(loops, buffers)
            value[places] = stored.value[chunk][stores]
            if not exact:
                error[places] = 0 if stored.error is None else stored.error[chunk][stores]

        map_chunks(stored.value.shape, work)
        return Estimate(value, error)

    def _swept_axes(self) -> dict[int, Var]:
        """Those that a loop runs along from end to end, whatever the other loops do."""
        swept, extents = {}, self.dense.extents
        for axis, index in enumerate(self.indices):
            rest = ir.variables([self.guard, *self.indices[:axis], *self.indices[axis + 1 :]])
            is_alone = isinstance(index, Var) and index not in rest
            if is_alone and extents.get(index) == int(self.buffer.shape[axis]):
                swept[axis] = index
        return swept

    def _refuse_unsorted_offsets(self, buffers: Buffers) -> None:
        """Segments that overlap. Other repeated stores are for the loops as written to settle."""
        for start in ir.loads(self.indices):
            ends = (load for load in ir.loads(self.guard) if load.source.same_as(start.source))
            offsets = buffers[start.source].value
            is_segment = any(not ir.same(end.indices, start.indices) for end in ends)
            if is_segment and (offsets[..., 1:] < offsets[..., :-1]).any():
                raise Hazard(
                    f"stores twice to one element of {self.buffer.name}, since "
                    f"{start.source.name} does not ascend"
                )


def read_scatter(nest: ir.Stmt) -> Scatter:
    """Of plain loops around `if guard: store`. Raises Unsupported for anything else."""
    extents, block, values = read_block(nest)
    require(isinstance(block.body, tirx.IfThenElse) and block.body.else_case is None)
    require(isinstance(block.body.then_case, tirx.BufferStore) and block.init is None)
    guard, store = (ir.substitute(x, values) for x in (block.body.condition, block.body.then_case))
    require(store.buffer not in ir.variables([guard, store.value, *store.indices]))
    dtype = ir.element_type(store.buffer)
    require(bool(extents) and len(store.indices) > 0 and ir.dtype_of(store.value) == dtype)
    value = tirx.if_then_else(guard, store.value, tirx.const(0, dtype))
    dense = ir.new_buffer(store.buffer.name, extents.values(), dtype)
    update = Update(dense, value, None, extents, list(extents))
    scatter = Scatter(store.buffer, list(store.indices), guard, update)
    swept = set(scatter._swept_axes().values())
    require(prod(n for var, n in extents.items() if var not in swept) <= _MOST_PLACES)
    return scatter
