"""Index arithmetic with symbolic sizes, which TVM's simplifier bounds only by constants.

To undo a reshape it takes knowing that `(i * n + j) // n` is `i`, since `j < n`.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from math import gcd, prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.tir.symbolic.domain import active, as_expr, sampled
from autosched.tir.symbolic.size import Size, divisor, exact_quotient, read_size

_ATOM = "#"
Atoms = tuple[str, ...]


class _Atom(NamedTuple):
    """An axis, a quotient or a remainder."""

    kind: type
    operands: tuple[Any, ...]
    extent: Any
    """It counts from 0 up to this, if that is known."""


class Indices:
    """Integer expressions of some axes as polynomials, whose coefficients hold the sizes."""

    def __init__(self, axes: Sequence[Any] = ()) -> None:
        """Each axis has a `var` and an `extent`. Of any other variable nothing is known."""
        self._atoms: dict[str, _Atom] = {}
        self._axes = {x.var: self._atom(Var, (x.var,), x.extent) for x in axes}
        self._variables = dict(self._axes)
        self._domain: Any = active()

    def read(self, expr: Any) -> Any:
        """None if it is anything else, such as a load."""
        if str(expr.ty) not in ("int32", "int64"):
            return None
        if isinstance(expr, tirx.IntImm):
            return expr.value
        if isinstance(expr, Var):
            if expr not in self._domain.known and expr not in self._variables:
                self._variables[expr] = self._atom(Var, (expr,), None)
            return self._variables.get(expr, self._domain.known.get(expr))
        if isinstance(expr, tirx.Cast):
            return self.read(expr.value)
        kinds = tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max
        if not isinstance(expr, kinds) or None in (pair := (self.read(expr.a), self.read(expr.b))):
            return None
        a, b = pair
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            return (
                a * b if isinstance(expr, tirx.Mul) else a + b if type(expr) is tirx.Add else a - b
            )
        if isinstance(expr, tirx.Min | tirx.Max):
            ordered = (a, b) if self.is_natural(b - a) else (b, a) if self.is_natural(a - b) else ()
            return ordered[isinstance(expr, tirx.Max)] if ordered else None
        if not (self._is_size(b) and self.is_natural(b - 1)):
            return None
        return self._divided(a, b)[isinstance(expr, tirx.FloorMod)]

    def offset(self, buffer: Any, indices: Sequence[Any]) -> Any:
        """In a row-major buffer, with the digits of one position put together again."""
        flat = 0
        for extent, index in zip(buffer.shape, indices, strict=True):
            if (digit := self.read(index)) is None:
                return None
            flat = flat * read_size(extent, self._domain.known) + digit
        return min(flat, self._without_remainders(flat), key=lambda each: len(self.divisions(each)))

    def linear_form(self, value: Any) -> list[Any] | None:
        """The coefficient of each axis, and then the rest."""
        parts = self._grouped(value)
        names = [(str(each),) for each in self._axes.values()]
        found = [parts.pop(name, 0) for name in (*names, ())]
        return None if parts else found

    def decide(self, test: Any) -> bool | None:
        """A comparison, if it comes out the same everywhere."""
        a, b = self.read(test.a), self.read(test.b)
        if a is None or b is None:
            return None
        kind, gap = type(test), b - a if isinstance(test, tirx.LT | tirx.LE) else a - b
        if kind in (tirx.EQ, tirx.NE):
            differs = self.is_natural(gap - 1) or self.is_natural(-gap - 1)
            return (kind is tirx.NE) == differs if differs or gap == 0 else None
        gap -= kind in (tirx.LT, tirx.GT)
        return True if self.is_natural(gap) else False if self.is_natural(-gap - 1) else None

    def is_natural(self, value: Any) -> bool:
        """Whether it is sure never to be negative."""
        least = self._end(value, -1)
        return least is not None and self._domain.is_natural(least)

    def spell(self, value: Any) -> Any:
        """In 32 bits, with the longest strides first."""
        parts = self._grouped(value)
        rest, total = parts.pop((), 0), None
        for atoms, scale in sorted(parts.items(), key=lambda x: (-abs(sampled(x[1])), x[0])):
            term = reduce(tirx.Mul, map(self._spelt_atom, atoms))
            if total is not None and sampled(scale) < 0:
                total -= term * as_expr(-scale)
            else:
                term *= as_expr(scale)
                total = term if total is None else total + term
        if total is None:
            return as_expr(rest)
        is_negative = sampled(rest) < 0
        return total - as_expr(-rest) if is_negative else total + as_expr(rest)

    def _spelt_atom(self, name: str) -> Any:
        kind, operands, _ = self._atoms[name]
        return operands[0].astype("int32") if kind is Var else kind(*map(self.spell, operands))

    def _atom(self, kind: type, operands: tuple[Any, ...], extent: Any) -> Any:
        known = (n for n, x in self._atoms.items() if x.kind is kind and x.operands == operands)
        if (name := None if kind is Var else next(known, None)) is None:
            self._atoms[name := f"{_ATOM}{len(self._atoms):03}"] = _Atom(kind, operands, extent)
        return Size.named(name)

    def _grouped(self, value: Any) -> dict[Atoms, Any]:
        """The coefficient of each product of atoms."""
        parts: dict[Atoms, Any] = defaultdict(int)
        for factors, scale in value.terms if isinstance(value, Size) else [((), value)]:
            atoms = tuple(x for x in factors if isinstance(x, str) and x.startswith(_ATOM))
            parts[atoms] += prod(Size.named(x) for x in factors if x not in atoms) * scale
        return dict(parts)

    def _is_size(self, value: Any) -> bool:
        return not any(self._grouped(value))

    def divisions(self, value: Any) -> set[str]:
        """Its quotients and remainders."""
        names = (name for atoms in self._grouped(value) for name in atoms)
        return {name for name in names if self._atoms[name].kind is not Var}

    def _end(self, value: Any, side: int) -> Any:
        """A bound in terms of the sizes alone: from above if `side` is 1, from below if -1."""
        total = 0
        for atoms, scale in self._grouped(value).items():
            extents = [self._atoms[name].extent for name in atoms]
            if None in extents:
                return None
            if not atoms or self._domain.is_natural(scale * side):
                total += scale * prod(extent - 1 for extent in extents)
            elif not self._domain.is_natural(-scale * side):
                return None
        return total

    def _split(self, value: Any, unit: Any) -> tuple[Any, Any]:
        """As a multiple of the unit, and the terms that are none."""
        whole = 0
        for atoms, scale in self._grouped(value).items():
            if (times := exact_quotient(scale, unit)) is not None:
                whole += prod(map(Size.named, atoms)) * times
            elif not atoms and isinstance(scale, int) and isinstance(unit, int):
                whole += scale // unit
        return whole, value - whole * unit

    def _divided(self, value: Any, by: Any) -> tuple[Any, Any]:
        whole, rest = self._split(value, by)
        if self.is_natural(rest) and self.is_natural(by - 1 - rest):
            return whole, rest
        if self._is_size(rest):
            return whole + rest // by, rest % by
        scales = [scale for atoms, scale in self._grouped(rest).items() if atoms]
        for unit in (*scales, *(gcd(divisor(scale), divisor(by)) for scale in scales)):
            if unit != 1 and self._domain.is_natural(unit - 1):
                count, (high, low) = exact_quotient(by, unit), self._split(rest, unit)
                if count is not None and self.is_natural(low) and self.is_natural(unit - 1 - low):
                    quotient, remainder = self._divided(high, count)
                    return whole + quotient, remainder * unit + low
        return whole + self._quotient(rest, by), self._atom(tirx.FloorMod, (rest, by), by)

    def _quotient(self, value: Any, by: Any) -> Any:
        inner = self._atoms.get(str(value))
        if inner is not None and inner.kind is tirx.FloorDiv:
            value, by = inner.operands[0], inner.operands[1] * by
        most, extent = self._end(value, 1), None
        if most is not None and self.is_natural(value):
            extent = exact_quotient(most + 1, by)
            extent = most // by + 1 if extent is None else extent
        return self._atom(tirx.FloorDiv, (value, by), extent)

    def _without_remainders(self, value: Any) -> Any:
        def plain(name: str) -> Any:
            kind, operands, _ = self._atoms[name]
            if kind is not tirx.FloorMod:
                return Size.named(name)
            return self._without_remainders(operands[0]) - self._quotient(*operands) * operands[1]

        return sum(prod(map(plain, atoms)) * x for atoms, x in self._grouped(value).items())
