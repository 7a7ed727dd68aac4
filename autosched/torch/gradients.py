"""Converters for attention in training: the forward pass with its log-sum-exp, and the backward
pass as three chains, each of which computes the scores that it needs."""

from typing import Any

import torch
from torch import Tensor, fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.relax.extras import in_order
from autosched.relax.operators import dtype_of, shape_of
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import ATTENTIONS, arguments, dtype_name, name_of, used_results
from autosched.torch.rewriting import spliced

WIDEST = 256
"""Of a chain's first products, and of its result."""
_LARGEST_HEAD = 128
"""Beyond it, the tiles of two first products leave too little shared memory for a pipeline."""
_WIDE = "float32"
_BACKWARD = {f"{name}_backward.default" for name in ATTENTIONS if name.startswith("_")}


def has_chains(example: Tensor) -> bool:
    """Whether those of several first products can be had for its dtype and device."""
    return _is_on_gpu(example) and example.dtype in (torch.float16, torch.bfloat16)


def _is_on_gpu(example: Tensor) -> bool:
    return bool(example.is_cuda)


def save_less_of_attention(graph: fx.Graph) -> None:
    """In a graph of both passes. Without dropout, the backward pass needs only the output and the
    log-sum-exp of the forward one. So either can be ours, and the other PyTorch's."""
    for node in [x for x in graph.nodes if name_of(x) in _BACKWARD and not _refusal(x)]:
        for n, each in enumerate(node.target._schema.arguments[: len(node.args)]):
            if each.name.startswith(("philox", "cum_seq")):
                node.update_arg(n, None)
            elif each.name == "out" and (copy := _copy_by_token(node.args[n])):
                node.update_arg(n, spliced(node, torch.transpose, copy, 1, 2))


def _copy_by_token(out: fx.Node) -> fx.Node | None:
    """The next layer saves that anyway."""
    turned = (x for x in out.users if name_of(x) == "transpose.int" and x.args[1:] == (1, 2))
    return next((x for each in turned for x in each.users if name_of(x) == "clone.default"), None)


def _refusal(node: fx.Node) -> str | None:
    named = arguments(node)
    query, key, value = (named[each].meta["val"] for each in ("query", "key", "value"))
    if not has_chains(query):
        return "attention is trained in chains only on a GPU, and in 16 bits"
    if named.get("attn_mask") or named.get("attn_bias") or named["dropout_p"]:
        return "PyTorch trains attention faster with a mask in memory, or with dropout"
    if query.ndim != 4 or max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"attention is trained in chains only with heads of up to {_LARGEST_HEAD}"
    lines_up_ends = "flash" in name_of(node) and "for_cpu" not in name_of(node)
    if lines_up_ends and named["is_causal"] and query.shape[-2] != key.shape[-2]:
        return "causal flash attention must be square"
    return None


class _Attention:
    """Its tensors are [batch, key head, sharer, token, feature]."""

    def __init__(self, importer: GuardedImporter, node: fx.Node) -> None:
        if reason := _refusal(node):
            raise NotImplementedError(reason)
        self._importer, self._named = importer, (named := arguments(node))
        query, key = (named[each].meta["val"] for each in ("query", "key"))
        self._groups, self._dtype = list(key.shape[:2]), dtype_name(query.dtype)
        self._lengths = query.shape[2], key.shape[2]
        scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
        self.scale = importer.cast(scale, _WIDE)
        self.q, self.k, self.v = map(self.given, ("query", "key", "value"))

    def given(self, name: str) -> Any:
        x = self._importer.env[self._named[name]]
        return self._importer.emit(relax.op.reshape, x, [*self._groups, -1, *shape_of(x)[2:]])

    def by_row(self, name: str) -> Any:
        """Some of PyTorch's kernels pad a log-sum-exp, and some give it a last axis."""
        emit, x = self._importer.emit, self._importer.env[self._named[name]]
        x = emit(relax.op.reshape, x, [*self._groups, -1, shape_of(x)[2], 1])
        return emit(relax.op.strided_slice, x, [3], [0], [self._lengths[0]])

    def product(self, a: Any, b: Any) -> Any:
        factors = (
            self._importer.cast(self._importer.block_builder.emit(x), self._dtype) for x in (a, b)
        )
        return self._importer.emit(relax.op.matmul, *factors, out_dtype=_WIDE)

    def scores(self) -> Any:
        return self.product(self.q, _turned(self.k)) * self.scale

    def masked(self, x: Any, hidden: float) -> Any:
        if not self._named["is_causal"]:
            return x
        query, key = (self._importer.emit(relax.op.arange, 0, n, 1, "int64") for n in self._lengths)
        is_seen = key <= relax.op.expand_dims(query, 1)
        return relax.op.where(is_seen, x, self._importer.cast(hidden, _WIDE))

    def as_result(self, x: Any, example: Tensor) -> Any:
        return self._importer.emit(relax.op.reshape, x, list(example.shape))


