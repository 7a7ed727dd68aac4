"""NumPy models of what a fused attention kernel computes, and of faults that it might have."""

from itertools import pairwise

import numpy as np

TILE = 64
_ONE, _LOG2_E = np.float32(1), np.float32(np.log2(np.e))
_LOWEST = np.finfo("float32").min


def online_attention(
    arguments,
    fault=None,
    *,
    layout="bhsd",
    scale=None,
    softcap=None,
    bias=False,
    causal=False,
    window=None,
    padded=False,
    **_,
):
    q, k, v = (each.astype("float32") for each in arguments[:3])
    if layout == "bshd":
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    k, v = (each.repeat(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * np.float32(scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (1 - 2 * (_ONE / (1 + _exp(2 * scores / softcap))))
    if bias:
        scores += arguments[3].astype("float32")
    queries, keys = scores.shape[2:]
    i, j = np.arange(queries)[:, None] + keys - queries, np.arange(keys)
    slip = fault == "mask off by one"
    seen = j <= i + (slip and window is None) if causal else True
    seen = seen if window is None else seen & (abs(i - j) <= window + slip)
    seen = seen & (j < arguments[-2][:, None, None, None] + slip) if padded else seen
    scores = np.where(seen, scores, _LOWEST)

    top = np.full((*scores.shape[:3], 1), _LOWEST)
    total, mixed = np.zeros_like(top), np.float32(0)
    for start in range(0, keys, TILE):
        if fault == "dropped tile" and start == TILE:
            continue
        tile = scores[..., start : start + TILE]
        grown = np.maximum(top, tile.max(-1, keepdims=True))
        weights, rescale, top = _exp(tile - grown), _exp(top - grown), grown
        total = total * rescale + weights.sum(-1, keepdims=True)
        mixed = mixed if fault == "missed rescale" and start == TILE else mixed * rescale
        mixed = mixed + _rounded(weights, arguments[0]) @ v[:, :, start : start + TILE]
    out = (mixed * (_ONE / total)).astype(arguments[-1].dtype)
    return out.swapaxes(1, 2) if layout == "bshd" else out


def jagged_attention(arguments, longest, fault=None):
    *tokens, offsets, targets, out = arguments
    out = out.copy()
    for (start, end), last in zip(pairwise(offsets), targets, strict=True):
        q, k, v = (each[start:end].swapaxes(0, 1).astype("float32") for each in tokens)
        at = np.arange(end - start)
        position = np.minimum(at, end - start - last + (fault == "mask off by one"))
        seen = (position[:, None] > position) | (at[:, None] == at)
        if fault == "dropped tile":
            seen[:, TILE : 2 * TILE] = False
        x = q @ k.mT / q.shape[-1]
        weights = np.where(seen, x * (_ONE / (1 + _exp(-x))) * (_ONE / longest), 0)
        out[start:end] = (_rounded(weights, out) @ v).swapaxes(0, 1)
    return out


def _exp(x):
    """As far off as the hardware's may be."""
    noise = np.random.default_rng(0).choice(np.float32([-1, 1]), x.shape) * 2.0**-22
    with np.errstate(over="ignore"):
        return np.exp2(x * _LOG2_E) * (1 + noise)


def _rounded(weights, like):
    return weights.astype(like.dtype).astype("float32")
