"""float32 functions for `quick_math`: short formulas without branches or calls, on the hardware's
approximate power of two, logarithm and reciprocal.

A branch keeps a thread from interleaving its elements, and a call makes ptxas serialise wgmma.
The polynomials have their coefficients from the lowest power up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import e, log, log2, nan, pi
from typing import Any

from tvm import tirx
from tvm.ir import Call

from autosched.analysis.costs import is_scaling
from autosched.intrinsics.records import QuickMath
from autosched.lowering.arithmetic.naming import Formula, Keep
from autosched.tir import ir, shields
from autosched.tir.effects import call_name

_ERFC = -1.6279413, -0.9179986, -0.15022105, 0.031567115, -0.0040360447, 0.00021516636
"""log2(erfc(x)) / x, up to where erf rounds to 1."""
_SIN = 1.0, -0.16666658, 0.008333035, -1.9807156e-04, 2.598866e-06
"""sin(x) / x, in x², up to 1.6. The sine is 1 at π / 2, and nowhere above."""
_PI = 3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410 >> 23
"""2¹⁶⁹ / 2π."""
_ROUNDER = 1.5 * 2**23
"""Adding it leaves a whole number, in the lowest bits."""
_SHIFTED = {name: shields.register(f"shifted_{name}") for name in ("erf", "tanh")}


def with_shifts_marked(root: ir.Stmt) -> ir.Stmt:
    """In `1 + erf(x)`, as in a GELU, only the function's absolute error counts."""

    def marked(term: ir.Expr, shift: float) -> ir.Expr:
        if isinstance(term, tirx.Mul):
            for factor, rest in ((term.a, term.b), (term.b, term.a)):
                if isinstance(factor, tirx.FloatImm) and factor.value:
                    return tirx.Mul(marked(rest, shift / factor.value), factor)
        is_float32_call = isinstance(term, Call) and ir.dtype_of(term) == "float32"
        if is_float32_call and abs(shift) >= 1 and call_name(term) in _SHIFTED:
            return Call(_SHIFTED[call_name(term)], term.args, ret_ty=term.ty)
        return term

    def in_sum(total: ir.Expr) -> ir.Expr:
        if isinstance(total.a, tirx.FloatImm):
            return type(total)(total.a, marked(total.b, total.a.value))
        if isinstance(total.b, tirx.FloatImm):
            return type(total)(marked(total.a, total.b.value), total.b)
        return total

    return ir.rewrite(root, (tirx.Add, tirx.Sub), in_sum)


def with_quick_roundings(root: Any, quick: QuickMath) -> Any:
    def there_and_back(cast: ir.Expr) -> ir.Expr:
        inner = cast.value
        is_pair = isinstance(inner, tirx.Cast) and ir.dtype_of(inner) == "bfloat16"
        if is_pair and ir.dtype_of(cast) == ir.dtype_of(inner.value) == "float32":
            return quick.rounded(inner.value)
        return cast

    return ir.rewrite(root, tirx.Cast, there_and_back)


def shared_trigonometry(node: ir.Expr) -> Formula | None:
    """CUDA's own sin, cos or tan, given a name so that a statement's repeats share one call. Its
    branches keep the compiler from doing that."""
    is_wave = isinstance(node, Call) and call_name(node) in ("sin", "cos", "tan")
    if not (is_wave and ir.dtype_of(node) == "float32"):
        return None
    return lambda x, _: Call(node.op, [x], ret_ty=node.ty)


