"""Turning a thread's accesses to views into vector transfers, each element moved once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.lowering.sweeps.held import Held
from autosched.lowering.sweeps.views import Views
from autosched.lowering.sweeps.windows import Reach, RegisterWindow, find_reach
from autosched.lowering.tiles.emitter import Emitter
from autosched.steps.patches import HEADROOM
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class Traffic:
    def __init__(
        self, emitter: Emitter, views: Views, loops: Mapping[Var, int], repeated: set[Var]
    ) -> None:
        """`loops` are unrolled, and the `repeated` ones among them step far."""
        self._emitter, self._views, self._loops, self._repeated = emitter, views, loops, repeated

    def planned(self, statements: list[ir.Stmt], early: bool = False) -> ir.Stmt:
        """A window is loaded before the first statement that needs it, and stored after its own.
        With `early`, one whose place no statement works out is loaded before them all."""
        waiting: dict[ir.Buffer, Held] = {}
        while True:
            # Loads that steer others go first.
            ready = [self._ready_loads(statement) for statement in statements]
            if not any(ready):
                break
            places = self._hold([load for loads in ready for load in loads], waiting)
            statements = [
                _replacing(each, {_key(x): places[_key(x)] for x in loads})
                for each, loads in zip(statements, ready, strict=True)
            ]
        body = [tirx.AllocBuffer(buffer) for buffer in waiting]

        def fetch_for(statement: ir.Stmt) -> None:
            for load in ir.loads(statement):
                if (held := waiting.pop(load.source, None)) is not None:
                    fetch_for(transfer := held.transfer())
                    body.append(transfer)

        if early:
            bound = {each.var for each in ir.find(statements, (tirx.Bind, tirx.Let))}
            for buffer, held in list(waiting.items()):
                place = list(held.window.bases)
                if not ir.loads(place) and bound.isdisjoint(ir.variables(place)):
                    body.append(waiting.pop(buffer).transfer())
        for statement in statements:
            fetch_for(statement)
            body += self._storing(ir.rewrite(statement, TensorLoad, self._directly))
        return ir.sequence(body)

    def _ready_loads(self, statement: ir.Stmt) -> list[TensorLoad]:
        """Those whose indices are known before the statement."""
        late = {each.var for each in ir.find(statement, (tirx.Bind, tirx.Let))}
        late |= {store.buffer for store in ir.find(statement, tirx.BufferStore)}
        late |= self._views.backing.keys()
        loads = (x for x in ir.loads(statement) if x.source in self._views.backing)
        return [load for load in loads if not ir.variables(load.indices) & late]

    def _hold(self, loads: list[TensorLoad], waiting: dict[ir.Buffer, Held]) -> dict[Any, ir.Expr]:
        reaches = {_key(load): load for load in loads}
        found = {key: self._reach(load.source, load.indices) for key, load in reaches.items()}
        places: dict[Any, ir.Expr] = {}
        for window, keys in merge_windows(found):
            held = Held(self._emitter, self._views, window)
            waiting[held.buffer] = held
            places |= {key: held.element(found[key].offsets) for key in keys}
        return places

    def _storing(self, statement: ir.Stmt) -> list[ir.Stmt]:
        windows: list[Held] = []

        def to_registers(store: ir.Stmt) -> ir.Stmt:
            if store.buffer not in self._views.backing:
                return store
            window, offsets = self._reach(store.buffer, store.indices, exact=True)
            windows.append(held := Held(self._emitter, self._views, window, stored=True))
            return tirx.BufferStore(held.buffer, store.value, [held.index(offsets)])

        statement = ir.rewrite(statement, tirx.BufferStore, to_registers)
        stores = [held.transfer() for held in windows]
        return [*(tirx.AllocBuffer(held.buffer) for held in windows), statement, *stores]

    def _reach(self, view: ir.Buffer, indices: Sequence[ir.Expr], exact: bool = False) -> Reach:
        reach = find_reach(self._emitter, view, indices, self._loops, self._repeated, exact)
        *outer, last = ir.shape_of(view)
        is_whole = ir.is_constant(reach.window.bases[-1], 0) and not is_symbolic(last)
        if not (outer and is_whole and reach.window.spans[-1] == range(last)):
            return reach
        if last % self._emitter.longest_vector(ir.element_type(view)) == 0:
            return reach
        # Vectors can run on through a short last dimension that the window takes whole.
        flat, start, beyond = self._views.backing[view]
        longer = self._views.over(flat, start, [*outer[:-1], outer[-1] * last], beyond)
        dtype = max(ir.index_type(outer[-1] * last + HEADROOM), *map(ir.dtype_of, indices[-2:]))
        position = ir.cast(dtype, indices[-2]) * last + ir.cast(dtype, indices[-1])
        return self._reach(longer, [*indices[:-2], self._emitter.simplify(position)], exact)

    def _directly(self, load: TensorLoad) -> ir.Expr:
        views = self._views
        return views.guarded(load.source, load.indices) if load.source in views.backing else load


def merge_windows(reaches: Mapping[Any, Reach]) -> list[tuple[RegisterWindow, list[Any]]]:
    """Few windows, each with the keys of the accesses that it serves."""
    windows: list[tuple[RegisterWindow, list[Any]]] = []
    for key, (window, _) in reaches.items():
        for n, (other, keys) in enumerate(windows):
            if (both := other.merged(window)) is not None:
                windows[n] = both, [*keys, key]
                break
        else:
            windows.append((window, [key]))
    return windows


_key: Callable[[TensorLoad], Any] = tvm_ffi.StructuralKey


def _replacing(statement: ir.Stmt, places: Mapping[Any, ir.Expr]) -> ir.Stmt:
    if not places:
        return statement
    return ir.rewrite(statement, TensorLoad, lambda load: places.get(_key(load), load))
