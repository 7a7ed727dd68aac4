"""Following a result through the elementwise stages that it alone feeds, to its last store."""

from collections.abc import Container
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.program import Program, pair_axes
from autosched.analysis.stage import Stage
from autosched.tir import ir


class Outflow(NamedTuple):
    stages: list[Stage]
    store: ir.Stmt
    """In the first stage's axes."""
    guard: ir.Expr


def follow(program: Program, first: Stage, value: ir.Expr, among: Container[Stage]) -> Outflow:
    """`value` stands for what the first stage stores."""
    flow = Outflow(
        [], tirx.BufferStore(first.store.buffer, value, first.store.indices), ir.every([])
    )
    last = first
    while not program.is_argument(buffer := flow.store.buffer) and program.writers[buffer] == [
        last
    ]:
        readers = [each for each in program.readers[buffer] if each is not last]
        if len(readers) != 1 or readers[0] not in among or not ir.is_constant(flow.guard, 1):
            break
        if (longer := _through(program, first, flow, last := readers[0])) is None:
            break
        flow = longer
    return flow


def _through(program: Program, first: Stage, flow: Outflow, later: Stage) -> Outflow | None:
    is_jagged = later.guarded and ir.loads(later.store.indices)
    guard, plain = later.guarded if later.guarded and is_jagged else (ir.every([]), later)
    if plain.irregular or plain.reduces or later.reads & later.writes:
        return None
    axes, store = plain.axes, plain.store
    extent = {axis.var: axis.extent for axis in (*axes, *first.axes)}
    paired: dict[Var, ir.Expr] = {}
    stored = list(ir.with_plain_indices(flow.store).indices)
    for load in ir.loads([store, guard]):
        if load.source.same_as(flow.store.buffer) and not pair_axes(
            list(load.indices), stored, extent, paired
        ):
            return None
    wanted = {axis.var for axis in first.spatial if axis.extent != 1}
    if set(paired.values()) != wanted or len(paired) != sum(axis.extent != 1 for axis in axes):
        return None

    def known(load: TensorLoad) -> ir.Expr:
        return flow.store.value if load.source.same_as(flow.store.buffer) else load

    store, guard = ir.substitute([store, guard], {axis.var: 0 for axis in axes} | paired)
    return Outflow([*flow.stages, later], ir.rewrite(store, TensorLoad, known), guard)
