"""Evaluating a function slice by slice, so that its large intermediates never exist."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isinf, prod

import numpy as np
from tvm import tirx
from tvm.ir import Var

from autosched import dtypes, ir
from autosched.reference.accesses import check_accesses
from autosched.reference.bounds import Bounds, Tolerance, bounds_of
from autosched.reference.chunks import Chunk, map_chunks
from autosched.reference.estimates import Array, Estimate
from autosched.reference.evaluation import Evaluator, Results, blamed_on
from autosched.reference.expressions import Points, Unsupported
from autosched.reference.loops import Update, require
from autosched.reference.samples import Slice, choose_slices
from autosched.reference.scatters import Buffers, Scatter
from autosched.reference.slices import slicing_of

SAMPLE_ELEMENTS = 1 << 25
"""Of the largest intermediate. It is no time, so that a seed gives the same sample anywhere."""
_BYTES_AN_ELEMENT = 36
"""Three arrays at once, each with its bounds."""
_HEADROOM = 16
"""Outputs outside the sample are taken to be finite if those in it are this far from overflow."""


@dataclass
class Sampled(Results):
    """It has bounds in place of `written`, whose float64 would be the largest thing held."""

    bounds: dict[int, Bounds] = field(default_factory=dict)
    footprints: dict[int, Array] = field(default_factory=dict)
    """Which elements of each output are stored to."""
    checked: float = 1.0
    """The share of the evaluated outputs that have bounds."""


class SlicedEvaluator:
    """Raises Unsupported unless the function has large intermediates and can be cut."""

    def __init__(self, whole: Evaluator) -> None:
        self._whole, self._params = whole, list(whole.func.params)
        self._positions = {param: number for number, param in enumerate(self._params)}
        self._updates: list[Update] = []
        self._outputs: dict[int, Scatter] = {}
        """By the number of the stage."""
        known, stored = set(self._params), []
        for number, (updates, scatter) in enumerate(
            zip(whole.updates, whole.scatters, strict=True)
        ):
            require(len(updates) == 1 or (scatter is not None and scatter.buffer in known))
            update = updates[0] if scatter is None else scatter.dense
            stored.append(update.buffer if scatter is None else scatter.buffer)
            self._updates.append(update)
            if stored[-1] in self._positions:
                self._outputs[number] = scatter or _everywhere(update)
        known -= set(stored)
        require(len(set(stored)) == len(stored))
        for output in self._outputs.values():
            steering = ir.variables([output.guard, *output.indices])
            require(steering <= {*known, *output.dense.extents})
        for update in self._updates:
            own = set() if update.init is None else {update.buffer}
            require({load.source for load in ir.loads(update.expressions)} <= known | own)
            known.add(update.buffer)
        sizes = [prod(ir.shape_of(each)) for each in self._params if tirx.is_buffer_var(each)]
        outputs = {each.dense.buffer for each in self._outputs.values()}
        self._slicing = slicing_of(self._updates, outputs, max(sizes))
        self._most_slices = max(1, SAMPLE_ELEMENTS // self._slicing.elements)
        reads = (ir.variables(each.expressions) for each in self._slicing.updates)
        self._last_use = {var: number for number, seen in enumerate(reads) for var in seen}

    def peak_bytes(self) -> int:
        """The least that it holds at once beside the arguments."""
        bounds = sum(2 * ir.bytes_of(each.buffer) for each in self._outputs.values())
        return bounds + _BYTES_AN_ELEMENT * self._slicing.elements

    def evaluate(
        self, arguments: list[Array], whole_numbers: bool, tolerance: Tolerance | None, seed: int
    ) -> Sampled:
        buffers = {p: Estimate(each) for p, each in zip(self._params, arguments, strict=True)}
        footprints = {}
        for number, update in enumerate(self._updates):
            with blamed_on(self._whole.nests[number]):
                check_accesses(update, buffers)
                if number in self._outputs:
                    footprints[number] = self._outputs[number].footprint(buffers)
        size, rng = self._slicing.cuts[-1].size, np.random.default_rng(seed)
        live, notable = self._live(buffers), self._notable(buffers)
        slices = choose_slices(live, size, self._most_slices, notable, rng)
        results, pieces = Sampled(), defaultdict(list)

        def work(chunk: Chunk) -> None:
            for at in slices[chunk[0]]:
                for number, values in self._slice(at, buffers, whole_numbers, results).items():
                    output = self._outputs[number]
                    stores, places = output.places(self._loops(output.dense, at), buffers)
                    kept = _stored(values, stores)
                    dtype = ir.element_type(output.buffer)
                    pieces[number].append((places, *bounds_of(kept, dtype, tolerance)))

        # Edges may come on top of the sample, and should not add to its memory.
        map_chunks([len(slices)], work, -(-len(slices) // self._most_slices))
        evaluated = sum(b.low.size for each in pieces.values() for _, b, _ in each)
        unbounded = sum(free for each in pieces.values() for _, _, free in each)
        results.checked = 1 - unbounded / max(evaluated, 1)
        is_tame = not unbounded and self._starts_finite(buffers)
        for number, output in self._outputs.items():
            position, written = self._positions[output.buffer], footprints[number]
            sample = [(places, bounds) for places, bounds, _ in pieces[number]]
            results.bounds[position] = _around(sample, arguments[position], written, is_tame)
            results.footprints[position] = written
        return results

    def _slice(
        self, at: Slice, arguments: Buffers, whole_numbers: bool, results: Results
    ) -> dict[int, Estimate]:
        """The outputs' values, by the number of their stage."""
        cuts, outputs = self._slicing.cuts, {}
        buffers = {**arguments, **{c.positions: Estimate(p) for c, p in zip(cuts, at, strict=True)}}
        for number, update in enumerate(self._slicing.updates):
            with blamed_on(self._whole.nests[number]):
                buffers |= self._whole.evaluate_plain(
                    number, [update], buffers, whole_numbers, results
                )
            if number in self._outputs:
                outputs[number] = buffers[update.buffer]
            buffers = {b: each for b, each in buffers.items() if self._last_use.get(b, 0) > number}
        return outputs

    def _loops(self, update: Update, at: Slice) -> dict[Var, Array]:
        cuts = zip(self._slicing.cuts, at, strict=True)
        chosen = {var: positions for cut, positions in cuts for var in cut.loops}
        return {var: chosen.get(var, np.arange(update.extents[var])) for var in update.spatial}

    def _live(self, buffers: Buffers) -> Array:
        """Over the cut axes, where any output is stored."""
        cuts = self._slicing.cuts
        live = np.zeros([cut.extent for cut in cuts], bool)
        for output in self._outputs.values():
            extents = output.dense.extents
            order = [*(var for cut in cuts for var in extents if var in cut.loops), *extents]
            ranges = {var: slice(0, extents[var]) for var in order}
            holds = Points(ranges, buffers, False).evaluate(output.guard).value
            live |= holds.any(tuple(range(len(cuts), holds.ndim)))
        return live

    def _notable(self, buffers: Buffers) -> Mapping[int, set[int]]:
        """For each cut axis, where the integers that lie along it are least and greatest."""
        found: dict[int, set[int]] = defaultdict(set)
        for load in ir.loads([each for update in self._updates for each in update.expressions]):
            if load.source in buffers and not dtypes.is_float(ir.element_type(load.source)):
                for axis, cut in enumerate(self._slicing.cuts):
                    if len(load.indices) == 1 and load.indices[0] in cut.loops:
                        values = buffers[load.source].value[: cut.extent]
                        found[axis] |= {int(values.argmin()), int(values.argmax())}
        return found

    def _starts_finite(self, buffers: Buffers) -> bool:
        """Whether no input or constant could make an output NaN outside the sample."""
        exprs = [each for update in self._updates for each in update.expressions]
        if any(isinf(constant.value) for constant in ir.find(exprs, tirx.FloatImm)):
            return False
        read = ir.variables(exprs) - {each.buffer for each in self._outputs.values()}
        return all(_is_finite(buffers[var].value) for var in read & buffers.keys())


