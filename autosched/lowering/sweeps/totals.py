"""One thread's running results of a reduction, for each row of its patch."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Var

from autosched import dtypes, ir
from autosched.analysis.folds import Commutative, Selection, find_fold
from autosched.lowering.tiles.builder import registers
from autosched.lowering.tiles.lanes import without_branches
from autosched.steps.patches import Formula

Place = Callable[[ir.Expr, dict[ir.Buffer, ir.Expr]], ir.Expr]
"""Puts a block's expression in a thread's terms, given the values of some more buffers."""


def _carrier(dtype: str) -> str:
    """A type that holds every value of `dtype`, and that lanes can pass to each other."""
    if dtypes.size(dtype) >= 4:
        return dtype
    return "float32" if dtypes.is_float(dtype) else "int32"


class Totals:
    """Statements here are for one `row` of the patch."""

    def __init__(self, formula: Formula, row: ir.Expr, rows: int) -> None:
        self._formula, self._row, self.fold = formula, row, find_fold(formula.stores)
        self._dtypes = [ir.element_type(store.buffer) for store in formula.stores]
        held = list(map(_carrier, self._dtypes)) if self.fold else self._dtypes
        # A selection remembers the column of its winner, so that ties end as they would in order.
        held = [*held, *["int32"] * isinstance(self.fold, Selection)]
        self.buffers = [registers("total", rows, dtype) for dtype in held]

    @property
    def values(self) -> list[ir.Expr]:
        return [buffer[self._row] for buffer in self.buffers]

    def start(self, place: Place) -> ir.Stmt:
        if isinstance(self.fold, Commutative):
            return self.assign(
                [self.fold.identity(n, ir.dtype_of(x)) for n, x in enumerate(self.values)]
            )
        return self.assign([*self._starts(place), *[tirx.const(-1, "int32")] * bool(self.fold)])

    def step(self, place: Place, column: ir.Expr, valid: ir.Expr) -> ir.Stmt:
        fold, values = self.fold, self.values
        if fold is None:
            own = dict(zip((store.buffer for store in self._formula.stores), values, strict=True))
            news = [place(store.value, own) for store in self._formula.stores]
            return self._replace_if(valid, news)
        terms = [Var("term", ir.dtype_of(x)) for x in values[: len(fold.terms)]]
        pairs = zip(terms, fold.terms, strict=True)
        binds = [tirx.Bind(var, ir.cast(ir.dtype_of(var), place(term, {}))) for var, term in pairs]
        if isinstance(fold, Commutative):
            news = [
                fold.combine(n, *pair) for n, pair in enumerate(zip(values, terms, strict=True))
            ]
            return ir.sequence([*binds, self._replace_if(valid, news)])
        wins = ir.every([valid, tirx.Not(fold.keeps(values[:-1], terms))])
        return ir.sequence([*binds, self._replace_if(wins, [*terms, column])])

    def merge(self, others: Sequence[ir.Expr]) -> ir.Stmt:
        """Take in another thread's values."""
        fold, pairs = self.fold, list(zip(self.values, others, strict=True))
        if isinstance(fold, Commutative):
            return self.assign([fold.combine(n, *pair) for n, pair in enumerate(pairs)])
        assert fold is not None
        *mine, column = self.values
        *theirs, their_column = others
        keeps = tirx.Select(
            column <= their_column, fold.keeps(mine, theirs), tirx.Not(fold.keeps(theirs, mine))
        )
        return self._replace_if(tirx.Not(keeps), others)

    def results(self, place: Place) -> list[ir.Expr]:
        fold = self.fold
        if not isinstance(fold, Commutative):
            return list(map(ir.cast, self._dtypes, self.values))
        results = []
        for n, (start, total) in enumerate(zip(self._starts(place), self.values, strict=True)):
            if not ir.same(start, fold.identity(n, self._dtypes[n])):
                total = fold.combine(n, ir.cast(ir.dtype_of(total), start), total)
            results.append(ir.cast(self._dtypes[n], total))
        return results

    def assign(self, values: Sequence[ir.Expr]) -> ir.Stmt:
        """All at once."""
        values = list(map(ir.cast, map(ir.element_type, self.buffers), values))
        news = [Var("updated", ir.dtype_of(value)) for value in values]
        stores = (
            tirx.BufferStore(x, new, [self._row]) for x, new in zip(self.buffers, news, strict=True)
        )
        return ir.sequence([*map(tirx.Bind, news, values), *stores])

    def _replace_if(self, condition: ir.Expr, news: Sequence[ir.Expr]) -> ir.Stmt:
        if ir.is_constant(condition, 1):
            return self.assign(news)
        taken = Var("taken", "bool")
        chosen = [tirx.Select(taken, *pair) for pair in zip(news, self.values, strict=True)]
        return ir.sequence([tirx.Bind(taken, without_branches(condition)), self.assign(chosen)])

    def _starts(self, place: Place) -> list[ir.Expr]:
        old = (tirx.BufferLoad(store.buffer, store.indices) for store in self._formula.stores)
        return [place(start, {}) for start in self._formula.inits or old]