@dataclass(frozen=True)
class QuickFunctions:
    quick: QuickMath
    may_branch: bool
    """Whether enough warps are resident to hide a branch that is seldom taken."""

    def formula_of(self, node: ir.Expr) -> Formula | None:
        if ir.dtype_of(node) != "float32" or isinstance(node, tirx.Select):
            return None
        if isinstance(node, tirx.Div):
            is_known = isinstance(node.b, tirx.FloatImm)
            is_extreme = is_known and not 2**-100 < abs(node.b.value) < 2**100
            return None if is_extreme or is_scaling(node) else self._divide
        name = call_name(node)
        formula: Formula | None = getattr(self, f"_{name}") if name in _NAMES else None
        return formula

    def _exp(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        """Squaring the root keeps the denormals that the hardware would flush."""
        root = keep(self.quick.exp2(x * (log2(e) / 2)))
        return root * root

    def _sigmoid(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        """By a quarter of the denominator, whose reciprocal is no denormal."""
        return self.quick.reciprocal(self.quick.exp2(_fma(x, -log2(e), -2)) + 0.25) * 0.25

    def _shifted_tanh(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        return _fma(self.quick.reciprocal(self.quick.exp2(x * (2 * log2(e))) + 1), -2, 1)

    def _tanh(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        near = x * _polynomial((1, -1 / 3, 2 / 15), keep(x * x))
        return tirx.Select(tirx.abs(x) < 1 / 8, keep(near), keep(self._shifted_tanh(x, keep)))

    def _shifted_erf(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        size = keep(self.quick.minimum(tirx.abs(x), _number(4.2)))
        return _with_sign(1 - self.quick.exp2(size * _polynomial(_ERFC, size)), x)

    def _erf(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        near = x * _polynomial([2 / pi**0.5 * c for c in (1, -1 / 3, 1 / 10)], keep(x * x))
        return tirx.Select(tirx.abs(x) < 3 / 16, keep(near), keep(self._shifted_erf(x, keep)))

    def _log(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        return self._logarithm(x, keep(x - 1), keep)

    def _log1p(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        return self._logarithm(x + 1, x, keep)

    def _logarithm(self, x: ir.Expr, above_one: ir.Expr, keep: Keep) -> ir.Expr:
        """Near 1, the hardware's has a small absolute error but no small relative one."""
        near = above_one * _polynomial((1, -1 / 2, 1 / 3, -1 / 4), above_one)
        far = self.quick.log2(x) * log(2)
        return tirx.Select(tirx.abs(above_one) < 1 / 16, keep(near), keep(far))

    def _divide(self, a: ir.Expr, b: ir.Expr, keep: Keep) -> ir.Expr:
        """Corrected by its remainder, so that a quotient which is a float32 comes out exactly."""
        if isinstance(b, tirx.FloatImm):
            reciprocal = _number(1 / b.value)
        else:
            raised = tirx.Select(tirx.abs(b) < 2.0**-100, _number(2.0**24), _number(1))
            scale = keep(tirx.Select(tirx.abs(b) > 2.0**126, _number(0.25), raised))
            a, b = keep(a * scale), keep(b * scale)
            reciprocal = keep(self.quick.reciprocal(b))
        rough = keep(a * reciprocal)
        exact = keep(_fma(_fma(rough, b * -1, a), reciprocal, rough))
        return tirx.Select(tirx.abs(exact) > 0, exact, rough)  # Not for infinities and zeros.

    def _sqrt(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        inverse = keep(tirx.rsqrt(x))
        rough = keep(x * inverse)
        exact = keep(_fma(_fma(rough, rough * -1, x), inverse * 0.5, rough))
        return tirx.Select(exact > 0, exact, tirx.Select(x < 0, _number(nan), x))

    def _sin(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        x = self._tamed(x, keep)
        rounded = keep(_fma(x, 1 / pi, _ROUNDER))
        return _wave(x, keep(rounded - _ROUNDER), rounded, keep)

    def _cos(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        x = self._tamed(x, keep)
        rounded = keep(_fma(x, 1 / pi, 0.5) + _ROUNDER)
        return _wave(x, keep(rounded - _ROUNDER - 0.5), rounded, keep)

    def _tamed(self, x: ir.Expr, keep: Keep) -> ir.Expr:
        is_far = tirx.abs(x) > 2.0**17
        if self.may_branch:
            return keep(tirx.if_then_else(is_far, _within_a_turn(x, lambda each: each), x))
        return keep(tirx.Select(is_far, keep(_within_a_turn(x, keep)), x))


_NAMES = frozenset({
    "exp", "sigmoid", "tanh", "erf", "shifted_tanh", "shifted_erf", "log", "log1p", "sqrt", "sin",
    "cos",
})  # fmt: skip


def _wave(x: ir.Expr, half_turns: ir.Expr, parity: ir.Expr, keep: Keep) -> ir.Expr:
    """The sine of what the half turns leave, negated if `parity` has its lowest bit set."""
    for part in _PI:
        x = _fma(half_turns, -part, x)
    x = keep(x)
    size = x * _polynomial(_SIN, keep(x * x))
    return tirx.reinterpret("float32", _bits(size) ^ _bits(parity) << _word(31))


def _within_a_turn(x: ir.Expr, keep: Keep) -> ir.Expr:
    """Payne and Hanek's reduction, for |x| from 1 on: the fraction times those 64 bits of 1 / 2π
    that the exponent leaves behind the point."""
    bits, wide = _bits(x), partial(ir.cast, "uint64")
    exponent = keep((bits >> _word(23)) + _word(1))
    words = [_word(_TURNS >> shift & 0xFFFFFFFF) for shift in range(160, -1, -32)]
    for skipped in (2, 1):
        skips = (exponent & _word(32 * skipped)) != _word(0)
        pairs = zip(words[skipped:], words, strict=False)
        words = [keep(tirx.Select(skips, *pair)) for pair in pairs]
    high, middle, low = map(wide, words)
    shift, half = wide(exponent & _word(31)), tirx.const(32, "uint64")
    window = (high << half | middle) << shift | low << shift >> half
    turn = ir.cast("int32", wide(bits & _word(0x7FFFFF) | _word(0x800000)) * window >> half)
    # The last term is NaN for an infinity.
    return _fma(ir.cast("float32", turn), _with_sign(_number(pi / 2**31), x), tirx.Sub(x, x))


def _polynomial(coefficients: Sequence[float], x: ir.Expr) -> ir.Expr:
    total = _number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _fma(*operands: ir.Expr | float) -> ir.Expr:
    given = (_number(x) if isinstance(x, int | float) else x for x in operands)
    return tirx.call_intrin("float32", "tirx.fma", *given)


def _with_sign(size: ir.Expr, of: ir.Expr) -> ir.Expr:
    return tirx.call_intrin("float32", "tirx.copysign", size, of)


def _number(value: float) -> ir.Expr:
    return tirx.const(value, "float32")


def _word(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")


def _bits(x: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("uint32", x)