def _turned(x: Any) -> Any:
    return relax.op.permute_dims(x, [0, 1, 2, 4, 3])


def with_log_sum_exp(importer: GuardedImporter, node: fx.Node) -> Any:
    op, emit, own = relax.op, importer.emit, _Attention(importer, node)
    if used_results(node) - {0, 1}:
        raise NotImplementedError("only its output and its log-sum-exp are supported")
    scores = importer.block_builder.emit(own.masked(own.scores(), torch.finfo(torch.float32).min))
    top = emit(op.max, scores, -1, True)
    powers = emit(op.exp, scores - top)
    total = emit(op.sum, powers, -1, True)
    lse, (out_example, lse_example) = emit(op.add, op.log(total), top), node.meta["val"][:2]
    out = own.as_result(own.product(powers / total, own.v), out_example)
    if padding := lse_example.shape[2] - out_example.shape[2]:
        lse = emit(op.nn.pad, lse, [*[0] * 7, padding, 0, 0], "constant", float("inf"))
    return [out, own.as_result(lse, lse_example)]


def _backward(importer: GuardedImporter, node: fx.Node) -> Any:
    op, own = relax.op, _Attention(importer, node)
    dy, y = own.given(node.target._schema.arguments[0].name), own.given("out")
    lse, mean = own.by_row("logsumexp"), _summed_by_row(importer, dy, y)

    def weights() -> Any:
        return own.masked(op.exp(own.scores() - lse), 0.0)

    def of_scores() -> Any:
        return weights() * (own.product(dy, _turned(own.v)) - mean)

    def shared(x: Any) -> Any:
        """Each head's part is rounded, as in PyTorch, since it goes through memory."""
        if shape_of(own.q)[2] == 1:
            return x
        return op.sum(op.astype(x, dtype_name(node.meta["val"][1].dtype)), 2)

    dq = own.product(of_scores(), own.k) * own.scale
    dq = own.as_result(dq, node.meta["val"][0])
    dk = shared(own.product(_turned(of_scores()), own.q) * own.scale)
    dk = own.as_result(dk, node.meta["val"][1])
    dv = shared(own.product(_turned(weights()), dy))
    return [dq, dk, own.as_result(dv, node.meta["val"][2])]


@torch.library.custom_op("autosched::row_products", mutates_args=())
def row_products(a: Tensor, b: Tensor) -> Tensor:
    """Side by side in memory, as a chain over the queries wants them."""
    return (a.to(torch.promote_types(a.dtype, torch.float32)) * b).sum(-1, True).contiguous()


@row_products.register_fake
def _one_for_each_row(a: Tensor, _: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], 1, dtype=torch.promote_types(a.dtype, torch.float32))


def _summed_by_row(importer: GuardedImporter, *factors: Any) -> Any:
    a, b = (importer.cast(each, widened(dtype_of(each))) for each in factors)
    return importer.emit(in_order, importer.emit(relax.op.sum, a * b, -1, True))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BACKWARD, _backward),
    "row_products.default": lambda x, node: _summed_by_row(x, *x.retrieve_args(node)),
}
