"""A stretch of Relax bindings as a graph."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.ir import Call, GenericConst, Var

from autosched.graph import Graph
from autosched.graph.nodes import widened
from autosched.graph.statistics import Moments
from autosched.relax.idioms import find_idiom
from autosched.relax.operators import Legalizer, extents_of, is_known, name_of, tensors_in
from autosched.relax.spellings import needs_64_bits, needs_numbers, own_translation
from autosched.tir import dtypes

_MOST_SEARCHED = 1 << 16
"""Elements of a constant that are looked at to see whether they are all the same."""


def can_translate(binding: Any, legalizer: Legalizer) -> bool:
    value = binding.value
    plain = Call | relax.Tuple | relax.TupleGetItem | Var | GenericConst
    if not (isinstance(binding, relax.VarBinding) and isinstance(value, plain)):
        return False
    tensors = list(tensors_in(value))
    if not all(is_known(each.ty) for each in (binding.var, *tensors)):
        return False
    if needs_numbers(value):
        return False
    if not isinstance(value, Call):
        return True
    if own_translation(value):
        return not needs_64_bits(value)
    is_flat = all(isinstance(each.ty, relax.TensorType) for each in tensors)
    return bool(name_of(value)) and is_flat and legalizer.definition(value) is not None


class Translation:
    def __init__(
        self, bindings: Sequence[Any], legalizer: Legalizer, is_gpu: bool, weights: Collection[Var]
    ) -> None:
        """`weights` are the variables from outside that stay the same from call to call."""
        self.graph, self.is_gpu = Graph(), is_gpu
        self._legalizer, self._weights = legalizer, set(weights)
        self.turned: Collection[Var] = ()
        """The convolutions that store their results channels-first."""
        self.moments: dict[tuple[Any, tuple[int, ...]], Moments] = {}
        self.exprs = {binding.var: binding.value for binding in bindings}
        self.values: dict[Any, Any] = {}
        """A value for a tensor, and a list for a tuple."""
        self.users: dict[Any, list[Var]] = defaultdict(list)
        for var, expr in self.exprs.items():
            tensors = list(tensors_in(expr))
            for each in tensors:
                self.users[each].append(var)
            self._weights.update([var] if all(map(self.is_weight, tensors)) else [])

    def is_weight(self, expr: Any) -> bool:
        return isinstance(expr, GenericConst) or expr in self._weights

    def __getitem__(self, expr: Any) -> Any:
        if isinstance(expr, relax.Tuple):
            return [self[each] for each in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self[expr.tuple_value][expr.index]
        if expr not in self.values:
            defined = self.exprs.get(expr)
            if defined is None:
                self.values[expr] = self._given(expr, expr.ty, self.is_weight(expr))
            else:
                is_call = isinstance(defined, Call)
                self.values[expr] = self._call(defined) if is_call else self[defined]
        return self.values[expr]

    def _given(self, expr: Any, kind: Any, is_weight: bool) -> Any:
        if isinstance(kind, relax.TupleType):
            fields = enumerate(kind.fields)
            return [self._given(relax.TupleGetItem(expr, n), x, is_weight) for n, x in fields]
        shape, dtype = extents_of(kind), str(kind.dtype.dtype)
        if isinstance(expr, GenericConst) and prod(shape) <= _MOST_SEARCHED:
            array = expr.value.numpy().astype(dtypes.as_numpy(widened(dtype))).ravel()
            if np.all(array == array[0]):
                number = tirx.const(array[0].item(), widened(dtype))
                return self.graph.compute("constant", shape, dtype, lambda *_: number)
        return self.graph.given(expr, shape, dtype, is_weight)

    def _call(self, call: Call) -> Any:
        if idiom := find_idiom(self, call):
            return idiom
        if own := own_translation(call):
            return own(self, call)
        definition, is_tuple = (
            self._legalizer.definition(call),
            isinstance(call.ty, relax.TupleType),
        )
        assert definition is not None
        kinds = [str(each.dtype.dtype) for each in (call.ty.fields if is_tuple else [call.ty])]
        results = definition.apply(self.graph, [self[each] for each in tensors_in(call)], kinds)
        return results if is_tuple else results[0]
