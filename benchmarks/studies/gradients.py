"""Attention's gradients: a user's own beside FlexAttention, and HSTU's beside our causal one.

python -m benchmarks.studies.gradients [NAME ...] [--time-limit SECONDS]
"""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

import autosched
import autosched.torch
from autosched import workloads
from benchmarks.studies.arguments import names_and_time_limit
from benchmarks.suites import attention, attention_peers
from benchmarks.timing import DEVICE, Call, captured, time_in_turns

SHAPE = 4, 16, 2048, 128
Race = dict[str, Call]
"""Ours, and then its peer."""


def _random(shape: Sequence[int], count: int) -> list[Tensor]:
    return [torch.randn(*shape, device=DEVICE).bfloat16() for _ in range(count)]


def _require_near(got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for one, other in zip(got, expected, strict=True):
        difference = (one.float() - other.float()).norm() / other.float().norm()
        assert difference < 0.02, f"a gradient differs by {difference:.1%}"


def _both_passes(function: Callable, given: Sequence[Tensor], slope: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in given]
    return torch.autograd.grad(function(*leaves), leaves, slope)


def own_attention(window: int | None, cap: float | None, time_limit: float | None) -> Race:
    """Both passes of a function that spells its scores out."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores, at = q @ k.mT * q.shape[-1] ** -0.5, torch.arange(q.shape[2], device=q.device)
        if cap is not None:
            scores = cap * torch.tanh(scores / cap)
        if window is not None:
            scores = scores.masked_fill(~attention_peers.sees(at[:, None], at, window), -torch.inf)
        return scores.softmax(-1) @ v

    *given, slope = _random(SHAPE, 4)
    leaves = [each.clone().requires_grad_() for each in given]
    make = partial(autosched.torch.tune, time_limit=time_limit, compare=False)
    with tempfile.TemporaryDirectory() as log:
        ours = (make if time_limit else autosched.torch.build)(attend, *leaves, log=log)
    flex = attention_peers.flex(*given, window, cap)
    functions = {"ours": ours, "FlexAttention": partial(flex.func, **flex.keywords)}
    calls = {label: partial(_both_passes, x, given, slope) for label, x in functions.items()}
    _require_near(*(call() for call in calls.values()))
    return calls


def _kernel(func, time_limit: float | None, inputs: list | None = None) -> autosched.Kernel:
    with tempfile.TemporaryDirectory() as log:
        options = {"log": log, "deterministic": False}
        if time_limit:
            autosched.tune(func, DEVICE, time_limit=time_limit, inputs=inputs, **options)
        return autosched.build(func, DEVICE, **options)


def _causal_backward(time_limit: float | None) -> Call:
    batch, heads, length, size = SHAPE
    func = workloads.attention_backward(batch, heads, length, length, size, "bfloat16", causal=True)
    (*given, slope), results = _random(SHAPE, 4), _random(SHAPE, 3)
    attend = partial(functional.scaled_dot_product_attention, is_causal=True)
    future = torch.ones(length, length, dtype=torch.bool, device=DEVICE).triu(1)
    scores = (given[0].float() @ given[1].float().mT * size**-0.5).masked_fill(future, -torch.inf)
    saved = attend(*given).contiguous(), scores.logsumexp(-1)
    (call := partial(_kernel(func, time_limit), *given, *saved, slope, *results))()
    _require_near(results, _both_passes(attend, given, slope))
    return call


def _hstu_backward(time_limit: float | None) -> Call:
    (offsets, targets), longest = attention.jagged_batch(), attention.LONGEST
    shape = int(offsets[-1]), 4, SHAPE[-1]
    func = workloads.hstu_attention_backward(len(targets), shape[0], longest, *shape[1:])
    kernel = _kernel(func, time_limit, [None, None, None, offsets, targets])
    (*given, slope), results = _random(shape, 4), _random(shape, 3)
    integers = [torch.from_numpy(each).to(DEVICE) for each in (offsets, targets)]
    (call := partial(kernel, *given, *integers, slope, *results))()

    def attend(history: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at = torch.arange(q.shape[1], device=DEVICE)
        seen = attention_peers.hstu_sees(at, at.new_tensor(history))
        return functional.silu(q @ k.mT / q.shape[-1]) / longest * seen @ v

    for (start, end), last in zip(pairwise(offsets.tolist()), targets.tolist(), strict=True):
        own = [x[start:end].transpose(0, 1).float() for x in (*given, slope, *results)]
        _require_near(own[4:], _both_passes(partial(attend, end - start - last), own[:3], own[3]))
    return call


def hstu(time_limit: float | None) -> Race:
    return {"ours": _hstu_backward(time_limit), "our causal one": _causal_backward(time_limit)}


def _work_of_hstu() -> float:
    """Over the causal one's. Each pair that a mask lets through costs both the same."""
    own, causal = (attention.useful_flops(x, attention.arguments(x)) for x in ("hstu", "causal"))
    return own / causal


RACES: dict[str, Callable[[float | None], Race]] = {
    "window": partial(own_attention, attention.WINDOW, None),
    "softcap": partial(own_attention, None, attention.CAP),
    "hstu": hstu,
}


def main() -> None:
    options = names_and_time_limit(__doc__, RACES)
    warnings.filterwarnings("ignore", "The log")
    for name in options.names:
        _, peer = calls = RACES[name](options.time_limit)
        ours, theirs = time_in_turns(*(captured(call)[0].replay for call in calls.values()))
        ratio = theirs / ours * (_work_of_hstu() if name == "hstu" else 1)
        print(f"{name:10}ours {ours:.1f} µs; {peer} {theirs:.1f} µs; {ratio:.2f}×")


if __name__ == "__main__":
    main()
