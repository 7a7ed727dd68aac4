"""Finding the loop of a nest that carries state, by running its assignments on whole arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.analysis.assignments import (
    Assignments,
    Path,
    Unreadable,
    linear_form,
    with_tidy_indices,
)
from autosched.analysis.masks import assuming
from autosched.analysis.normal_form import with_first_step, with_new_states
from autosched.analysis.recurrence import Output, Recurrence, State, Sum, When, choice
from autosched.analysis.stage import Axis
from autosched.tir import ir

_MOST_NODES = 2000
"""A temporary's value is copied to each of its uses."""
_TRUE, _FALSE = (tirx.const(each, "bool") for each in (True, False))

Place = tuple[ir.Buffer, When | None]
"""Of a buffer with an element for each step: the one before the first step, the current one, or the
one after the last. None for a buffer whose element serves every step."""


def read_recurrence(nest: ir.Stmt, is_seen: Callable[[ir.Buffer], bool]) -> Recurrence | None:
    """`is_seen` says whether anything else uses a buffer that the nest writes."""
    stored = {store.buffer for store in ir.find(nest, tirx.BufferStore)}
    if stored.isdisjoint(load.source for load in ir.loads(nest)):
        return None
    try:
        assignments = Assignments(nest)
    except Unreadable:
        return None
    seen = set(filter(is_seen, assignments.written - assignments.own))
    # A declared reduction stays one, since its long sums are promised a wider type.
    reduces = any(axis.iter_type == axis.CommReduce for axis in ir.find(nest, tirx.IterVar))
    for step in assignments.extents:
        with suppress(Unreadable):
            found = _Run(assignments, step, seen).recurrence()
            return found if found.stored(When.EVERY) or not reduces else None
    return None


