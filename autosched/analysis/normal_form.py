"""Respelling a recurrence, so that its many ways of being written come to one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from autosched.analysis.recurrence import Output, Recurrence, When, choice
from autosched.tir import ir


def with_new_states(found: Recurrence) -> Recurrence:
    """Sums and results name a state after its update, where they spelled the update out."""
    updates = [
        x for x in found.states if not isinstance(x.update, Var | tirx.IntImm | tirx.FloatImm)
    ]

    def named(node: ir.Expr, mutator: Any) -> ir.Expr:
        new = next((x.new for x in updates if ir.same(node, x.update)), None)
        return mutator.default_mutate(node) if new is None else new

    def renamed(expr: ir.Expr) -> ir.Expr:
        return tvm_ffi.structural_mutate(expr, (Expr, named))

    def output(each: Output) -> Output:
        store = tirx.BufferStore(each.store.buffer, renamed(each.store.value), each.store.indices)
        return each if each.when is When.FIRST else Output(each.when, renamed(each.guard), store)

    sums = tuple(x._replace(term=renamed(x.term)) for x in found.sums)
    return replace(found, sums=sums, outputs=tuple(map(output, found.outputs)))


def with_first_step(found: Recurrence, written: Mapping[ir.Buffer, list[ir.Expr]]) -> Recurrence:
    """If the loop begins at the second element, the first becomes a step that sets the states. Then
    the steps cover whole buffers, in aligned vectors. `written` has each buffer's indices."""
    every, step = found.stored(When.EVERY), found.step
    sequences = {buffer for buffer, indices in written.items() if step.var in ir.variables(indices)}
    loaded = (x.start for x in found.states if isinstance(x.start, TensorLoad))
    values = {load.source: load for load in loaded if load.source in sequences}
    values |= {x.store.buffer: x.store.value for x in found.stored(When.FIRST)}
    is_whole = values.keys() == {x.store.buffer for x in every}
    is_whole &= all(ir.is_constant(x.guard, 1) for x in found.outputs if x.when is not When.LAST)
    replaced = ir.variables([x.start for x in found.states]) & written.keys()
    if found.sums or not (every and is_whole and replaced <= sequences):
        return found
    shift = {step.var: step.var - 1}

    def at_step(load: TensorLoad) -> ir.Expr:
        if load.source not in written:
            return load
        return tirx.BufferLoad(load.source, ir.substitute(written[load.source], shift))

    def at_first(value: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        is_first = tirx.EQ(step.var, step.var * 0)
        return choice(is_first, ir.rewrite(value, TensorLoad, at_step), otherwise)

    def widened(output: Output) -> Output:
        buffer, value = output.store.buffer, output.store.value
        if output.when is When.EVERY and not any(
            value.same_as(x.new) and ir.same(x.start, values[buffer]) for x in found.states
        ):
            value = at_first(values[buffer], value)
        return output._replace(store=tirx.BufferStore(buffer, value, output.store.indices))

    later = found.substituted(shift)
    return replace(
        later,
        step=step._replace(extent=step.extent + 1),
        states=tuple(
            x._replace(start=tirx.const(0, str(x.old.ty)), update=at_first(x.start, x.update))
            for x in later.states
        ),
        outputs=tuple(widened(x) for x in later.outputs if x.when is not When.FIRST),
    )
