"""Hiding operations from TVM's simplifier, which takes floats for reals and integers as unbounded.

A shielded operation is a pure call that TVM can move and vectorise, but knows no law about.
"""

from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched.tir.walking import find, rewrite

_TESTS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_ON_FLOATS = (
    tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod, tirx.Min,
    tirx.Max, tirx.Cast, *_TESTS,
)  # fmt: skip
NARROW_INTEGERS = "int8", "uint8", "int16", "uint16"
_MAY_HIDE_FLOATS = tirx.Cast, Call, *_TESTS


def register(name: str) -> Any:
    """An elementwise operation of which TVM knows nothing more."""
    facts = {
        "TCallEffectKind": tirx.CallEffectKind.Pure.value,
        "TVectorizable": True,
        "TScriptPrinterName": name,
    }
    for fact, value in facts.items():
        tvm.ir.register_op_attr(f"autosched.{name}", fact, value)
    return tvm.ir.Op.get(f"autosched.{name}")


_SHIELDS = {kind: register(f"float_{kind.__name__}") for kind in _ON_FLOATS}
_KINDS = {op: kind for kind, op in _SHIELDS.items()}


def operands_of(node: Any) -> list[Any]:
    if isinstance(node, tirx.Cast):
        return [node.value]
    return [node.a] if isinstance(node, tirx.BitwiseNot) else [node.a, node.b]


def shield_floats(root: Any, but_casts_of: tuple[str, ...] = ()) -> Any:
    def shielded(node: Any) -> Any:
        operands = operands_of(node)
        if not (_is_float(node) or _is_float(operands[0])):
            return node
        if any(str(each.ty).startswith(but_casts_of) for each in (node, *operands)):
            return node
        return Call(_SHIELDS[type(node)], operands, ret_ty=node.ty)

    return rewrite(root, _ON_FLOATS, shielded)


def unshield(root: Any) -> Any:
    def plain(call: Call) -> Any:
        if (kind := _KINDS.get(call.op)) is None:
            return call
        return tirx.Cast(str(call.ty), *call.args) if kind is tirx.Cast else kind(*call.args)

    return rewrite(root, Call, plain)


class Analyzer:
    """TVM's, except that it leaves arithmetic on floats, and a position's low bits, as they are."""

    def __init__(self) -> None:
        self._inner = tvm.sym.Analyzer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def simplify(self, expr: Any) -> Any:
        if not _needs_shields(expr):
            return self._inner.simplify(expr)
        return unshield(self._inner.simplify(_shielded(expr)))

    def can_prove(self, condition: Any) -> bool:
        shielded = _shielded(condition) if _needs_shields(condition) else condition
        return bool(self._inner.can_prove(shielded))


def _shielded(expr: Any) -> Any:
    def hidden(cast: Any) -> Any:
        return Call(_SHIELDS[tirx.Cast], [cast.value], ret_ty=cast.ty) if _narrows(cast) else cast

    return rewrite(shield_floats(expr), tirx.Cast, hidden)


def _narrows(node: Any) -> bool:
    """TVM would cast each constant in the position, and fail if one does not fit."""
    is_narrow = isinstance(node, tirx.Cast) and str(node.ty) in NARROW_INTEGERS
    return is_narrow and str(node.value.ty) in ("int32", "int64") and not find(node, TensorLoad)


def _is_float(expr: Any) -> bool:
    return "float" in str(expr.ty)


def _needs_shields(expr: Any) -> bool:
    """Only a cast, a comparison or a call makes something else of a float."""
    if not isinstance(expr, tirx.Expr):
        return False
    found = find(expr, _MAY_HIDE_FLOATS)
    inner = (
        x for node in found for x in (node.args if type(node) is Call else operands_of(node)[:1])
    )
    return _is_float(expr) or any(map(_is_float, inner)) or any(map(_narrows, found))
