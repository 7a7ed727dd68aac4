"""Arithmetic as the function writes it, whatever TVM and the compilers would make of it."""

from autosched.hardware import Hardware
from autosched.lowering.arithmetic import booleans, choices, cpu_floats, floats
from autosched.lowering.arithmetic.gpu_functions import (
    QuickFunctions,
    shared_trigonometry,
    with_quick_roundings,
    with_shifts_marked,
)
from autosched.lowering.arithmetic.naming import spelled_out
from autosched.lowering.arithmetic.short_circuits import with_short_circuits
from autosched.lowering.arithmetic.sums import with_wide_sums
from autosched.lowering.arithmetic.wrapping import mark_wrapping, spell_wrapping
from autosched.tir import ir

__all__ = [
    "QuickFunctions", "mark_wrapping", "respell", "spell_out", "with_quick_roundings",
    "with_shifts_marked", "with_short_circuits", "with_wide_sums",
]  # fmt: skip


def respell(body: ir.Stmt, hardware: Hardware) -> ir.Stmt:
    """Before TVM's passes."""
    body = floats.in_float32(ir.without_round_trips(body), hardware)
    return body if hardware.is_gpu else booleans.on_integers(cpu_floats.respell(body))


def spell_out(body: ir.Stmt, hardware: Hardware, quick: QuickFunctions | None = None) -> ir.Stmt:
    """After them."""
    if hardware.is_gpu:
        finders = choices.formula_of, *([quick.formula_of] if quick else []), shared_trigonometry
        body = spelled_out(
            choices.as_selects(body),
            lambda node: next(filter(None, (find(node) for find in finders)), None),
        )
    body = with_quick_roundings(body, quick.quick) if quick else body
    body = floats.for_code_generators(spell_wrapping(body, hardware), hardware)
    return body if hardware.is_gpu else cpu_floats.spell_out(with_short_circuits(body), hardware)
