"""Dropout as elementwise work. PyTorch's generator gives a seed, from which both passes draw the
same mask, so none is stored."""

from typing import Any

import torch
from torch import Tensor, fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.relax.extras import LAST_FACTOR, ROUNDS, bits_from
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import result_dtype, result_shape
from autosched.torch.rewriting import calls_of, replace, spliced

_ATEN = torch.ops.aten
_WORD = 1 << 32


@torch.library.custom_op("autosched::seeded_dropout", mutates_args=())
def _dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    bits = torch.arange(x.numel(), device=x.device).view(x.shape)
    for word, (factor, shift) in zip(seed, ROUNDS, strict=True):
        bits = (bits * factor + word) & (_WORD - 1)
        bits ^= bits >> shift
    is_kept = (bits * LAST_FACTOR) & (_WORD - 1) >= _least_kept(p)
    return torch.empty_like(x).copy_(torch.where(is_kept, x * (1 / (1 - p)), 0))


@_dropout.register_fake
def _result(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


DROPOUT = torch.ops.autosched.seeded_dropout.default


def _least_kept(p: float) -> int:
    return min(round(p * _WORD), _WORD - 1)


def seed_dropouts(graph: fx.Graph) -> None:
    """In a graph of both passes. The seeds are drawn first, so that they part no two regions."""
    for node in calls_of(graph, _ATEN.native_dropout.default):
        x, p, trains = node.args
        results = {user.args[1]: user for user in node.users}
        readers = list(results[1].users) if 1 in results else []
        is_private = all(each.target is _ATEN.native_dropout_backward.default for each in readers)
        is_plain = isinstance(p, float) and 0 < p < 1 and x.meta["val"].is_floating_point()
        if trains is False or not (is_private and is_plain):
            continue
        first = next(each for each in graph.nodes if each.op != "placeholder")
        seed = spliced(first, _seed_beside, x)
        for key in ("recompute", "ac_graph_id"):
            seed.meta.pop(key, None)
        for each in readers:
            replace(each, DROPOUT, each.args[0], seed, p)
        if 0 in results:
            replace(results[0], DROPOUT, x, seed, p)
        for each in (*node.users, node):
            graph.erase_node(each)


def _seed_beside(x: Tensor) -> Tensor:
    return torch.randint(-_WORD // 2, _WORD // 2, (2,), dtype=torch.int32, device=x.device)


def _converted(importer: GuardedImporter, node: fx.Node) -> Any:
    (x, seed, p), dtype = node.args, result_dtype(node)
    is_kept = importer.emit(bits_from, importer.env[seed], result_shape(node), _least_kept(p))
    wide = widened(dtype)
    scaled = relax.op.multiply(importer.cast(x, wide), importer.cast(1 / (1 - p), wide))
    return importer.emit(relax.op.where, is_kept, scaled, importer.cast(0, wide))


CONVERTERS: dict[str, Converter] = {DROPOUT.__name__: _converted}