def sliced_evaluator(whole: Evaluator) -> SlicedEvaluator | None:
    try:
        return SlicedEvaluator(whole)
    except Unsupported:
        return None


def _everywhere(update: Update) -> Scatter:
    """A plain store, as the simplest of scatters."""
    loops, shape = iter(update.spatial), ir.shape_of(update.buffer)
    indices = [next(loops) if extent > 1 else tirx.const(0, "int32") for extent in shape]
    extents = {var: update.extents[var] for var in update.spatial}
    dense = Update(update.buffer, update.value, update.init, extents, update.spatial)
    return Scatter(update.buffer, indices, tirx.const(True, "bool"), dense)


def _stored(values: Estimate, stores: Array) -> Estimate:
    return values.map(lambda array: array.reshape(stores.shape)[stores])


def _is_finite(array: Array) -> bool:
    flat = np.reshape(array, -1)
    return all(map_chunks(flat.shape, lambda chunk: np.isfinite(flat[chunk]).all()))


def _around(
    sample: list[tuple[Array, Bounds]], before: Array, written: Array, is_tame: bool
) -> Bounds:
    """The sample's bounds, among those that hold without evaluating anything."""
    ends = dtypes.limits(dtype := str(before.dtype))
    if dtypes.is_float(dtype):
        sizes = (np.abs(end.astype("float64")).max(initial=0) for _, b in sample for end in b)
        if not (is_tame and max(sizes, default=0) * _HEADROOM < ends[1]):
            ends = np.nan, np.nan
    bounds = Bounds(*(np.where(written, np.array(end, before.dtype), before) for end in ends))
    for places, (low, high) in sample:
        bounds.low[places], bounds.high[places] = low, high
    return bounds
