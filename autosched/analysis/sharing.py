"""What a chain need load only once: keys that several heads share, and values that are keys."""

from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.chain import Chain, Input
from autosched.tir import ir

_MOST_HEADS = 256


def heads_sharing_keys(chain: Chain) -> int:
    """How many neighbouring batches read the same keys and values, as with `K[head // 4]`."""
    counts = (n for n in range(_MOST_HEADS, 1, -1) if chain.batch.extent % n == 0)
    streamed = [chain.c.value, *(first.b.value for first in chain.firsts)]
    divides = ir.find(streamed, tirx.FloorDiv) and ir.is_constant(chain.guard, 1)
    return next((n for n in counts if divides and with_heads_as_rows(chain, n)), 1)


def with_heads_as_rows(chain: Chain, heads: int) -> Chain | None:
    """Each row becomes one for each of so many batches, if their keys and values are the same."""
    if chain.batch.extent % heads != 0:
        return None
    batch = chain.batch._replace(var=Var("batch", "int32"), extent=chain.batch.extent // heads)
    row = chain.row._replace(var=Var("row", "int32"), extent=chain.row.extent * heads)
    axes = batch, row, chain.key, chain.column, *(first.depth for first in chain.firsts)
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in axes})
    values = {chain.batch.var: batch.var * heads + row.var % heads, chain.row.var: row.var // heads}

    def divided(node: ir.Expr) -> ir.Expr:
        return node if ir.loads(node) else analyzer.simplify(node)

    def placed(root: Any) -> Any:
        return ir.rewrite(ir.substitute(root, values), (tirx.FloorDiv, tirx.FloorMod), divided)

    def operand(given: Input) -> Input:
        return given._replace(value=placed(given.value))

    firsts, c = [x._replace(a=operand(x.a), b=operand(x.b)) for x in chain.firsts], operand(chain.c)
    if row.var in ir.variables([c.value, *(first.b.value for first in firsts)]):
        return None
    shift = chain.online.shift
    shift = shift and shift._replace(start=placed(shift.start), value=placed(shift.value))
    sums = (
        x._replace(term=placed(x.term), factor=placed(x.factor), start=placed(x.start))
        for x in chain.online.sums
    )
    return replace(
        chain,
        batch=batch,
        row=row,
        firsts=tuple(firsts),
        c=c,
        online=replace(chain.online, shift=shift, sums=tuple(sums)),
        store=placed(chain.store),
        guard=placed(chain.guard),
        row_stores=tuple(map(placed, chain.row_stores)),
    )


def keys_holding_values(chain: Chain) -> int | None:
    """The first product whose keys begin with the values, as a latent cache's do."""
    for n, first in enumerate(chain.firsts):
        as_keys = ir.substitute(chain.c.value, {chain.column.var: first.depth.var})
        is_along_depth = chain.c.transposed and not first.b.transposed
        fits = is_along_depth and chain.column.extent <= first.depth.extent
        if fits and ir.same(as_keys, first.b.value):
            return n
    return None
