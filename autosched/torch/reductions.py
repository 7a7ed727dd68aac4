"""Converters for reductions, norms and pooling."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from torch import fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.relax.operators import dtype_of
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import arguments, result_dtype, result_shape, sides_of, used_results


def _over(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node, x: Any) -> Any:
    """No axes mean all of them."""
    named = arguments(node)
    axes = None if named.get("dim") == [] or not x.ty.ndim else named.get("dim")
    return importer.emit(op, x, axes, bool(named.get("keepdim")))


def _in_result_dtype(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node) -> Any:
    return _over(op, importer, node, _countable(importer, node.args[0], result_dtype(node)))


def _countable(importer: GuardedImporter, operand: Any, dtype: str) -> Any:
    return importer.cast(importer.cast(operand, dtype), "int32" if dtype == "bool" else dtype)


def _any(importer: GuardedImporter, node: fx.Node) -> Any:
    truths = _countable(importer, node.args[0], "bool")
    is_kept = arguments(node).get("dim") == []
    return importer.cast(truths if is_kept else _over(relax.op.max, importer, node, truths), "bool")


def _position(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node) -> Any:
    x = _countable(importer, node.args[0], dtype_of(importer.env[node.args[0]]))
    if not x.ty.ndim:
        return importer.cast(0, "int64")
    return importer.cast(_over(op, importer, node, x), "int64")


def _extreme(name: str, importer: GuardedImporter, node: fx.Node) -> Any:
    value = _in_result_dtype(getattr(relax.op, name), importer, node)
    return [value, _position(getattr(relax.op, f"arg{name}"), importer, node)]


def _variance(importer: GuardedImporter, node: fx.Node) -> Any:
    """And the mean, if it is asked for."""
    named, wide = arguments(node), widened(result_dtype(node))
    x, results = importer.cast(named["self"], wide), node.meta["val"]
    is_pair = isinstance(results, list | tuple)
    count = named["self"].meta["val"].numel() // max(
        1, (results[0] if is_pair else results).numel()
    )
    freedom = count - (1 if named["correction"] is None else named["correction"])
    variance = _over(relax.op.variance, importer, node, x)
    if freedom != count:
        gain = importer.cast(count / freedom if freedom > 0 else inf, wide)
        variance = importer.emit(relax.op.multiply, variance, gain)
    return [variance, _over(relax.op.mean, importer, node, x)] if is_pair else variance


def _softmax(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node) -> Any:
    x = importer.cast(node.args[0], result_dtype(node))
    if x.ty.ndim:
        return importer.emit(op, x, node.args[1])
    return importer.emit(relax.op.reshape, op(relax.op.reshape(x, [1]), 0), [])


def _shifted(importer: GuardedImporter, node: fx.Node) -> tuple[Any, Any, Any]:
    """Each row's maximum, its exponentials, and their sum. The maximum is never minus infinity."""
    x = importer.cast(node.args[0], widened(result_dtype(node)))
    axes = node.args[1] if x.ty.ndim and node.args[1] != [] else None
    top = importer.emit(relax.op.max, x, axes, True)
    powers = importer.emit(relax.op.exp, x - top)
    return top, powers, importer.emit(relax.op.sum, powers, axes, True)


def _safe_softmax(importer: GuardedImporter, node: fx.Node) -> Any:
    """A row of nothing but minus infinity gives zeros. Any other has a sum of at least 1."""
    _, powers, total = _shifted(importer, node)
    least = importer.cast(1e-30, dtype_of(total))
    return importer.emit(relax.op.divide, powers, relax.op.maximum(total, least))


def _log_sum_exp(importer: GuardedImporter, node: fx.Node) -> Any:
    top, _, total = _shifted(importer, node)
    is_infinite = relax.op.equal(top, importer.cast(inf, dtype_of(top)))
    value = relax.op.where(is_infinite, top, relax.op.log(total) + top)
    return importer.emit(relax.op.reshape, value, result_shape(node))


def _gain_and_shift(
    importer: GuardedImporter, node: fx.Node, shape: list[int], dtype: str
) -> list[Any]:
    named = arguments(node)
    if used_results(node) - {0}:
        raise NotImplementedError("its mean and its deviation are not supported")
    return [
        importer.emit(relax.op.full, shape, importer.cast(usual, dtype))
        if named[name] is None
        else importer.cast(named[name], dtype)
        for name, usual in (("weight", 1.0), ("bias", 0.0))
    ]


