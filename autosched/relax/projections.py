"""Making one product of the linear layers that share an input, as Q's, K's and V's do."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.graph import Graph, Value, products
from autosched.graph.nodes import widened
from autosched.relax.operators import dtype_of, name_of, shape_of
from autosched.relax.spellings import ATTENTIONS, RESHAPES
from autosched.relax.translating import Translation
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

_FEW_ROWS = 64


class Projection(NamedTuple):
    call: Any
    bias: Any
    result: Var


def find_siblings(known: Translation) -> dict[Var, list[Projection]]:
    """By the variable of the first product of each family."""
    families: dict[Any, dict[Var, Projection]] = defaultdict(dict)
    for var, call in known.exprs.items():
        if name_of(call) != "matmul" or len(shape_of(call.args[1])) != 2:
            continue
        source, weight = call.args
        projection = _with_bias(known, var)
        is_folded = known.is_weight(weight) and _feeds_products(known, projection.result)
        if is_folded or _gains_from_one_launch(known, projection):
            while name_of(known.exprs.get(source)) in RESHAPES:
                source = known.exprs[source].args[0]
            key = (
                source,
                shape_of(call.args[0]),
                dtype_of(weight),
                dtype_of(call),
                known.is_weight(weight),
            )
            families[key][var] = projection
    return {next(iter(each)): list(each.values()) for each in families.values() if len(each) > 1}


def merge(known: Translation, family: Sequence[Projection]) -> None:
    """Each result becomes a slice, which its reader takes as it lies."""
    graph, first = known.graph, family[0].call
    dtype, widths = dtype_of(first), [shape_of(each.call)[-1] for each in family]
    zeros = graph.compute("zeros", [], dtype, lambda: tirx.const(0, widened(dtype)))
    weights = [graph.permute(known[each.call.args[1]], (1, 0)) for each in family]
    source, shape = known[first.args[0]], (*shape_of(first)[:-1], sum(widths))
    if known.is_weight(first.args[1]):
        weight = graph.permute(_joined(graph, weights, widths), (1, 0))
        whole = products.matmul(graph, source, weight, shape, dtype)
    else:
        whole = _product_in_pieces(graph, source, weights, shape, dtype)
    if any(each.bias is not None for each in family):
        parts = [zeros if each.bias is None else known[each.bias] for each in family]
        is_fixed, total = all(map(graph.is_fixed, parts)), whole
        bias = _joined(graph, parts, widths) if is_fixed else _end_to_end(parts, widths)
        whole = graph.compute("add", shape, dtype, lambda *at: total(*at) + bias(at[-1]))
    for each, start in zip(family, accumulate([0, *widths]), strict=False):
        known.values[each.result] = graph.compute(
            "slice", shape_of(each.call), dtype, lambda *at, n=start: whole(*at[:-1], at[-1] + n)
        )


def _with_bias(known: Translation, var: Var) -> Projection:
    users, call = known.users[var], known.exprs[var]
    if len(users) == 1 and name_of(added := known.exprs[users[0]]) == "add":
        bias = added.args[added.args[0].same_as(var)]
        is_early = known.is_weight(bias) or (
            _lies_ready(known, bias) and _has_few_rows(known, call)
        )
        if is_early and shape_of(bias) == shape_of(call)[-1:]:
            return Projection(call, bias, users[0])
    return Projection(call, None, var)


def _gains_from_one_launch(known: Translation, projection: Projection) -> bool:
    """With few rows, a launch takes as long as reading a weight does. A result that is cut into
    heads has little of an epilogue to lose."""
    call, width = projection.call, shape_of(projection.call)[-1]

    def is_cut(var: Var) -> bool:
        users = [known.exprs[user] for user in known.users[var]]
        if not users or any(name_of(each) not in RESHAPES for each in users):
            return False
        return all(shape_of(x)[-1:] != (width,) or is_cut(x) for x in known.users[var])

    is_ready = known.is_weight(call.args[1]) or _lies_ready(known, call.args[1])
    return is_ready and _has_few_rows(known, call) and is_cut(projection.result)


def _has_few_rows(known: Translation, call: Any) -> bool:
    rows = shape_of(call)[:-1]
    return known.is_gpu and not is_symbolic(*rows) and prod(rows) <= _FEW_ROWS


def _lies_ready(known: Translation, expr: Any) -> bool:
    """Whether it is a view of an input, and so is there before the first product of its family."""
    while name_of(known.exprs.get(expr)) in ("permute_dims", *RESHAPES):
        expr = known.exprs[expr].args[0]
    return isinstance(expr, Var) and expr not in known.exprs


def _product_in_pieces(
    graph: Graph, source: Value, weights: Sequence[Value], shape: Sequence[int], dtype: str
) -> Value:
    """Weights that may change are read where they lie."""
    source = source if isinstance(source.expr, TensorLoad) else graph.copy(source)
    narrow = (Value(x.axes, x.dtype, ir.cast(x.dtype, x.expr)) for x in weights)
    weight = _end_to_end(list(narrow), [each.shape[0] for each in weights])

    def term(*at: ir.Expr) -> ir.Expr:
        left = products.factor(source(*at[:-2], at[-1]), source.dtype, dtype)
        return left * ir.cast(widened(dtype), weight(*at[-2:]))

    return graph.compute("matmul", shape, dtype, term, products.summed(source.shape[-1]))


def _feeds_products(known: Translation, var: Var) -> bool:
    """If so, it has no epilogue to lose."""

    def passes_on(user: Var) -> bool:
        call = known.exprs[user]
        name = name_of(call)
        scales = name in ("multiply", "divide") and not shape_of(call.args[1])
        moves = name in RESHAPES or name in ("permute_dims", "broadcast_to")
        return name in ("matmul", *ATTENTIONS) or (
            (scales or moves) and _feeds_products(known, user)
        )

    return bool(known.users[var]) and all(map(passes_on, known.users[var]))


def _joined(graph: Graph, parts: Sequence[Value], lengths: Sequence[int]) -> Value:
    """Along the first axis."""
    model = max(parts, key=lambda part: len(part.shape))
    shape = sum(lengths), *model.shape[1:]
    return graph.compute("concat", shape, model.dtype, _end_to_end(parts, lengths), in_order=True)


def _end_to_end(parts: Sequence[Value], lengths: Sequence[int]) -> Callable[..., ir.Expr]:
    starts = list(accumulate([0, *lengths]))

    def element(index: ir.Expr, *rest: ir.Expr) -> ir.Expr:
        value = parts[0](index, *rest)
        for part, start in zip(parts[1:], starts[1:], strict=False):
            value = tirx.if_then_else(index < start, value, part(index - start, *rest))
        return value

    return element
