"""What is assumed about the sizes while one kernel is compiled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.errors import ScheduleError
from autosched.tir.symbolic.coverage import Coverage
from autosched.tir.symbolic.size import DOMAIN, Applied, Size, as_quotient, evaluate

LARGEST = 2**29
"""Of a size or a count in a 32-bit kernel, with room for the edges that tiles reach past."""


class Domain:
    """The kernel's variables count steps of each size's range, so that the simplifier sees which
    extents are whole vectors. A size with a single value has no variable."""

    def __init__(
        self, ranges: Mapping[str, range], sample: Mapping[str, int], dtype: str = "int32"
    ) -> None:
        self.ranges, self.dtype = dict(ranges), dtype
        self._varying = {name: each for name, each in ranges.items() if len(each) > 1}
        self.variables = {name: Var(f"size_{n}", dtype) for n, name in enumerate(self._varying)}
        self.known = {var: Size.named(name) for name, var in self.variables.items()}
        self._sample = {name: sample[name] // each.step for name, each in self._varying.items()}
        self._conditions: dict[Size, int] = {}
        """The least that each of these may be."""

    @contextmanager
    def assumed(self) -> Iterator[None]:
        token = DOMAIN.set(self)
        try:
            yield
        finally:
            DOMAIN.reset(token)

    def size(self, name: str) -> Any:
        """One of the function's sizes, in terms of its variable."""
        served = self.ranges[name]
        if name not in self.variables:
            return served.start
        return Size.named(name) * served.step + served.start % served.step

    def outside(self, size: Any) -> Any:
        """In terms of the function's sizes."""
        return evaluate(size, {n: Size.named(n) // x.step for n, x in self._varying.items()})

    def coverage(self) -> Coverage:
        conditions = (self.outside(size - least) for size, least in self._conditions.items())
        return Coverage(self.ranges, tuple(conditions))

    def is_narrowed(self) -> bool:
        """By more than what 32 bits can count."""
        return any(least > -LARGEST // 2 for least in self._conditions.values())

    def forget_conditions(self) -> None:
        self._conditions.clear()

    def sampled(self, size: Any) -> int:
        return int(evaluate(size, self._sample))

    def decide(self, size: Any) -> bool:
        """Whether it is not negative at the sample. From now on, that is so throughout."""
        holds = self.sampled(size) >= 0
        self.restrict(size if holds else -1 - size)
        return holds

    def restrict(self, condition: Size) -> None:
        """To where this is not negative."""
        if not self.is_natural(condition):
            constant = dict(condition.terms).get((), 0)
            varying = condition - constant
            self._conditions[varying] = max(-constant, self._conditions.get(varying, -constant))

    def spell(self, size: Any, dtype: str) -> Any:
        if not isinstance(size, Size):
            return tirx.const(size, dtype)
        if dtype == self.dtype == "int32":
            self._require_32_bits(size)
        wide = "int64" if self.dtype == "int64" else dtype
        values = {name: var.astype(wide) for name, var in self.variables.items()}
        return evaluate(size, values).astype(dtype)

    def bounds(self, size: Any, countable: bool = False) -> tuple[int, int]:
        """With `countable`, the domain shrinks to where no dividend is above `LARGEST`."""
        if not isinstance(size, Size):
            return size, size
        low = high = 0
        for factors, scale in size.terms:
            ends = [scale]
            for factor in factors:
                ends = [x * y for x in ends for y in self._factor_bounds(factor, countable)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def is_natural(self, size: Any) -> bool:
        """Whether it is sure never to be negative. This narrows nothing."""
        if not isinstance(size, Size) or self.bounds(size)[0] >= 0:
            return bool(self.bounds(size)[0] >= 0)
        factors = {x for each, _ in size.terms for x in each}
        # Counted from their least values, `n * m - n` has no negative term.
        raised = {x: Size.named(x) + self._factor_bounds(x, False)[0] for x in factors}
        shifted: Any = sum(
            prod(map(raised.__getitem__, each)) * scale for each, scale in size.terms
        )
        if all(scale > 0 for _, scale in shifted.terms):
            return True
        for each, scale in size.terms:  # A quotient is within 1 of the fraction.
            if x := as_quotient(each):
                rest, low = size - Size.named(x) * scale, x.left - (x.right - 1) * (scale > 0)
                return self.is_natural(rest * x.right + low * scale + x.right - 1)
        return False

    def most(self, size: Any) -> int:
        if (high := self.bounds(size, countable=True)[1]) > 2 * LARGEST:
            require(size <= 2 * LARGEST, "a count needs more than 32 bits")
        return min(high, 2 * LARGEST)

    def _factor_bounds(self, factor: str | Applied, countable: bool) -> tuple[int, int]:
        if isinstance(factor, str):
            served = self.ranges[factor]
            return served[0] // served.step, served[-1] // served.step
        left, right = (self.bounds(each, countable) for each in (factor.left, factor.right))
        if factor.function != "//":
            pick = min if factor.function == "min" else max
            return pick(left[0], right[0]), pick(left[1], right[1])
        if countable and isinstance(factor.left, Size):
            left = left[0], self.most(factor.left)
        if right[0] < 1:
            return -max(map(abs, left)), max(map(abs, left))
        quotients = [x // y for x in left for y in right]
        return min(quotients), max(quotients)

    def _require_32_bits(self, size: Any) -> None:
        """Of everything that is computed on the way."""
        if isinstance(size, Size):
            total = sum(Size(((factors, abs(scale)),)) for factors, scale in size.terms)
            require(total < 2**31, "an extent needs more than 32 bits")
            for factor in (x for factors, _ in size.terms for x in factors):
                if isinstance(factor, Applied):
                    self._require_32_bits(factor.left)
                    self._require_32_bits(factor.right)


def active() -> Domain | None:
    domain: Domain | None = DOMAIN.get()
    return domain


def is_symbolic(*extents: Any) -> bool:
    return any(isinstance(extent, Size) for extent in extents)


def sampled(extent: Any) -> int:
    """Its value where the schedule was made, for choices that are right whatever it is."""
    return int(DOMAIN.get().sampled(extent) if isinstance(extent, Size) else extent)


def most(extent: Any) -> int:
    return int(DOMAIN.get().most(extent) if isinstance(extent, Size) else extent)


def as_expr(extent: Any, dtype: str = "int32") -> Any:
    if isinstance(extent, Size):
        return DOMAIN.get().spell(extent, dtype)
    return tirx.const(extent, dtype)


def require(holds: bool, otherwise: str) -> None:
    """Of a comparison of sizes, which has narrowed the domain to where it comes out the same."""
    if not holds:
        raise ScheduleError(f"The schedule cannot serve other sizes: {otherwise}.")
