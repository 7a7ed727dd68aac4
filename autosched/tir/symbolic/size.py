"""A whole number in terms of named sizes, which can stand wherever an extent's `int` does."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Expr, Var

DOMAIN: ContextVar[Any] = ContextVar("domain", default=None)
"""The `Domain` that answers what arithmetic alone cannot."""


class Applied(NamedTuple):
    """A factor that is no plain name."""

    function: str
    """"//", "min" or "max"."""
    left: Any
    right: Any

    def __str__(self) -> str:
        if self.function != "//":
            return f"{self.function}({self.left}, {self.right})"
        left, right = (f"({x})" if " " in str(x) else x for x in (self.left, self.right))
        return f"({left} // {right})"


Monomial = tuple[str | Applied, ...]


@dataclass(frozen=True, repr=False)
class Size:
    """A polynomial in normal form; one that is constant is an `int` instead.

    Two sizes are `==` only if they always are, so `!=` means that they may differ. Any other test
    is decided as at the domain's sample, and the domain shrinks to where that answer holds. Code
    that was written for numbers can thus serve too few sizes, but none wrongly.
    """

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def named(name: str | Applied) -> Any:
        return Size((((name,), 1),))

    def __repr__(self) -> str:
        spelled = (
            " * ".join(map(str, [*[scale] * (scale != 1 or not factors), *factors]))
            for factors, scale in self.terms
        )
        return re.sub(r"(?<![0-9])-1 \* ", "-", " + ".join(spelled)).replace("+ -", "- ")

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Expr):
            return self._beside(other) + other
        return _polynomial([*self.terms, *_terms(other)])

    def __radd__(self, other: Any) -> Any:
        return other + self._beside(other) if isinstance(other, Expr) else self + other

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Expr):
            return other * self._beside(other)
        return _polynomial(
            [(a + b, m * n) for a, m in self.terms for b, n in _terms(other)],
        )

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self._beside(other) - other if isinstance(other, Expr) else self + -other

    def __rsub__(self, other: Any) -> Any:
        return other - self._beside(other) if isinstance(other, Expr) else -self + other

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, Expr):
            return self._beside(other) // other
        if isinstance(other, Size) or other < 1:
            exact = exact_quotient(self, other) if isinstance(other, Size) else None
            return Size.named(Applied("//", self, other)) if exact is None else exact
        whole = _polynomial([(x, n // other) for x, n in self.terms if not (x and n % other)])
        rest = self - whole * other
        if not isinstance(rest, Size):
            return whole + rest // other
        if all(scale < 0 for factors, scale in rest.terms if factors):
            # Rounding up is spelled -(-x // n), and a negative dividend is slower to divide.
            return whole - (other - 1 - rest) // other
        common = gcd(other, *(scale for factors, scale in rest.terms if factors))
        rest = _polynomial([(factors, scale // common) for factors, scale in rest.terms])
        ((leading, scale), *others), other = rest.terms, other // common
        if (inner := as_quotient(leading)) and scale == 1 and not any(x for x, _ in others):
            return whole + (inner.left + _polynomial(others) * inner.right) // (inner.right * other)
        return whole + Size.named(Applied("//", rest, other))

    def __rfloordiv__(self, other: int) -> Any:
        return other and Size.named(Applied("//", other, self))

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __ge__(self, other: Any) -> Any:
        if isinstance(other, Expr):
            return self._beside(other) >= other
        return DOMAIN.get().decide(self - other)

    def __gt__(self, other: Any) -> Any:
        return self._beside(other) > other if isinstance(other, Expr) else self >= other + 1

    def __lt__(self, other: Any) -> Any:
        return self._beside(other) < other if isinstance(other, Expr) else not self >= other

    def __le__(self, other: Any) -> Any:
        return self._beside(other) <= other if isinstance(other, Expr) else not self > other

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __tvm_ffi_object__(self) -> Any:
        return DOMAIN.get().spell(self, DOMAIN.get().dtype)

    def _beside(self, expr: Any) -> Any:
        return DOMAIN.get().spell(self, "int64" if str(expr.ty) == "int64" else DOMAIN.get().dtype)


def evaluate(size: Any, values: Mapping[str, Any]) -> Any:
    """With a number, a size or an expression for each name."""

    def factor(each: str | Applied) -> Any:
        if isinstance(each, str):
            return values[each]
        return _apply(each.function, evaluate(each.left, values), evaluate(each.right, values))

    if not isinstance(size, Size):
        return size
    return sum(prod(map(factor, factors)) * scale for factors, scale in size.terms)


class Evaluator:
    """`evaluate` for a nest of lists and tuples, and quick enough for every call of a model."""

    def __init__(self, sizes: Sequence[Any], names: Sequence[str]) -> None:
        self._given = sizes, names
        self._function = eval(f"lambda {', '.join(names)}: {list(sizes)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluator, self._given

    def __call__(self, values: Sequence[int]) -> Any:
        """In the order of the names."""
        return self._function(*values)


def as_quotient(factors: Monomial) -> Applied | None:
    """If they are one division by a positive number."""
    if len(factors) != 1 or not isinstance(only := factors[0], Applied) or only.function != "//":
        return None
    return only if isinstance(only.right, int) and only.right > 0 else None


def exact_quotient(size: Any, by: Any) -> Any:
    """None unless one polynomial is a multiple of the other."""
    (leading, unit), quotient = _terms(by)[0], 0
    while size != 0:
        factors, scale = _terms(size)[0]
        if not unit or scale % unit or Counter(leading) - Counter(factors):
            return None
        step = _polynomial(
            [(tuple((Counter(factors) - Counter(leading)).elements()), scale // unit)]
        )
        quotient, size = quotient + step, size - step * by
    return quotient


def divisor(size: Any) -> int:
    """The largest number that it is always a multiple of."""
    return gcd(*(scale for _, scale in _terms(size)))


def read_size(expr: Any, known: Mapping[Var, Any]) -> Any:
    """An expression as a size or a number; None if it depends on more than the known variables."""
    if isinstance(expr, int | Size):
        return expr
    if str(expr.ty) not in ("int32", "int64"):
        return None
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if isinstance(expr, Var):
        return known.get(expr)
    if isinstance(expr, tirx.Cast):
        return read_size(expr.value, known)
    if type(expr) not in _OPERATIONS or (left := read_size(expr.a, known)) is None:
        return None
    right = read_size(expr.b, known)
    return None if right is None else _OPERATIONS[type(expr)](left, right)


def _apply(function: str, left: Any, right: Any) -> Any:
    if function == "//":
        return left // right
    if isinstance(left, Expr) or isinstance(right, Expr):
        return getattr(tirx, function)(left, right)
    if isinstance(left, Size) or isinstance(right, Size):
        return Size.named(Applied(function, left, right))
    return min(left, right) if function == "min" else max(left, right)


_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: lambda left, right: _apply("min", left, right),
    tirx.Max: lambda left, right: _apply("max", left, right),
}


def _terms(size: Any) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), operator.index(size)),)


def _polynomial(terms: list[tuple[Monomial, int]]) -> Any:
    total: Counter[Monomial] = Counter()
    for factors, scale in terms:
        total[tuple(sorted(factors, key=str))] += scale
    kept = [(factors, scale) for factors, scale in total.items() if scale]
    if not any(factors for factors, _ in kept):
        return total[()]
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), list(map(str, term[0]))))))
