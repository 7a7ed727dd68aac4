"""Attention and HSTU attention, with a check of every element against float64."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tvm import tirx

from autosched.workloads import NAMED
from benchmarks import timing
from benchmarks.suites import attention_peers
from benchmarks.suites.case import Case

WINDOW, CAP, LONGEST = 512, 50.0, 2048
_LARGE_LOGITS = 30
"""Their standard deviation, at which a plain exp overflows float32."""


def problem(name: str) -> tuple[tirx.PrimFunc, list[np.ndarray | None] | None, dict[str, object]]:
    """The function, and the `inputs` and pins to tune it with."""
    if not _is_jagged(name):
        return NAMED[name](), None, {}
    func, (offsets, targets) = NAMED["hstu"](), jagged_batch()
    assert offsets[-1] == int(func.params[0].shape[0]), "the workload has another token count"
    return func, [None, None, None, offsets, targets], {"tma": False} if name != "hstu" else {}


def jagged_batch() -> tuple[np.ndarray, np.ndarray]:
    """Offsets and targets, from the generator whose stream NumPy promises to keep."""
    rng = np.random.RandomState(0)
    lengths, targets = rng.randint(256, LONGEST + 1, 128), rng.randint(1, 21, 128)
    return np.append(0, lengths.cumsum()).astype("int32"), targets.astype("int32")


def arguments(name: str, large_logits: bool = False) -> list[Tensor]:
    """Random inputs, and a poisoned output last."""
    func, given, _ = problem(name)
    dtype = getattr(torch, str(func.params[0].dtype))
    shape = [int(extent) for extent in func.params[0].shape]
    q, k, v = (torch.randn(shape, device=timing.DEVICE) for _ in range(3))
    if large_logits:
        q *= _LARGE_LOGITS * (shape[-1] ** 0.5 if _is_jagged(name) else 1)
    integers = [
        torch.from_numpy(each).to(timing.DEVICE) for each in given or () if each is not None
    ]
    out = torch.full(shape, torch.nan, dtype=dtype, device=timing.DEVICE)
    return [q.to(dtype), k.to(dtype), v.to(dtype), *integers, out]


def check(name: str, arguments: list[Tensor]) -> float:
    """That the output is right. Returns its worst error, as a share of what is allowed."""
    if _is_jagged(name):
        pieces = attention_peers.hstu_pieces(arguments, LONGEST)
    else:
        cap = CAP if name == "softcap" else None
        pieces = attention_peers.softmax_pieces(arguments, _seen(name, arguments[0]), cap)
    unit, worst = torch.finfo(arguments[-1].dtype).eps / 2, 0.0
    for number, (weights, values, got) in enumerate(pieces):
        if not got.numel():
            continue
        expected = weights @ values
        # The weights are rounded to 16 bits, and their errors add up like a random walk.
        walk = (weights.square() @ values.square()).sqrt()
        allowed = unit * (2 * expected.abs() + 6 * walk) + 1e-3 * expected.square().mean().sqrt()
        shares = ((got.double() - expected).abs() / allowed).nan_to_num(torch.inf)
        worst = max(worst, shares.max().item())
        if worst > 1:
            at = tuple(map(int, np.unravel_index(shares.argmax().item(), shares.shape)))
            raise AssertionError(
                f"{name}: in sequence {number}, {(shares > 1).sum().item()} elements are wrong. "
                f"(head, token, feature) = {at} is {got[at].item()}, not {expected[at].item()}."
            )
    return worst


def peers(name: str, arguments: list[Tensor]) -> dict[str, attention_peers.Call]:
    """Nothing is compiled until one is called."""
    q, k, v, *integers, _ = arguments
    if _is_jagged(name):
        return {"padded": attention_peers.padded_hstu(q, k, v, *integers, LONGEST)}
    window = {"window": WINDOW, "causal": q.shape[2]}.get(name)
    calls = {
        "FlexAttention": attention_peers.flex(q, k, v, window, CAP if name == "softcap" else None)
    }
    if name in ("attention", "causal"):
        return attention_peers.sdpa(q, k, v, causal=name == "causal") | calls
    return calls


def useful_flops(name: str, arguments: list[Tensor]) -> int:
    """Two products, for each pair that the mask lets through."""
    q = arguments[0]
    if not _is_jagged(name):
        return 4 * q[:, :, 0].numel() * int(_seen(name, q).sum())
    targets = arguments[4].long()
    history = arguments[3].long().diff() - targets
    pairs = history * (history + 1) // 2 + targets * (history + 1)
    return 4 * q[0].numel() * int(pairs.sum())


def checked(name: str, kernel: Callable[..., None]) -> list[Tensor]:
    for large_logits in (True, False):
        kernel(*(tensors := arguments(name, large_logits)))
        check(name, tensors)
    return tensors


def checked_peers(name: str, tensors: list[Tensor]) -> dict[str, attention_peers.Call]:
    calls = peers(name, tensors)
    for call in calls.values():
        # They round their scores too, so this only shows that they compute the same thing.
        difference = (call().float() - tensors[-1].float()).norm() / tensors[-1].float().norm()
        assert difference < 0.02, f"{name}: PyTorch's result differs by {difference:.1%}"
    return calls


def _is_jagged(name: str) -> bool:
    return name.startswith("hstu")


def _seen(name: str, q: Tensor) -> Tensor:
    at = torch.arange(q.shape[2], device=q.device)
    seen = attention_peers.sees(at[:, None], at, WINDOW if name == "window" else len(at))
    return seen if name in ("causal", "window") else torch.ones_like(seen)


def _case(name: str) -> Case:
    func, inputs, pins = problem(name)
    return Case(
        lambda: func,
        partial(checked, name),
        partial(checked_peers, name),
        options={"inputs": inputs, **pins},
        useful_flops=partial(useful_flops, name),
    )


_NAMES = "attention", "causal", "window", "softcap", "hstu", "hstu_no_tma"
CASES = {name: _case(name) for name in _NAMES}
