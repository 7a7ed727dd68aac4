"""Keeping a CPU's memory busy while later passes walk rows that are in the cache already."""

from collections.abc import Mapping, Sequence

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.lowering.tiles.prefetch import LINE_BYTES, prefetch
from autosched.steps.patches import Formula
from autosched.tir import dtypes, ir, symbolic

_LEAST_BYTES, _LONGEST_ROW = 1 << 20, 1 << 14


def fetched_ahead(
    passes: Sequence[Sequence[Formula]], column: Var, columns: int, following: Mapping[Var, ir.Expr]
) -> list[list[TensorLoad]]:
    """For each pass. The first asks for the lines of the results, and the second for the inputs of
    the `following` patch."""
    ahead: list[list[TensorLoad]] = [[] for _ in passes]
    if len(passes) < 2 or symbolic.sampled(columns) > _LONGEST_ROW:
        return ahead

    def streams(accesses: list[TensorLoad]) -> list[TensorLoad]:
        kept: list[TensorLoad] = []
        for each in accesses:
            is_large = symbolic.sampled(ir.bytes_of(each.source)) >= _LEAST_BYTES
            is_dense = len(each.indices) > 1 and column in ir.variables(each.indices[-1])
            moves = ir.variables(each) & following.keys() and not ir.loads(each.indices)
            if is_large and is_dense and moves and not any(ir.same(each, x) for x in kept):
                kept.append(each)
        return kept

    stores = [store for each in passes for formula in each for store in formula.stores]
    written = {store.buffer for store in stores}
    inputs = [x for x in ir.loads([store.value for store in stores]) if x.source not in written]
    ahead[0] = streams([tirx.BufferLoad(x.buffer, x.indices) for x in passes[-1][-1].stores])
    ahead[1] = list(ir.substitute(streams(inputs), following))
    return ahead


def prefetch_run(access: TensorLoad, column: Var, first: ir.Expr, count: int) -> ir.Stmt:
    line = LINE_BYTES // dtypes.size(ir.dtype_of(access))
    places = (ir.substitute(access, {column: first + n}) for n in range(0, count, line))
    return ir.sequence(map(prefetch, places))
