"""A function's work: the terms that its masks let through, and the bytes that it touches."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from autosched.analysis.contraction import find_factors, summed_term
from autosched.analysis.masks import find_masks, find_needs
from autosched.analysis.program import Program
from autosched.analysis.stage import Stage
from autosched.tir import dtypes, ir

_MOST_POINTS, _MOST_NODES = 1 << 18, 2000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.FloorDiv: np.floor_divide, tirx.FloorMod: np.mod, tirx.Min: np.minimum,
    tirx.Max: np.maximum, tirx.And: np.logical_and, tirx.Or: np.logical_or,
    tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le,
    tirx.GT: operator.gt, tirx.GE: operator.ge,
}  # fmt: skip


class Work(NamedTuple):
    flops: int
    """Of the products."""
    bytes: int
    """Of the arguments, each element once."""
    is_bound: bool = False
    """Whether these are upper bounds, since a mask depends on integers that were not given."""


def count_work(program: Program, inputs: Mapping[int, Any] | None = None) -> Work:
    """`inputs` has the values of some arguments, by position."""
    given = {program.func.params[n]: value for n, value in (inputs or {}).items()}
    counter = _Counter(program, given)
    flops, moved = counter.flops(), counter.bytes()
    return Work(round(flops), round(moved), counter.is_bound)


class _Unknown(Exception):
    pass


class _Counter:
    def __init__(self, program: Program, given: Mapping[Var, Any]) -> None:
        self._program, self._given, self.is_bound = program, given, False
        self._live = cache(self._find_live)

    def flops(self) -> float:
        products = filter(find_factors, self._program.stages)
        return sum(2 * x.iterations * self._share(self._live(x), x) for x in products)

    def bytes(self) -> float:
        touched: dict[ir.Buffer, float] = defaultdict(float)
        for stage in self._program.stages:
            for buffer, elements in self._touched(stage):
                touched[buffer] += elements
        return sum(
            min(ir.bytes_of(buffer), count * dtypes.size(ir.element_type(buffer)))
            for buffer, count in touched.items()
        )

    def _touched(self, written: Stage) -> Iterator[tuple[ir.Buffer, float]]:
        """At most so many elements of each argument, for each access."""
        stage = _regular(written)
        for buffer in filter(self._program.is_argument, written.reads | written.writes):
            accesses = [x.indices for x in ir.loads(stage.stores) if x.source.same_as(buffer)]
            accesses += [x.indices for x in stage.stores if x.buffer.same_as(buffer)]
            if not accesses:
                yield buffer, prod(ir.shape_of(buffer))
            for indices in accesses:
                used = {x.var: x.extent for x in stage.axes if x.var in ir.variables(indices)}
                others = {x.var for x in stage.axes if x.var not in used and x.extent != 1}
                tests = [x for x in self._live(written) if others.isdisjoint(ir.variables(x))]
                places = prod(-(-n // _divisor(var, indices)) for var, n in used.items())
                is_stored = not written.guarded and buffer in stage.writes
                yield buffer, places * self._share([] if is_stored else tests, stage)

    def _find_live(self, stage: Stage) -> list[ir.Expr]:
        """The conditions without which an iteration adds zero, or gives what nobody reads."""
        tests = ir.conjuncts(stage.guarded.condition) if stage.guarded else []
        if (term := summed_term(stage)) is not None:
            masks = find_masks([self._inlined(term)], underflows=True)
            tests += (x for each, live in masks for x in _conjuncts(each, live))
        buffer = next(iter(stage.writes), None)
        if stage.irregular or self._program.is_argument(buffer):
            return tests
        readers = (x for x in self._program.readers[buffer] if x is not stage)
        first, *others = [each for x in readers for each in self._wanted(stage, x)] or [[]]
        return tests + [x for x in first if all(any(ir.same(x, y) for y in z) for z in others)]

    def _wanted(self, stage: Stage, reader: Stage) -> Iterator[list[ir.Expr]]:
        """For each of its loads, when a reader needs an element, in the axes of the `stage`."""
        buffer, values = stage.store.buffer, [x.value for x in _regular(reader).stores]
        if not values or self._program.position[reader] < self._program.position[stage]:
            yield []
            return
        needs = [x for each in find_needs(values, [buffer]) for x in ir.conjuncts(each)]
        axes = _regular(reader).axes
        for load in (x for x in ir.loads(_regular(reader).stores) if x.source.same_as(buffer)):
            pairs = zip(ir.with_plain_indices(load).indices, stage.store.indices, strict=True)
            own = {x.var: 0 for x in axes if x.extent == 1}
            own |= {index: mine for index, mine in pairs if isinstance(index, Var)}
            others = {x.var for x in axes} - own.keys()
            usable = (x for x in needs + self._live(reader) if others.isdisjoint(ir.variables(x)))
            yield [ir.substitute(x, own) for x in usable]

    def _inlined(self, expr: ir.Expr) -> ir.Expr:
        """With the elementwise stages that it reads spelled out, since a mask may lie in one."""

        def definition(load: TensorLoad) -> ir.Expr:
            writers = self._program.writers[load.source]
            if len(writers) != 1 or not self._program.is_definition(writers[0]):
                return load
            store = writers[0].store
            return ir.substitute(store.value, dict(zip(store.indices, load.indices, strict=True)))

        while len(ir.find(expr, Expr)) < _MOST_NODES:
            if ir.same(expr, deeper := ir.rewrite(expr, TensorLoad, definition)):
                break
            expr = deeper
        return expr

    def _share(self, tests: Sequence[ir.Expr], stage: Stage) -> float:
        """Of its iterations, those that pass. No kernel skips work for a float's value."""
        tests = [x for x in tests if not any(dtypes.is_float(ir.dtype_of(y)) for y in ir.loads(x))]
        used = [x for x in _regular(stage).axes if x.var in ir.variables(tests)]
        points = dict(zip((x.var for x in used), _points([x.extent for x in used]), strict=True))
        passing = np.ones((), bool)
        for test in tests:
            try:
                with np.errstate(all="ignore"):
                    passing = passing & _value(test, {**self._given, **points})
            except _Unknown:
                self.is_bound = True
        return float(passing.mean())


