"""Chains that can share one kernel, since their weights come from the same first products.

The kernel is one chain's: a block owns some of its rows, and walks their keys. A partner with the
same rows is one more accumulator. A partner whose rows are those keys *crosses* the blocks, each
of which has only a part of its sums. In attention's gradient, dV and dQ are such partners of dK.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.chain import Chain, First, Input, Partner
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic

_SPELT = (TensorLoad, *ir.COMPARISONS)


def merge_all(
    program: Program, chains: Iterable[Chain], is_taken: Callable[[Chain], bool]
) -> list[Chain]:
    """As few as can be, and then with the fewest that cross."""
    left, done = list(chains), list[Chain]()

    def grown(main: Chain) -> Chain:
        pairs = (merged(program, main, [x]) for x in left if x is not main)
        partners = sorted((x.partners[0] for x in pairs if x), key=lambda each: each.crosses)
        best = main
        for partner in partners:
            wider = merged(program, main, [x.alone for x in (*best.partners, partner)])
            best = wider if wider and is_taken(wider) else best
        return best

    while left:
        best = max(map(grown, left), key=lambda x: (len(x.partners), x.crossing is None))
        if not best.partners:
            break
        done.append(best)
        left = [each for each in left if each.second not in best.stages]
    return [*done, *left]


def merged(program: Program, main: Chain, others: Sequence[Chain]) -> Chain | None:
    """With those as its partners, of which only the last may cross."""
    chains = [main, *others]
    if any(x.online.shift or len(x.online.sums) > 1 or x.row_stores for x in chains):
        return None
    found = (_as_partner(main, x, False) or _as_partner(main, x, True) for x in others)
    partners = tuple(each for each in found if each)
    if len(partners) < len(others) or any(each.crosses for each in partners[:-1]):
        return None
    stages = sorted((x for each in chains for x in each.stages), key=program.position.__getitem__)
    if (place := _place(program, chains, set(stages))) is None:
        return None
    return replace(main, stages=tuple(stages), partners=partners, place=place)


def loads_along_keys(values: Any, batch: Axis, key: Axis) -> list[TensorLoad]:
    """Of floats that are the same in every row, and in bounds for every key. Each comes once."""
    analyzer = ir.analyzer_over({batch.var: batch.extent, key.var: key.extent})
    found: list[TensorLoad] = []
    for load in ir.loads(values):
        used, dtype = ir.variables(load.indices), ir.dtype_of(load)
        sizes = zip(load.indices, ir.shape_of(load.source), strict=True)
        if (
            key.var in used
            and used <= {batch.var, key.var}
            and dtypes.is_float(dtype)
            and dtypes.size(dtype) in (2, 4)
            and not any(ir.same(load, each) for each in found)
            and all(analyzer.can_prove(tirx.all(x >= 0, x < n)) for x, n in sizes)
        ):
            found.append(load)
    return found


def _as_partner(main: Chain, other: Chain, crosses: bool) -> Partner | None:
    if (values := _shared_axes(main, other, crosses)) is None:
        return None
    spelt = _Speller(main, values)

    def along(depth: Axis, given: Input, first: First) -> ir.Expr:
        return spelt(ir.substitute(given.value, {depth.var: first.depth.var}))

    def is_same(mine: First, theirs: First) -> bool:
        sides = [along(theirs.depth, x, mine) for x in (theirs.a, theirs.b)][
            :: -1 if crosses else 1
        ]
        is_as_deep = mine.depth.extent == theirs.depth.extent
        return is_as_deep and ir.same(sides, [mine.a.value, mine.b.value])

    def holds_values(first: First) -> bool:
        tile = first.a if crosses else first.b
        fits = not tile.transposed and first.depth.extent == other.column.extent
        return fits and ir.same(along(other.column, other.c, first), tile.value)

    scores = {x.score: y.score for x in other.firsts for y in main.firsts if is_same(y, x)}
    holder = next((n for n, first in enumerate(main.firsts) if holds_values(first)), None)
    if len(scores) < len(other.firsts) or (crosses and holder is None):
        return None
    weight = spelt(ir.substitute(other.weights[0], scores))
    c = other.c._replace(value=spelt(other.c.value))
    return Partner(
        other, weight, c, holder, crosses, *ir.substitute([other.store, other.guard], values)
    )


def _shared_axes(main: Chain, other: Chain, crosses: bool) -> dict[Var, ir.Expr] | None:
    """The other's batch, row and key. Where heads share keys, the queries that a block walks are
    those of several of the other's batches."""
    own = [main.batch, *(main.row, main.key)[:: -1 if crosses else 1]]
    pairs = list(zip((other.batch, other.row, other.key), own, strict=True))
    values = {x.var: y.var for x, y in pairs}
    if all(x.extent == y.extent for x, y in pairs):
        return values
    if not crosses or is_symbolic(*(x.extent for pair in pairs for x in pair)):
        return None
    heads, rows = main.key.extent // other.row.extent, other.row.extent
    if [x.extent for x in own] != [
        other.batch.extent / max(heads, 1),
        heads * rows,
        other.key.extent,
    ]:
        return None
    batch = main.batch.var * heads + main.key.var // rows
    return values | {other.batch.var: batch, other.row.var: main.key.var % rows}


