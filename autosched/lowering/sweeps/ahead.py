"""Keeping a CPU's memory busy: its own prefetcher stops at each page, and rests between passes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.lowering.sweeps.held import unrolled
from autosched.lowering.tiles.prefetch import FIRST_LEVEL, LINE_BYTES, SECOND_LEVEL, prefetch
from autosched.steps.patches import Formula
from autosched.tir import dtypes, ir, symbolic

_LEAST_BYTES, _LONGEST_ROW = 1 << 20, 1 << 14
_LEAD_BYTES, _LEAD_COLUMNS = 2048, 8

Passes = Sequence[Sequence[Formula]]


class Wanted(NamedTuple):
    """What a pass asks the cache for at each column."""

    element: TensorLoad
    level: int = SECOND_LEVEL


def along_rows(
    passes: Passes, column: Var, columns: int, origin: Var, rows: int
) -> list[list[Wanted]]:
    """For each pass over the patch of so many `rows` from `origin`, whose columns are neighbours.

    A lone pass asks for its inputs a little before it reads them. Of several, the first asks for
    the lines of the results, and the second for the inputs of the following patch.
    """

    def leading(load: TensorLoad) -> Wanted:
        count = ir.cast(ir.dtype_of(column), columns)
        later = column + tirx.min(_LEAD_BYTES // dtypes.size(ir.dtype_of(load)), count)
        places = {
            origin: tirx.Select(later < count, origin, origin + rows),
            column: tirx.Select(later < count, later, later - count),
        }
        return Wanted(ir.substitute(load, places), FIRST_LEVEL)

    ahead: list[list[Wanted]] = [[] for _ in passes]
    inputs = _streams(_inputs(passes), column, origin)
    if len(passes) == 1:
        ahead[0] = list(map(leading, inputs))
    elif passes and symbolic.sampled(columns) <= _LONGEST_ROW:
        results = [tirx.BufferLoad(x.buffer, x.indices) for x in passes[-1][-1].stores]
        ahead[0] = list(map(Wanted, _streams(results, column, origin)))
        ahead[1] = list(map(Wanted, ir.substitute(inputs, {origin: origin + rows})))
    return ahead


def across_rows(passes: Passes, column: Var, columns: int, row: Var) -> list[list[Wanted]]:
    """Where rows are neighbours, each of many columns lies in a page of its own."""
    is_long = symbolic.sampled(columns) >= 8 * _LEAD_COLUMNS
    later = {column: column + _LEAD_COLUMNS}
    inputs = (_streams(_inputs([each]) if is_long else [], row, column) for each in passes)
    return [[Wanted(ir.substitute(x, later), FIRST_LEVEL) for x in each] for each in inputs]


def prefetch_run(wanted: Wanted, sizes: Mapping[Var, int], vector: Var) -> ir.Stmt:
    """Its lines, for variables of these `sizes`. Neighbours in memory lie along the `vector`."""
    element, level = wanted
    line, used = LINE_BYTES // dtypes.size(ir.dtype_of(element)), ir.variables(element)
    places = (ir.substitute(element, {vector: n}) for n in range(0, sizes[vector], line))
    others = {var: size for var, size in sizes.items() if var in used - {vector}}
    return unrolled(others, ir.sequence(prefetch(each, level) for each in places))


def _inputs(passes: Passes) -> list[TensorLoad]:
    stores = [store for each in passes for formula in each for store in formula.stores]
    written = {store.buffer for store in stores}
    return [x for x in ir.loads([store.value for store in stores]) if x.source not in written]


def _streams(accesses: Sequence[TensorLoad], inner: Var, outer: Var) -> list[TensorLoad]:
    """Those of large arrays that run along `inner`, and move on with `outer`."""
    kept: list[TensorLoad] = []
    for each in accesses:
        is_large = symbolic.sampled(ir.bytes_of(each.source)) >= _LEAST_BYTES
        is_dense = len(each.indices) > 1 and inner in ir.variables(each.indices[-1])
        is_dense = is_dense and not any(
            inner in ir.variables(x) for x in ir.find(each.indices[-1], tirx.FloorDiv)
        )
        moves = outer in ir.variables(each) and not ir.loads(each.indices)
        if is_large and is_dense and moves and not any(ir.same(each, x) for x in kept):
            kept.append(each)
    return kept
