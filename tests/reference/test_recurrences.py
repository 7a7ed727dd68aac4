"""The check accepts a recurrence's steps in any grouping, and no slip in them."""

import numpy as np
import pytest
from tvm import te, topi

from autosched.analysis import accept
from autosched.reference import make_cases
from autosched.reference.nests import nests_of
from benchmarks.functions.recurrences import normalised_linear_attention, retention
from tests.support.recurrences import MATRICES, gated

pytestmark = pytest.mark.slow


def is_accepted(cases, kernel):
    with np.errstate(all="ignore"):
        results = (kernel(*case.arguments[:-1]) for case in cases)
        return all(
            bounds.first_miss(got.astype(bounds.low.dtype)) is None
            for case, got in zip(cases, results, strict=True)
            for bounds in case.bounds.values()
        )


def doubling(x, gate, skipped=0):
    """Every distance is composed in float32, but for one."""
    x, gate = x.copy(), gate.copy()
    for far in (1 << n for n in range(x.shape[1].bit_length()) if 1 << n != skipped):
        x[:, far:] += gate[:, far:] * x[:, :-far]
        gate[:, far:] = gate[:, far:] * gate[:, :-far]
    return x


def test_a_gated_scan_may_be_a_tree_but_not_forget_far_steps():
    cases = make_cases(accept(gated), 0)
    assert is_accepted(cases, doubling)
    assert not is_accepted(cases, lambda x, gate: doubling(x, gate, skipped=128))
    assert not is_accepted(cases, lambda x, gate: doubling(x, gate) * np.float32(1.0001))


def test_one_lost_term_shows_at_the_end_of_a_long_sum():
    x = te.placeholder((1, 300_000))
    cases = make_cases(accept(te.create_prim_func([x, topi.cumsum(x, 1)])), 0)
    assert is_accepted(cases, lambda x: doubling(x, np.ones_like(x)))
    assert is_accepted(cases, lambda x: x.cumsum(1))
    assert not is_accepted(cases, lambda x: (x * (np.arange(300_000) != 299_990)).cumsum(1))


def chunked(q, k, v, log_decay, slip=None):
    """In chunks of 32, with every factor rounded to bfloat16."""

    def rounded(x):
        return x.astype(q.dtype).astype("float32")

    results, state = [], np.zeros((q.shape[0], q.shape[2], v.shape[2]), "float32")
    for at in range(0, q.shape[1], 32):
        a, b, c, own = (x[:, at : at + 32].astype("float32") for x in (q, k, v, log_decay))
        sums = own.cumsum(1, "float64")[..., None]
        decays = np.exp(sums - sums.mT).astype("float32")
        if slip == "divides":
            decays = np.exp(sums).astype("float32") * np.exp(-sums.mT).astype("float32")
        weights = np.where(np.tri(32, k=-(slip == "diagonal")), a @ b.mT * decays, 0)
        since = sums - own[..., None] * (slip == "decay")
        results.append(rounded(weights) @ c + a @ rounded(state) * np.exp(since).astype("float32"))
        state *= np.exp(sums[:, -1:]).astype("float32") * (slip != "forgets")
        state += b.mT @ rounded(c * np.exp(sums[:, -1:] - sums))
    return np.concatenate(results, 1)


def test_chunks_may_round_their_factors_but_not_slip():
    cases = make_cases(accept(retention(2, 256, 16, 16)), 0)
    assert is_accepted(cases, chunked)
    for slip in ("divides", "diagonal", "decay", "forgets"):
        assert not is_accepted(cases, lambda *given, slip=slip: chunked(*given, slip)), slip
    exact = make_cases(accept(retention(2, 64, 16, 16, "float32")), 0)
    assert is_accepted(exact, chunked)
    assert not is_accepted(exact, lambda q, *rest: chunked(q.astype("float16"), *rest))


def test_a_loop_over_columns_inside_the_steps_is_shared_among_threads():
    (nest,) = nests_of(func := accept(normalised_linear_attention(2, 64, 8, 24)))
    assert ([spread.extent for spread in nest.spreads], nest.steps) == ([24], 64 * 8)
    cases, answer = make_cases(func, 0), MATRICES["normalised"].answer
    assert all(case.checked == 1 for case in cases)
    assert is_accepted(cases, lambda *given: answer(*(x.astype("float64") for x in given)))
    assert not is_accepted(cases, lambda q, k, v: answer(q.astype("float64"), 0.0 * k, v))
