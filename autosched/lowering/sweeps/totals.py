"""One thread's running results of a reduction, for each row of its patch."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Var

from autosched import dtypes, ir
from autosched.analysis.folds import Commutative, Selection, find_fold
from autosched.lowering.tiles.builder import registers
from autosched.steps.patches import Formula

Place = Callable[[ir.Expr, dict[ir.Buffer, ir.Expr]], ir.Expr]
"""Puts a block's expression in a thread's terms, given the values of some more buffers."""


def carrier(dtype: str) -> str:
    """A type that holds every value of `dtype`, and that lanes can pass to each other."""
    if dtypes.size(dtype) >= 4:
        return dtype
    return "float32" if dtypes.is_float(dtype) else "int32"


class Totals:
    """Statements here are for one `row` of the patch."""

    def __init__(self, formula: Formula, row: ir.Expr, rows: int) -> None:
        self._formula, self._row, self.fold = formula, row, find_fold(formula.stores)
        self._dtypes = [ir.element_type(store.buffer) for store in formula.stores]
        held = (
            list(map(carrier, self._dtypes)) if isinstance(self.fold, Commutative) else self._dtypes
        )
        # A selection remembers the column of its winner, so that ties end as they would in order.
        held = [*held, *["int32"] * isinstance(self.fold, Selection)]
        self.buffers = [registers(f"{formula.name}_total", rows, dtype) for dtype in held]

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
        elif isinstance(fold, Commutative):
            terms = [
                ir.cast(ir.dtype_of(x), place(term, {}))
                for term, x in zip(fold.terms, values, strict=True)
            ]
            news = [
                fold.combine(n, *pair) for n, pair in enumerate(zip(values, terms, strict=True))
            ]
        else:
            terms = [place(term, {}) for term in fold.terms]
            keeps = fold.keeps(values[:-1], terms)
            news = [
                tirx.Select(keeps, *pair) for pair in zip(values, (*terms, column), strict=True)
            ]
        if not ir.is_constant(valid, 1):
            news = [tirx.Select(valid, *pair) for pair in zip(news, values, strict=True)]
        return self.assign(news)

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
        return self.assign([tirx.Select(keeps, *pair) for pair in pairs])

    def results(self, place: Place) -> list[ir.Expr]:
        fold = self.fold
        if not isinstance(fold, Commutative):
            return self.values[: len(self._dtypes)]
        results = []
        for n, (start, total) in enumerate(zip(self._starts(place), self.values, strict=True)):
            if not ir.same(start, fold.identity(n, self._dtypes[n])):
                total = fold.combine(n, ir.cast(ir.dtype_of(total), start), total)
            results.append(ir.cast(self._dtypes[n], total))
        return results

    def assign(self, values: Sequence[ir.Expr]) -> ir.Stmt:
        """All at once."""
        news = [Var("updated", ir.dtype_of(value)) for value in values]
        stores = (
            tirx.BufferStore(x, new, [self._row]) for x, new in zip(self.buffers, news, strict=True)
        )
        return ir.sequence([*map(tirx.Bind, news, values), *stores])

    def _starts(self, place: Place) -> list[ir.Expr]:
        old = (tirx.BufferLoad(store.buffer, store.indices) for store in self._formula.stores)
        return [place(start, {}) for start in self._formula.inits or old]