class _Speller:
    """Puts an expression in a chain's axes, with its loads and tests as that chain spells them."""

    def __init__(self, chain: Chain, values: dict[Var, ir.Expr]) -> None:
        axes = chain.batch, chain.row, chain.key, *(first.depth for first in chain.firsts)
        self._values, self._analyzer = values, ir.analyzer_over({x.var: x.extent for x in axes})
        operands = [side.value for first in chain.firsts for side in (first.a, first.b)]
        self._known = ir.find([*operands, *chain.weights], _SPELT)

    def __call__(self, expr: ir.Expr) -> ir.Expr:
        return ir.rewrite(ir.substitute(expr, self._values), _SPELT, self._as_known)

    def _as_known(self, node: ir.Expr) -> ir.Expr:
        return next(
            (x for x in self._known if type(x) is type(node) and self._equal(x, node)), node
        )

    def _equal(self, one: ir.Expr, other: ir.Expr) -> bool:
        if not isinstance(one, TensorLoad):
            return self._is_same(one.a, other.a) and self._is_same(one.b, other.b)
        return one.source.same_as(other.source) and all(
            map(self._is_same, one.indices, other.indices)
        )

    def _is_same(self, one: ir.Expr, other: ir.Expr) -> bool:
        if ir.same(one, other):
            return True
        # The analyzer knows nothing of rounding or of overflow.
        is_index = ir.dtype_of(one) == ir.dtype_of(other) == "int32" and not ir.loads([one, other])
        return is_index and bool(self._analyzer.can_prove_equal(one, other))


def _place(program: Program, chains: Sequence[Chain], members: set[Stage]) -> Stage | None:
    """The end of the last or of the first of them, if the others could as well run there."""
    position = program.position

    def reads(chain: Chain) -> set[ir.Buffer]:
        return {x for stage in chain.stages for x in stage.reads - stage.writes}

    def users(chain: Chain) -> set[Stage]:
        touching = (program.readers[x] + program.writers[x] for x in chain.results)
        return {x for each in touching for x in each}.difference(chain.stages)

    def is_ready_with(chain: Chain, host: Chain) -> bool:
        is_late = all(position[x] > position[chain.stages[-1]] for x in users(chain))
        return is_late and all(
            members.issuperset(program.writers[x]) for x in reads(chain) - reads(host)
        )

    if any(users(chain) & members for chain in chains):
        return None
    first, *_, last = ordered = sorted(chains, key=lambda chain: position[chain.stages[-1]])
    between = program.stages[position[first.stages[-1]] : position[last.stages[-1]]]
    if members.issuperset(between) or not any(map(users, ordered[:-1])):
        return last.stages[-1]
    return first.stages[-1] if all(is_ready_with(x, first) for x in ordered[1:]) else None