class _Run:
    """Loops that index a buffer alike are one axis. Each assignment then runs over all its axes at
    once, which is right as long as no value passes from one iteration of theirs to another."""

    def __init__(self, nest: Assignments, step: Var, seen: set[ir.Buffer]) -> None:
        self._nest, self._seen, self._step = nest, seen, Axis(step, nest.extents[step], False)
        self._axis_of = _unified(nest, step)
        self._axes = [
            Axis(x, nest.extents[x], False) for x in dict.fromkeys(self._axis_of.values())
        ]
        self._all = [each.substituted(self._axis_of) for each in nest.all]
        self._analyzer = ir.analyzer_over({x.var: x.extent for x in (*self._axes, self._step)})
        inside = [n for n, each in enumerate(self._all) if step in set(each.loops)]
        if not inside or len(inside) != inside[-1] + 1 - inside[0]:
            raise Unreadable("the loop is empty")
        self._body = range(inside[0], inside[-1] + 1)
        self._indices: dict[ir.Buffer, list[ir.Expr]] = {}
        for each in (*(self._all[n] for n in self._body), *self._all):
            self._indices.setdefault(each.store.buffer, list(each.store.indices))
        self._in_body = dict.fromkeys(self._all[n].store.buffer for n in self._body)
        self._unset = {x: Var("unset", ir.element_type(x)) for x in self._indices}
        self._old = {x: Var(f"{x.name}_old", ir.element_type(x)) for x in self._in_body}
        self._values: dict[Place, ir.Expr] = {}
        self._writer: dict[ir.Buffer, int] = {}
        self._reduced: dict[int, Var] = {}
        """The loop that an assignment sums over, by its number."""
        self._sums: list[Sum] = []

    def recurrence(self) -> Recurrence:
        self._run(range(self._body.start), When.FIRST)
        before = dict(self._values)
        self._values = {x: y for x, y in before.items() if x[0] not in self._in_body}
        self._run(self._body, When.EVERY)
        during = dict(self._values)
        self._run(range(self._body.stop, len(self._all)), When.LAST)
        outputs = list(self._outputs(before))
        states: dict[ir.Buffer, State] = {}
        needed = ir.variables([[x[1:] for x in outputs], [x.term for x in self._sums]])
        while more := [x for x, old in self._old.items() if old in needed and x not in states]:
            states |= {buffer: self._state(buffer, before, during) for buffer in more}
            needed |= ir.variables([state.update for state in states.values()])
        if not states:
            raise Unreadable("it carries nothing")
        starts = ir.variables([state.start for state in states.values()])
        for buffer, indices in self._indices.items():
            has_first = (buffer, When.FIRST) in before or buffer in starts
            ends = has_first + ((buffer, When.LAST) in self._values)
            _check_distinct(indices, self._nest.extents, self._step, ends)
        found = Recurrence(
            tuple(self._axes), self._step, tuple(states.values()), tuple(self._sums), tuple(outputs)
        )
        self._check_memory(found)
        found = with_first_step(with_new_states(found), self._indices)
        return found.mapped(lambda root: with_tidy_indices(root, [*found.axes, found.step]))

    def _run(self, numbers: range, when: When) -> None:
        for n in numbers:
            _, path, store = self._all[n]
            tests: list[tuple[ir.Expr, bool]] = []
            for test, holds in path:
                tests.append((self._evaluated(test, n, when, tests), holds))
            place = self._place(store.buffer, list(store.indices), when)
            if place is None or (place[1] not in (None, when)):
                raise Unreadable("it stores to the elements of other steps")
            value = self._summed(n, when, place)
            value = self._evaluated(store.value, n, when, tests) if value is None else value
            if len(ir.find(value, Expr)) > _MOST_NODES:
                raise Unreadable("its expressions are too long")
            if path and place in self._values:
                self._check_flow(store.buffer, n, self._writer[store.buffer])
            held = self._values.get(place, self._unset[store.buffer])
            self._values[place], self._writer[store.buffer] = _put(held, tuple(tests), value), n

    def _summed(self, n: int, when: When, place: Place) -> ir.Expr:
        """The value after the whole loop, if the assignment adds up a term over one."""
        (_, path, store), last = self._all[n], self._writer.get(place[0])
        shared = set(self._all[last].loops) if last is not None else set()
        loops = [x for x in self._unindexed(n, store.buffer) if x not in shared]
        own = tirx.BufferLoad(store.buffer, store.indices)
        terms = [x for x in ir.operands(store.value, tirx.Add) if not ir.same(x, own)]
        adds = len(terms) == 1 and isinstance(store.value, tirx.Add)
        if not (adds and len(loops) == 1 and when is When.EVERY and not path):
            return None
        writers = (x for x in self._all if x.store.buffer.same_as(store.buffer))
        if (
            store.buffer in ir.variables(terms)
            or sum(loops[0] in set(x.loops) for x in writers) > 1
        ):
            return None
        self._reduced[n] = loops[0]
        start = self._loaded(own, n, when, [], skipped=loops[0])
        axis = next(x for x in self._axes if x.var.same_as(self._axis_of[loops[0]]))
        total = Var("sum", ir.dtype_of(own))
        self._sums.append(Sum(total, axis, self._evaluated(terms[0], n, when, [])))
        return total if ir.is_constant(start, 0) else start + total

    def _evaluated(self, expr: ir.Expr, n: int, when: When, known: Any) -> ir.Expr:
        def loaded(load: TensorLoad) -> ir.Expr:
            return self._loaded(load, n, when, known) if load.source in self._indices else load

        return ir.rewrite(expr, TensorLoad, loaded)

    def _loaded(self, load: TensorLoad, n: int, when: When, known: Any, skipped: Any = None) -> Any:
        buffer, indices, step = load.source, list(load.indices), self._step
        unset = load
        if (place := self._place(buffer, indices, when)) is None:
            if when is When.EVERY and self._is_at(buffer, indices, step.var - 1):
                self._check_flow(buffer, n, self._last_in_body(buffer))
                return self._old[buffer]
            if when is not When.LAST or not self._is_at(buffer, indices, step.extent - 1):
                raise Unreadable("it reads the elements of other steps")
            place = buffer, When.EVERY
        elif place[1] is None and buffer in self._old and when is not When.FIRST:
            unset = self._old[buffer]
        value = assuming(self._values.get(place, self._unset[buffer]), known)
        self._check_flow(buffer, n, self._writer.get(buffer), skipped)
        if self._unset[buffer] in ir.variables(value) and isinstance(unset, Var):
            earlier = (m for m in range(self._body.start) if self._stores(m, buffer))
            self._check_flow(buffer, n, max(earlier, default=None), skipped)
            self._check_flow(buffer, n, self._last_in_body(buffer), skipped)
        return ir.substitute(value, {self._unset[buffer]: unset})

    def _check_flow(
        self, buffer: ir.Buffer, n: int, source: int | None, skipped: Any = None
    ) -> None:
        """Iterations that share an element must each write it before they read it."""
        theirs = self._unindexed(source, buffer) if source is not None else []
        writers = [x for x in self._all if x.store.buffer.same_as(buffer)]
        shared = {x for x in self._unindexed(n, buffer) if any(x in set(y.loops) for y in writers)}
        summed = {self._reduced[source]} if source in self._reduced else set()
        if shared - {skipped} != set(theirs) - summed:
            raise Unreadable("another of its loops carries a value too")

    def _unindexed(self, n: int, buffer: ir.Buffer) -> list[Var]:
        """The loops of an assignment whose iterations all touch one element of a buffer."""
        used = ir.variables(self._indices[buffer])
        return [
            x for x in self._all[n].loops if x in self._axis_of and self._axis_of[x] not in used
        ]

    def _stores(self, n: int, buffer: ir.Buffer) -> bool:
        return bool(self._all[n].store.buffer.same_as(buffer))

    def _last_in_body(self, buffer: ir.Buffer) -> int:
        return max(n for n in self._body if self._stores(n, buffer))

    def _is_sequence(self, buffer: ir.Buffer) -> bool:
        return self._step.var in ir.variables(self._indices[buffer])

    def _position(self, when: When | None) -> Any:
        return (
            -1 if when is When.FIRST else self._step.extent if when is When.LAST else self._step.var
        )

    def _at(self, buffer: ir.Buffer, position: Any) -> list[ir.Expr]:
        indices = ir.substitute(self._indices[buffer], {self._step.var: position})
        return list(map(self._analyzer.simplify, indices))

    def _is_at(self, buffer: ir.Buffer, indices: list[ir.Expr], position: Any) -> bool:
        pairs = zip(indices, self._at(buffer, position), strict=True)
        return all(ir.is_constant(self._analyzer.simplify(x - y), 0) for x, y in pairs)

    def _place(self, buffer: ir.Buffer, indices: list[ir.Expr], when: When) -> Place | None:
        if not self._is_at(buffer, indices, self._position(when)):
            return None
        return buffer, when if self._is_sequence(buffer) else None

    def _outputs(self, before: dict[Place, ir.Expr]) -> Iterator[Output]:
        for (buffer, when), value in (before | self._values).items():
            if buffer not in self._seen:
                continue
            for n in (n for n in range(len(self._all)) if self._stores(n, buffer)):
                if set(self._unindexed(n, buffer)) - {self._reduced.get(n)}:
                    raise Unreadable("several iterations store one of its results")
            if when is None and buffer in self._old:
                value = ir.substitute(value, {self._unset[buffer]: self._old[buffer]})
            guard, value = _where_set(value, self._unset[buffer])
            store = tirx.BufferStore(buffer, value, self._at(buffer, self._position(when)))
            yield Output(when or When.LAST, guard, store)

    def _state(
        self, buffer: ir.Buffer, before: dict[Place, Any], during: dict[Place, Any]
    ) -> State:
        old, unset, is_sequence = self._old[buffer], self._unset[buffer], self._is_sequence(buffer)
        first = tirx.BufferLoad(buffer, self._at(buffer, -1))
        is_read = old in self._read_at_first([*during.values(), *(x.term for x in self._sums)])
        if not (is_read and self._exists(first)) or buffer in self._nest.own:
            first = tirx.const(0, ir.dtype_of(old))  # A right function never looks at it.
        start = before.get((buffer, When.FIRST if is_sequence else None), unset)
        kept = tirx.BufferLoad(buffer, self._indices[buffer]) if is_sequence else old
        update = during[buffer, When.EVERY if is_sequence else None]
        values = (ir.substitute(x, {unset: y}) for x, y in ((start, first), (update, kept)))
        return State(old, Var(f"{buffer.name}_new", old.ty), *values)

    def _read_at_first(self, values: list[ir.Expr]) -> set[Var]:
        def decided(node: ir.Expr) -> ir.Expr:
            parts = ir.choice_parts(node)
            test = parts and self._analyzer.simplify(parts[0])
            return parts[2 - int(test)] if parts and isinstance(test, tirx.IntImm) else node

        values = ir.substitute(values, {self._step.var: 0})
        return ir.variables(ir.rewrite(values, (Call, tirx.Select), decided))

    def _exists(self, load: TensorLoad) -> bool:
        pairs = zip(load.indices, ir.shape_of(load.source), strict=True)
        outside = (tirx.Or(x < 0, x >= ir.cast(ir.dtype_of(x), size)) for x, size in pairs)
        return not any(map(self._analyzer.can_prove, outside))

    def _check_memory(self, found: Recurrence) -> None:
        """Steps run in any order, so none may need what another replaces."""
        stepped = [x.update for x in found.states] + [x.term for x in found.sums]
        for when in When:
            roots = [x[1:] for x in found.stored(when)] + stepped * (when is When.EVERY)
            for load in (x for x in ir.loads(roots) if x.source in self._indices):
                is_own = self._is_sequence(load.source) or (
                    when is When.LAST and load.source not in self._in_body
                )
                if not (is_own and self._place(load.source, list(load.indices), when)):
                    raise Unreadable("it reads an element that another step replaces")
        if ir.variables(found.expressions) & self._nest.own:
            raise Unreadable("it reads a temporary that it may not have set")


