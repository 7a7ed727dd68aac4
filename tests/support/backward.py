"""The ready-made backward passes, each beside differences of its forward pass's NumPy answer."""

import numpy as np

import autosched
from autosched import workloads
from tests.support import chains
from tests.support.checking import unscheduled
from tests.support.programs import FLOAT, HALF

_SAMPLES, _STEP = 30, 1e-4


class Backward:
    def __init__(self, forward, func, with_lse=None):
        """`with_lse` is the forward function, if the backward one takes its results."""
        self._forward, self.func, self._with_lse = forward, func, with_lse

    def check(self, run):
        rng, (*given, out) = np.random.default_rng(1), self._forward.arguments()
        dy, saved = rng.standard_normal(out.shape).astype(HALF), []
        if self._with_lse:
            saved = [out.copy(), np.empty([*map(int, self._with_lse.params[-1].shape)], FLOAT)]
            unscheduled(self._with_lse)(*given, *saved)
        results = [np.zeros_like(each) for each in given[:3]]
        run(*given, *saved, dy, *results)
        exact = [x.astype("float64" if x.dtype.kind == "f" else "int64") for x in (*given, out)]
        for x, got in zip(exact, results, strict=False):
            places = rng.choice(x.size, _SAMPLES, replace=False)
            want = np.array([self._slope(exact, x, at, dy) for at in places])
            floor = 5e-3 * np.sqrt(np.mean(want**2))
            np.testing.assert_allclose(got.flat[places].astype("float64"), want, 5e-3, floor)

    def _slope(self, arrays, x, at, dy):
        old, sums = x.flat[at], []
        for step in (_STEP, -_STEP):
            x.flat[at] = old + step
            sums.append((self._forward.answer(*arrays) * dy).sum())
        x.flat[at] = old
        return (sums[0] - sums[1]) / (2 * _STEP)

    def schedule(self, target, **pins):
        (schedule,) = autosched.sample(self.func, target, 1, **{"fusion": "recomputed"} | pins)
        return schedule


def _attention(*sizes, lengths=None, **options):
    padded = options | {"padded": lengths is not None}
    return Backward(
        chains.attention(*sizes, lengths=lengths, **options),
        workloads.attention_backward(*sizes, **padded),
        workloads.attention(*sizes, lse=True, **padded),
    )


def _hstu(lengths, targets, longest, **options):
    sizes = len(lengths), sum(lengths) + 5, longest, 2, 32, HALF
    return Backward(
        chains.hstu(lengths, targets, longest, **options),
        workloads.hstu_attention_backward(*sizes, alpha=0.25, **options),
    )


BACKWARD = {
    "grouped": lambda: _attention(
        1, 4, 70, 90, 32, layout="bshd", kv_heads=2, value_size=16, causal=True, softcap=2.0
    ),
    "padded": lambda: _attention(2, 1, 80, 80, 16, lengths=[80, 61], window=30, bias=True),
    "hstu": lambda: _hstu([70, 0, 33], [4, 0, 1], 80, window=40, contextual=3),
}
