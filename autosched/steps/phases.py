"""The rewrite that gives a product's groups, and the phases of its strides, axes of their own.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from math import gcd, prod

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis, Stage
from autosched.analysis.contraction import find_factors
from autosched.analysis.phases import Split, at_residue, find_splits, in_int32, tidied
from autosched.errors import ScheduleError
from autosched.steps.editing import Edit, fresh_nest
from autosched.tir import ir


def split_axes(
    edit: Edit, name: str, splits: Sequence[Sequence[int]], order: Sequence[int] = ()
) -> str:
    """Each split is an axis and its period. The product keeps its name, and may take its axes in
    another `order`. A new block, whose name is returned, puts its result back in the old shape."""
    written = edit.program.stage(name)
    stage, wanted = in_int32(written), list(map(list, splits))
    found = [each for each in find_splits(stage) if [each.axis, each.period] in wanted]
    if not found or len(found) != len(wanted):
        raise ScheduleError(f"the given axes of block {name} have no groups or phases")
    product = _Product(stage)
    for split in found:
        strided = product.keep_one_phase if split.tap is None else product.split_phases
        (strided if split.is_strided else product.split_groups)(split)
    merged = edit.new_name(f"{name}_merged")
    stored = [stage.position_of(index) for index in stage.store.indices if isinstance(index, Var)]
    if order and set(order) != set(stored):
        raise ScheduleError(f"the given order does not list the axes of block {name}")
    product.count_uneven_taps()
    nests, buffer = product.nests(
        name, merged, [stage.axes[n] for n in order or stored if n is not None]
    )
    edit.replace(written, nests)
    edit.allocated.append(buffer)
    return merged


class _Product:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._factors = stage, list(find_factors(stage) or ())
        self._axes = {axis.var: [axis] for axis in stage.axes}
        """What has become of each."""
        self._read_at: dict[Var, ir.Expr] = {}
        """Each new spatial axis, in terms of the old ones."""
        self._uneven: dict[Var, ir.Expr] = {}
        """For taps that phases do not share equally, whether a phase has the larger share."""
        self._hits: list[ir.Expr] = []
        """Where those have any term."""

    def split_groups(self, split: Split) -> None:
        own, (outer, inner) = self._stage.axes[split.axis], self._digits(split, 0)
        place = outer * split.period + inner
        self._factors = list(ir.substitute(self._factors, {own.var: place}))
        self._guard(1 - split.side, place < own.extent)

    def keep_one_phase(self, split: Split) -> None:
        """No tap reaches the others."""
        own, outer = self._stage.axes[split.axis], self._digits(split, split.offset)[0]
        self._axes[own.var].pop()
        self._hits.append(tirx.EQ((own.var + split.offset) % split.period, 0))
        self._make_dense(split, outer)

    def split_phases(self, split: Split) -> None:
        """A phase takes the taps start, start + phases, ...; without dilation, `start` is the
        phase. Where some have fewer, both factors are zero, so that no infinity meets a zero."""
        assert split.tap is not None
        own, tap = self._stage.axes[split.axis].var, self._stage.axes[split.tap]
        is_reversed, common = split.gap > 0, gcd(split.gap, split.period)
        reach = split.gap * (tap.extent - 1) * is_reversed
        first, shift = divmod(split.offset + reach, split.period)
        outer, phase = self._digits(split, shift)
        phases, gap = split.period // common, abs(split.gap) // common
        if common > 1:
            # No tap reaches the phases between.
            self._hits.append(tirx.EQ((own + shift) % common, 0))
            self._axes[own][1:] = [Axis(phase, phases, False)] * (phases > 1)
            self._read_at[phase] //= common
        phase = phase if phases > 1 else tirx.const(0, "int32")
        start = phase if gap == 1 else phase * pow(gap, -1, phases) % phases
        step, quotient = Var(tap.var.name, "int32"), Var("quotient", "int32")
        self._axes[tap.var] = [Axis(step, -(-tap.extent // phases), True)]
        taken, lag = start + step * phases, 0 if gap == 1 else (start * gap - phase) // phases
        self._make_dense(split, quotient)
        values = {
            quotient: outer + first - lag - step * gap,
            tap.var: tap.extent - 1 - taken if is_reversed else taken,
        }
        self._factors = list(ir.substitute(self._factors, values))
        if tap.extent % phases:
            self._uneven[tap.var] = start < tap.extent % phases

    def count_uneven_taps(self) -> None:
        """As one axis, on which a phase's own taps come first, so that its loop can end there."""
        if not self._uneven:
            return
        steps = [self._axes[var].pop() for var in self._uneven]
        counter = Axis(Var("tap", "int32"), prod(step.extent for step in steps), True)
        self._axes[next(iter(self._uneven))] = [counter]
        rest, count, values = counter.var, tirx.const(1, "int32"), {}
        for step, has_all in reversed(list(zip(steps, self._uneven.values(), strict=True))):
            most, fewer = step.extent, max(1, step.extent - 1)
            is_first = step is steps[0]
            values[step.var] = rest if is_first else tirx.Select(has_all, rest % most, rest % fewer)
            rest = tirx.Select(has_all, rest // most, rest // fewer)
            count *= tirx.Select(has_all, *(tirx.const(n, "int32") for n in (most, most - 1)))
        self._factors = list(ir.substitute(self._factors, values))
        for side in range(2):
            self._guard(side, counter.var < count)

    def nests(self, name: str, merged: str, order: list[Axis]) -> tuple[list[ir.Stmt], ir.Buffer]:
        """The product's and the merging one, and the buffer between them."""
        stage, dtype = self._stage, ir.element_type(self._stage.store.buffer)
        stored = [y for x in order for y in self._axes[x.var]]
        axes = [*stored, *(y for x in stage.axes if x.reduction for y in self._axes[x.var])]
        extents = {axis.var: axis.extent for axis in axes}
        a, b = (ir.cast(dtype, tidied(each, extents)) for each in self._factors)
        buffer = ir.new_buffer(f"{name}_split", [axis.extent for axis in stored], dtype)
        total = tirx.BufferLoad(buffer, [axis.var for axis in stored])
        update = tirx.BufferStore(buffer, total + a * b, total.indices)
        value = ir.substitute(total, self._read_at)
        if self._hits:
            value = tirx.Select(ir.every(self._hits), value, tirx.const(0, dtype))
        value = value if ir.is_constant(stage.init, 0) else value + stage.init
        store = tirx.BufferStore(stage.store.buffer, value, stage.store.indices)
        product = fresh_nest(name, axes, [update], [tirx.const(0, dtype)])
        return [product, fresh_nest(merged, stage.spatial, [store], [])], buffer

    def _make_dense(self, split: Split, quotient: Var) -> None:
        dense = at_residue(self._stage, self._factors[split.side], split, quotient, 0)
        self._factors[split.side] = dense
        # The new axes overhang the old, and may reach what the function never read.
        for load in ir.loads(dense):
            for index, extent in zip(load.indices, ir.shape_of(load.source), strict=True):
                if quotient in ir.variables(index):
                    self._guard(split.side, tirx.all(index >= 0, index < extent))

    def _digits(self, split: Split, shift: int) -> tuple[Var, Var]:
        own, period = self._stage.axes[split.axis], split.period
        outer, inner = (Var(f"{own.var.name}_{n}", "int32") for n in range(2))
        count = -(-(own.extent + shift) // period)
        self._axes[own.var] = [Axis(outer, count, False), Axis(inner, period, False)]
        self._read_at |= {outer: (own.var + shift) // period, inner: (own.var + shift) % period}
        return outer, inner

    def _guard(self, side: int, condition: ir.Expr) -> None:
        factor = self._factors[side]
        zero = tirx.const(0, ir.dtype_of(factor))
        self._factors[side] = tirx.if_then_else(condition, factor, zero)
