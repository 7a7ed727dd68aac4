"""The elements of a buffer that some unrolled loops touch, as a dense window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from tvm.ir import Var

from autosched.lowering.tiles.emitter import Emitter
from autosched.tir import ir
from autosched.tir.symbolic import divisor

_SPARSEST = 4
"""Elements for each one used. The compiler drops the others' loads, but slowly."""


@dataclass(frozen=True)
class RegisterWindow:
    """In each dimension, a base plus a range of constants; once for each value of `repeated`."""

    view: ir.Buffer
    repeated: dict[Var, int]
    bases: list[ir.Expr]
    spans: list[range]

    @property
    def volume(self) -> int:
        return prod(map(len, self.spans))

    def merged(self, other: "RegisterWindow") -> "RegisterWindow | None":
        """One that covers both, if that is not much larger."""
        alike = self.view.same_as(other.view) and self.repeated.keys() == other.repeated.keys()
        if not (alike and all(map(ir.same, self.bases, other.bases))):
            return None
        pairs = zip(self.spans, other.spans, strict=True)
        both = replace(
            self, spans=[range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs]
        )
        return both if both.volume <= 2 * (self.volume + other.volume) else None

    def in_vectors(self, emitter: Emitter, exact: bool) -> tuple["RegisterWindow", int]:
        """Widened to whole aligned vectors, unless it must be `exact`; and their length."""
        span, shape = self.spans[-1], ir.shape_of(self.view)
        multiples = emitter.analyzer.modular_set(self.bases[-1])
        longest = min(
            emitter.longest_vector(ir.element_type(self.view)), 1 << len(span).bit_length() - 1
        )
        vector = gcd(
            longest, multiples.coeff, multiples.base, divisor(shape[-1] * (len(shape) > 1))
        )
        vector = gcd(vector, span.start, span.stop) if exact else vector
        whole = range(span.start // vector * vector, -(-span.stop // vector) * vector)
        return replace(self, spans=[*self.spans[:-1], whole]), vector


class Reach(NamedTuple):
    window: RegisterWindow
    offsets: list[ir.Expr]
    """Of the access, from the window's bases."""


def find_reach(
    emitter: Emitter,
    view: ir.Buffer,
    indices: Sequence[ir.Expr],
    unrolled: Mapping[Var, int],
    repeated: set[Var],
    exact: bool = False,
) -> Reach:
    """The window is repeated for the given loops, and for any that would make it sparse."""
    terms = [ir.terms(index) for index in indices]
    seen = [set(ir.find(term, Var)) for each in terms for term in each]
    used = [var for var in unrolled if any(var in each for each in seen)]

    def is_offset(term: ir.Expr, free: set[Var]) -> bool:
        if variables := set(ir.find(term, Var)):
            return variables <= free
        bound = emitter.analyzer.const_int_bound(term)  # TVM does not fold every constant.
        return bool(bound.min_value == bound.max_value)

    def attempt(apart: set[Var]) -> tuple[float, Reach]:
        free = set(used) - apart
        while tied := {var for each in seen if not each <= free for var in each & free}:
            free -= tied
        bases, offsets, spans = [], [], []
        for each in terms:
            zero = ir.cast(ir.dtype_of(each[0]), 0)
            moving = [is_offset(term, free) for term in each]
            base, offset = (
                sum((x for x, moves in zip(each, moving, strict=True) if moves == side), zero)
                for side in (False, True)
            )
            bound = emitter.analyzer.const_int_bound(offset)
            bases.append(base)
            offsets.append(offset)
            spans.append(range(int(bound.min_value), int(bound.max_value) + 1))
        window = RegisterWindow(view, {v: unrolled[v] for v in used if v not in free}, bases, spans)
        sparseness = window.volume / prod(unrolled[var] for var in free)
        return max(sparseness, 1 / sparseness) if exact else sparseness, Reach(window, offsets)

    sparseness, reach = attempt(repeated)
    while sparseness > (1 if exact else _SPARSEST):
        apart = set(reach.window.repeated)
        tries = (attempt(apart | {var}) for var in used if var not in apart)
        sparseness, reach = min(tries, key=lambda each: each[0])
    return reach