def _unified(nest: Assignments, step: Var) -> dict[Var, Var]:
    """The axis of each other loop."""
    axis = {var: var for var in nest.extents if not var.same_as(step)}
    first: dict[tuple[ir.Buffer, int], Var] = {}
    for buffer, indices in (x for each in nest.all for x in each.accesses if x[0] in nest.written):
        for dimension, index in enumerate(indices):
            if len(loops := [x for x in ir.variables(index) if x in axis]) == 1:
                kept, gone = axis[first.setdefault((buffer, dimension), loops[0])], axis[loops[0]]
                if nest.extents[kept] != nest.extents[gone]:
                    raise Unreadable("its loops cover different parts of a buffer")
                axis = {var: kept if each.same_as(gone) else each for var, each in axis.items()}
    for each in nest.all:
        if len({axis.get(var, step) for var in each.loops}) != len(each.loops):
            raise Unreadable("two of its loops run along one dimension")
    return axis


def _check_distinct(indices: Sequence[Any], extents: dict[Var, int], step: Axis, ends: int) -> None:
    """Each index must be a row-major position, perhaps with gaps or backwards. `ends` more elements
    lie before and after those of the steps."""
    for index in indices:
        if (line := linear_form(index)) is None:
            raise Unreadable("it stores at computed indices")
        reach, digits = 0, [(x if x > 0 else -x, var) for var, x in line.items() if var in extents]
        for stride, var in sorted(digits, key=lambda pair: pair[0]):
            if not stride > reach:
                raise Unreadable("several iterations store to one element")
            reach += stride * (extents[var] - 1 + ends * var.same_as(step.var))


def _put(held: ir.Expr, path: Path, value: ir.Expr) -> ir.Expr:
    if not path:
        return value
    (test, holds), is_split = path[0], ir.is_choice(held) and ir.same(held.args[0], path[0][0])
    sides = list(held.args)[1:] if is_split else [held, held]
    sides[not holds] = _put(sides[not holds], path[1:], value)
    return choice(test, *sides)


def _where_set(value: ir.Expr, unset: Var) -> tuple[ir.Expr, ir.Expr]:
    """The condition under which something was stored, and what."""
    if unset not in ir.variables(value):
        return _TRUE, value
    if value.same_as(unset):
        return _FALSE, None
    test, *sides = value.args
    (if_taken, taken), (if_other, other) = (_where_set(side, unset) for side in sides)
    if other is None:
        return ir.every([test, if_taken]), taken
    if taken is None:
        return ir.every([tirx.Not(test), if_other]), other
    return choice(test, if_taken, if_other), choice(test, taken, other)