def _regular(stage: Stage) -> Stage:
    return stage.guarded.stage if stage.guarded else stage


def _conjuncts(condition: ir.Expr, holds: bool) -> list[ir.Expr]:
    return ir.conjuncts(condition) if holds else [tirx.Not(condition)]


def _divisor(var: Var, indices: Sequence[ir.Expr]) -> int:
    """How many of its values share an element, as grouped heads do."""
    quotients = (x for x in ir.find(indices, tirx.FloorDiv) if x.a.same_as(var))
    divided = next((x for x in quotients if isinstance(x.b, tirx.IntImm) and x.b.value > 0), None)
    if divided is None:
        return 1
    rest = ir.rewrite(list(indices), tirx.FloorDiv, lambda x: x.b if ir.same(x, divided) else x)
    return 1 if var in ir.variables(rest) else int(divided.b.value)


def _points(extents: Sequence[int]) -> Sequence[Any]:
    """A whole grid; or of a large one, an even sample along irrational slopes."""
    if prod(extents) <= _MOST_POINTS:
        return np.indices(extents, sparse=True)
    slopes = 2 ** (np.arange(1, len(extents) + 1) / (len(extents) + 1))
    counts = np.arange(_MOST_POINTS) + 0.5
    return [(counts * x % 1 * n).astype("int64") for x, n in zip(slopes, extents, strict=True)]


def _value(expr: ir.Expr, values: Mapping[Var, Any]) -> Any:
    """Of an integer expression, at every point."""
    if isinstance(expr, tirx.IntImm):
        return np.int64(expr.value) if ir.dtype_of(expr) != "bool" else np.bool_(expr.value)
    if isinstance(expr, Var) and expr in values:
        return values[expr]
    if isinstance(expr, TensorLoad) and expr.source in values:
        array = values[expr.source]
        at = zip(expr.indices, array.shape, strict=True)
        return array[tuple(np.clip(_value(x, values), 0, n - 1) for x, n in at)]
    if isinstance(expr, tirx.Cast):
        return np.asarray(_value(expr.value, values)).astype(dtypes.as_numpy(ir.dtype_of(expr)))
    if isinstance(expr, tirx.Not):
        return np.logical_not(_value(expr.a, values))
    if type(expr) in _OPERATORS:
        return _OPERATORS[type(expr)](_value(expr.a, values), _value(expr.b, values))
    if parts := ir.choice_parts(expr):
        return np.where(*(_value(x, values) for x in parts))
    raise _Unknown