def _layer_norm(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    x, shape = importer.env[named["input"]], list(named["normalized_shape"])
    weights, axes = _gain_and_shift(importer, node, shape, dtype_of(x)), list(range(-len(shape), 0))
    return [importer.emit(relax.op.nn.layer_norm, x, *weights, axes, named["eps"])]


def _group_norm(importer: GuardedImporter, node: fx.Node) -> Any:
    """TVM's takes no bfloat16."""
    named, dtype = arguments(node), result_dtype(node).replace("bfloat16", "float32")
    given = importer.cast(named["input"], dtype)
    weights = _gain_and_shift(importer, node, [named["C"]], dtype)
    x = importer.emit(relax.op.reshape, given, [named["N"], named["C"], -1])
    result = importer.emit(
        relax.op.nn.group_norm, x, *weights, named["group"], 1, [2], named["eps"]
    )
    return [importer.emit(relax.op.reshape, result, importer.shape_of(given))]


def _batch_norm(importer: GuardedImporter, node: fx.Node) -> Any:
    """In inference. Statistics may be float32 beside a smaller input, which is then widened."""
    named, dtype = arguments(node), result_dtype(node)
    names = "weight", "bias", "running_mean", "running_var"
    given = [named[name] and importer.env[named[name]] for name in names]
    dtype = dtype if all(dtype_of(x) == dtype for x in given if x is not None) else widened(dtype)
    unused = importer.cast(named["running_mean"], dtype)
    operands = (unused if each is None else importer.cast(each, dtype) for each in given)
    options = {"scale": given[0] is not None, "center": given[1] is not None, "training": False}
    x = importer.cast(named["input"], dtype)
    results = importer.emit(relax.op.nn.batch_norm, x, *operands, 1, named["eps"], **options)
    return [importer.emit(relax.TupleGetItem, results, 0)]


def _pool(kind: str, sides: int, importer: GuardedImporter, node: fx.Node) -> Any:
    named, op = arguments(node), getattr(relax.op.nn, f"{kind}_pool{sides}d")
    size, stride, padding, dilation = sides_of(named, sides)
    options = {"ceil_mode": named["ceil_mode"], "count_include_pad": False}
    if kind == "avg":
        options["count_include_pad"] = named["count_include_pad"]
    elif named["ceil_mode"] and all(isinstance(n, int) for n in node.meta["val"][0].shape):
        # TVM may count one more window, which would start in the padding.
        given, counts = named["self"].meta["val"].shape[-sides:], node.meta["val"][0].shape[-sides:]
        parts = zip(counts, stride, size, dilation, given, padding, strict=True)
        after = [max(0, (n - 1) * s + (k - 1) * d + 1 - x - p) for n, s, k, d, x, p in parts]
        padding, options["ceil_mode"] = [*padding, *after], False
    x = importer.env[named["self"]]
    batch = list(range(sides + 2 - x.ty.ndim))
    x = importer.emit(relax.op.expand_dims, x, batch) if batch else x
    result = importer.emit(op, x, size, stride, padding, dilation, **options)
    result = importer.emit(relax.op.squeeze, result, batch) if batch else result
    return [result] if kind == "max" else result


CONVERTERS: dict[str, Converter] = {
    **{
        name: partial(_in_result_dtype, getattr(relax.op, op))
        for op, names in {
            "sum": "sum.dim_IntList",
            "mean": "mean.dim mean.default",
            "prod": "prod.default prod.dim_int",
            "max": "amax.default max.default",
            "min": "amin.default min.default",
        }.items()
        for name in names.split()
    },
    **dict.fromkeys(("any.default", "any.dim", "any.dims"), _any),
    **dict.fromkeys(("var.correction", "var_mean.correction"), _variance),
    **{f"{name}.dim": partial(_extreme, name) for name in ("min", "max")},
    **{f"max_pool{n}d_with_indices.default": partial(_pool, "max", n) for n in (2, 3)},
    **{f"avg_pool{n}d.default": partial(_pool, "avg", n) for n in (2, 3)},
    "argmin.default": partial(_position, relax.op.argmin),
    "argmax.default": partial(_position, relax.op.argmax),
    "_softmax.default": partial(_softmax, relax.op.nn.softmax),
    "_log_softmax.default": partial(_softmax, relax.op.nn.log_softmax),
    "_safe_softmax.default": _safe_softmax,
    "logsumexp.default": _log_sum_exp,
    "native_layer_norm.default": _layer_norm,
    "native_group_norm.default": _group_norm,
    "_native_batch_norm_legit_no_training.default": _batch_norm,
}
