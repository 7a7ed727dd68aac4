"""Converters for running sums and products, sorts and top-k."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import arguments, result_dtype


def _scan(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node) -> Any:
    dtype = result_dtype(node)
    x = importer.cast(importer.cast(node.args[0], dtype), widened(dtype))
    return importer.emit(op, x, node.args[1]) if x.ty.ndim else x


def _sort(importer: GuardedImporter, node: fx.Node) -> Any:
    """A top-k is always in order, and equal elements keep theirs."""
    named = arguments(node)
    x, axis = importer.env[named["self"]], named["dim"]
    if not x.ty.ndim:
        return [x, importer.cast(0, "int64")]
    kept = named.get("k", named["self"].meta["val"].shape[axis])
    falls = named["largest"] if "k" in named else named["descending"]
    if not isinstance(kept, int) and "k" not in named:
        places = importer.emit(relax.op.argsort, x, axis, falls, "int64")
        return [importer.emit(relax.op.gather_elements, x, places, axis), places]
    both = importer.emit(relax.op.topk, x, kept, axis, "both", falls, "int64")
    return [importer.emit(relax.TupleGetItem, both, n) for n in range(2)]


CONVERTERS: dict[str, Converter] = {
    "cumsum.default": partial(_scan, relax.op.cumsum),
    "cumprod.default": partial(_scan, relax.op.cumprod),
    **dict.fromkeys(("sort.default", "sort.stable", "topk.default"), _sort),
}
