"""Keeping a CPU's memory busy: its own prefetcher stops at each page, and rests between passes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.lowering.sweeps.traffic import unrolled
from autosched.lowering.tiles.prefetch import FIRST_LEVEL, LINE_BYTES, SECOND_LEVEL, prefetch
from autosched.steps.patches import Formula
from autosched.tir import dtypes, ir, symbolic

_LEAST_BYTES, _LONGEST_ROW = 1 << 20, 1 << 14
_LEAD_BYTES = 2048


class Wanted(NamedTuple):
    """What a pass asks the cache for at each column."""

    element: TensorLoad
    level: int = SECOND_LEVEL


def fetched_ahead(
    passes: Sequence[Sequence[Formula]], column: Var, columns: int, origin: Var, rows: int
) -> list[list[Wanted]]:
    """For each pass over the patch of so many `rows` from `origin`.

    A lone pass asks for its inputs a little before it reads them. Of several, the first asks for
    the lines of the results, and the second for the inputs of the following patch.
    """
    ahead: list[list[Wanted]] = [[] for _ in passes]

    def streams(accesses: list[TensorLoad]) -> list[TensorLoad]:
        kept: list[TensorLoad] = []
        for each in accesses:
            is_large = symbolic.sampled(ir.bytes_of(each.source)) >= _LEAST_BYTES
            is_dense = len(each.indices) > 1 and column in ir.variables(each.indices[-1])
            moves = origin in ir.variables(each) and not ir.loads(each.indices)
            if is_large and is_dense and moves and not any(ir.same(each, x) for x in kept):
                kept.append(each)
        return kept

    def leading(load: TensorLoad) -> Wanted:
        count = ir.cast(ir.dtype_of(column), columns)
        later = column + tirx.min(_LEAD_BYTES // dtypes.size(ir.dtype_of(load)), count)
        wraps = later >= count
        places = {
            origin: tirx.Select(wraps, origin + rows, origin),
            column: tirx.Select(wraps, later - count, later),
        }
        return Wanted(ir.substitute(load, places), FIRST_LEVEL)

    stores = [store for each in passes for formula in each for store in formula.stores]
    written = {store.buffer for store in stores}
    inputs = streams([x for x in ir.loads([x.value for x in stores]) if x.source not in written])
    if len(passes) == 1:
        ahead[0] = list(map(leading, inputs))
    elif passes and symbolic.sampled(columns) <= _LONGEST_ROW:
        results = [tirx.BufferLoad(x.buffer, x.indices) for x in passes[-1][-1].stores]
        ahead[0] = list(map(Wanted, streams(results)))
        ahead[1] = list(map(Wanted, ir.substitute(inputs, {origin: origin + rows})))
    return ahead


def prefetch_run(
    wanted: Wanted, sizes: Mapping[Var, int], column: Var, first: ir.Expr, count: int
) -> ir.Stmt:
    """For `count` columns from the `first`, in each row of a patch of these `sizes`."""
    element, level = wanted
    line, used = LINE_BYTES // dtypes.size(ir.dtype_of(element)), ir.variables(element)
    places = (ir.substitute(element, {column: first + n}) for n in range(0, count, line))
    rows = {var: size for var, size in sizes.items() if var in used}
    return unrolled(rows, ir.sequence(prefetch(each, level) for each in places))
