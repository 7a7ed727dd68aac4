"""Spelling operations out as formulas that use their operands many times, without copying them.

TVM's LLVM generator substitutes every `Let` into those after it, so operands go to registers.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call

from autosched.tir import ir

Keep = Callable[[ir.Expr], ir.Expr]
"""Puts a value that is used several times into a register."""
Formula = Callable[..., ir.Expr]
"""Takes an operation's operands, and then a `Keep`."""
_OPERATIONS = (Call, tirx.Div, tirx.Select)


def spelled_out(body: ir.Stmt, formula_of: Callable[[ir.Expr], Formula | None]) -> ir.Stmt:
    """Of calls, divisions and selects. What a statement repeats is evaluated once."""

    def needs_any(root: Any) -> bool:
        return any(map(formula_of, ir.find(root, _OPERATIONS)))

    def named(
        expr: ir.Expr, before: list[ir.Stmt], guards: tuple[ir.Expr, ...], known: dict[Any, ir.Expr]
    ) -> ir.Expr:
        def register(value: ir.Expr) -> ir.Expr:
            lanes = value.ty.dtype.lanes
            cell = ir.new_buffer("argument", [lanes], ir.element_of(value), "local")
            at = [tirx.Ramp(0, 1, lanes) if lanes > 1 else 0]
            store = tirx.BufferStore(cell, value, at)
            for guard in reversed(guards):
                store = tirx.IfThenElse(guard, store, None)
            before.extend([tirx.AllocBuffer(cell), store])
            return tirx.BufferLoad(cell, at)

        def keep(value: ir.Expr) -> ir.Expr:
            if isinstance(value, tirx.FloatImm):
                return value
            if (key := tvm_ffi.StructuralKey(value)) not in known:
                known[key] = held = register(value)
                known[tvm_ffi.StructuralKey(held)] = held
            return known[key]

        def only_if(guard: ir.Expr, side: ir.Expr) -> ir.Expr:
            return named(side, before, (*guards, guard), dict(known))

        def visit(node: ir.Expr, mutator: Any) -> ir.Expr:
            if (key := tvm_ffi.StructuralKey(node)) in known:
                return known[key]
            if not needs_any(node):
                return node
            if isinstance(node, tirx.Let):
                held = {node.var: keep(named(node.value, before, guards, known))}
                return named(ir.substitute(node.body, held), before, guards, known)
            if isinstance(node, tirx.And | tirx.Or):
                first = named(node.a, before, guards, known)
                goes_on = first if isinstance(node, tirx.And) else tirx.Not(first)
                return type(node)(first, only_if(goes_on, node.b))
            if ir.is_choice(node):
                condition = named(node.args[0], before, guards, known)
                sides = map(only_if, (condition, tirx.Not(condition)), node.args[1:])
                return Call(node.op, [condition, *sides], ret_ty=node.ty)
            formula, node = formula_of(node), mutator.default_mutate(node)
            if formula is None:
                return node
            known[key] = keep(formula(*map(keep, _operands(node)), keep))
            return known[key]

        return tvm_ffi.structural_mutate(expr, ((*_OPERATIONS, tirx.Let, tirx.And, tirx.Or), visit))

    def in_statement(node: ir.Stmt) -> ir.Stmt:
        before: list[ir.Stmt] = []
        if isinstance(node, tirx.SeqStmt):
            return ir.sequence(node.seq)
        if isinstance(node, tirx.IfThenElse):
            condition = named(node.condition, before, (), {})
            node = tirx.IfThenElse(condition, node.then_case, node.else_case)
        else:
            node = named(node, before, (), {})
        return ir.sequence([*before, node])

    def copied(node: ir.Expr) -> ir.Expr:
        formula = formula_of(node)
        return formula(*_operands(node), lambda x: x) if formula else node

    if not needs_any(body):
        return body
    body = ir.rewrite(
        body, (tirx.BufferStore, tirx.Bind, tirx.IfThenElse, tirx.SeqStmt), in_statement
    )
    return ir.rewrite(body, Call, copied)  # What is left is in a loop's condition.


def _operands(node: ir.Expr) -> list[ir.Expr]:
    if isinstance(node, tirx.Div):
        return [node.a, node.b]
    return ir.choice_parts(node) or list(node.args)
