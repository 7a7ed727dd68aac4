"""Loops that carry state, in many spellings, each with its answer in NumPy."""

from typing import NamedTuple

import numpy as np
from tvm import te, topi
from tvm.script import tirx as T

from autosched.tir import dtypes, ir
from benchmarks.functions import recurrences

F, B, H, INT = "float32", "bfloat16", "float16", "int32"


class Case(NamedTuple):
    func: object
    answer: object
    """From the leading arguments, in float64, to the trailing ones."""
    draws: str
    """For each leading one: normal, gates, logs of mild or strong decay, flags, whole numbers."""
    error: float = 2e-6
    """The most, in the mean square."""

    def arguments(self):
        rng, arrays = np.random.default_rng(0), []
        draws = {
            "n": rng.standard_normal,
            "g": lambda shape: 1 - rng.random(shape) ** 4,
            "m": lambda shape: -0.1 * rng.random(shape),
            "s": lambda shape: np.where(
                rng.random(shape) < 0.05, -np.inf, -(rng.random(shape) ** 6) * 90
            ),
            "f": lambda shape: rng.random(shape) < 0.02,
            "w": lambda shape: rng.integers(-100, 100, shape),
            " ": lambda shape: np.full(shape, 77),
        }
        for param, kind in zip(
            self.func.params, self.draws.ljust(len(self.func.params)), strict=True
        ):
            arrays.append(draws[kind](ir.shape_of(param)).astype(dtypes.as_numpy(str(param.dtype))))
        return arrays

    def check(self, run):
        arrays = self.arguments()
        wanted = self.answer(*(each.astype("float64") for each in arrays[: len(self.draws)]))
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        run(*arrays)
        for got, want in zip(arrays[-len(wanted) :], wanted, strict=True):
            error = np.linalg.norm(got.astype("float64") - want)
            assert error <= self.error * np.linalg.norm(want)


def stepped(update, start, *sequences):
    """The states after each step along the first axis."""
    states = []
    for given in zip(*sequences, strict=True):
        states.append(start := update(start, *given))
    return np.array(states)


def _by_topi(shape, make, dtype=F):
    x = te.placeholder(shape, dtype)
    return te.create_prim_func([x, make(x)])


@T.prim_func(s_tir=True)
def gated(X: T.Buffer((2, 150, 24), F), G: T.Buffer((2, 150, 24), F), Y: T.Buffer((2, 150, 24), F)):
    for b, c in T.grid(2, 24):
        with T.sblock("Y"):
            vb, vc = T.axis.remap("SS", [b, c])
            Y[vb, 0, vc] = X[vb, 0, vc]
            for i in range(1, 150):
                Y[vb, i, vc] = G[vb, i, vc] * Y[vb, i - 1, vc] + X[vb, i, vc]


@T.prim_func(s_tir=True)
def _returns(R: T.Buffer((3, 700), F), Done: T.Buffer((3, 700), INT), Y: T.Buffer((3, 700), F)):
    """Backwards and segmented, through one scalar that all rows use."""
    later = T.sblock_alloc_buffer((1,), F)
    for row in range(3):
        with T.sblock("returns"):
            v = T.axis.spatial(3, row)
            later[0] = T.float32(0)
            for k in range(700):
                if Done[v, 699 - k] != 0:
                    later[0] = T.float32(0)
                later[0] = R[v, 699 - k] + T.float32(0.99) * later[0]
                Y[v, 699 - k] = later[0]


@T.prim_func(s_tir=True)
def _offsets(Lengths: T.Buffer((3000,), INT), Offsets: T.Buffer((3001,), INT)):
    """Exclusive, with the total at the end."""
    with T.sblock("offsets"):
        total = T.sblock_alloc_buffer((1,), INT)
        total[0] = 0
        for i in range(3000):
            Offsets[i] = total[0]
            total[0] += Lengths[i]
        Offsets[3000] = total[0]


@T.prim_func(s_tir=True)
def _in_place(A: T.Buffer((5, 333), F)):
    for i, j in T.grid(5, 332):
        with T.sblock("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi, vj + 1] += A[vi, vj]


@T.prim_func(s_tir=True)
def _resumed(X: T.Buffer((200, 12), B), State: T.Buffer((12,), F), Y: T.Buffer((200, 12), B)):
    """A moving average of 16-bit data, with steps outermost and its state updated in place."""
    for t in range(200):
        for c in range(12):
            with T.sblock("average"):
                vt, vc = T.axis.remap("SS", [t, c])
                State[vc] += T.float32(0.125) * (T.Cast(F, X[vt, vc]) - State[vc])
        for c in range(12):
            with T.sblock("Y"):
                vt, vc = T.axis.remap("SS", [t, c])
                Y[vt, vc] = T.Cast(B, State[vc])


@T.prim_func(s_tir=True)
def _drawdown(X: T.Buffer((7, 260), F), Y: T.Buffer((7, 260), F), Best: T.Buffer((7,), F)):
    """Two states: a running maximum, and a queue that never goes below zero."""
    for row in range(7):
        with T.sblock("both"):
            v = T.axis.spatial(7, row)
            queue = T.sblock_alloc_buffer((1,), F)
            Best[v] = T.float32(-1)
            queue[0] = T.float32(2)
            for t in range(260):
                Best[v] = T.max(Best[v], X[v, t])
                queue[0] = T.max(queue[0] + X[v, t], T.float32(0))
                Y[v, t] = Best[v] - queue[0]


@T.prim_func(s_tir=True)
def _two_nests(X: T.Buffer((90, 20), F), Y: T.Buffer((90, 20), F)):
    for c in range(20):
        with T.sblock("first"):
            v = T.axis.spatial(20, c)
            Y[0, v] = X[0, v]
    for t, c in T.grid(89, 20):
        with T.sblock("rest"):
            vt, vc = T.axis.remap("SS", [t, c])
            Y[vt + 1, vc] = T.min(Y[vt, vc], X[vt + 1, vc])


@T.prim_func(s_tir=True)
def _flat(X: T.Buffer((390,), F), Y: T.Buffer((390,), F)):
    """A row's first step lies just after the last of the row before."""
    for r, t in T.grid(3, 130):
        with T.sblock("flat"):
            vr, vt = T.axis.remap("SS", [r, t])
            Y[vr * 130 + vt] = X[vr * 130 + vt] + T.if_then_else(
                vt == 0, T.float32(0), Y[vr * 130 + vt - 1]
            )


@T.prim_func(s_tir=True)
def squashed(X: T.Buffer((60, 40), F), Y: T.Buffer((60, 40), F)):
    for c in range(40):
        with T.sblock("squash"):
            v = T.axis.spatial(40, c)
            Y[0, v] = X[0, v]
            for t in range(1, 60):
                Y[t, v] = T.tanh(Y[t - 1, v] * T.float32(0.5) + X[t, v])


@T.prim_func(s_tir=True)
def second_order(X: T.Buffer((8, 30), F), Y: T.Buffer((8, 30), F)):
    for row in range(8):
        with T.sblock("filter"):
            v = T.axis.spatial(8, row)
            Y[v, 0] = X[v, 0]
            Y[v, 1] = X[v, 1]
            for t in range(2, 30):
                Y[v, t] = X[v, t] + T.float32(0.5) * Y[v, t - 2]


@T.prim_func(s_tir=True)
def across_rows(X: T.Buffer((6, 50), F), Y: T.Buffer((6, 50), F)):
    """The total is not started again for each row."""
    total = T.sblock_alloc_buffer((1,), F)
    with T.sblock("across"):
        total[0] = T.float32(0)
        for r, t in T.grid(6, 50):
            total[0] = total[0] * T.float32(0.5) + X[r, t]
            Y[r, t] = total[0]


def _moving_average(x, state):
    y = stepped(lambda h, each: h + (each - h) / 8, state, x)
    return y[-1], y


def _best_less_queue(x):
    best = np.maximum.accumulate(np.maximum(x, -1), 1)
    return best - stepped(lambda h, each: np.maximum(h + each, 0), 2, x.T).T, best[:, -1]


SCANS = {
    "rows": Case(_by_topi((3, 1100), lambda x: topi.cumsum(x, 1)), lambda x: x.cumsum(1), "n"),
    "middle_axis": Case(
        _by_topi((2, 3, 70, 2, 6), lambda x: topi.cumsum(x, 2)), lambda x: x.cumsum(2), "n"
    ),
    "flattened": Case(
        _by_topi((30, 50), lambda x: topi.cumsum(x, None, "int64"), "int8"), np.cumsum, "w", 0
    ),
    "exclusive_product": Case(
        _by_topi((40, 9), lambda x: topi.cumprod(x, 1, exclusive=True)),
        lambda x: x.cumprod(1) / x,
        "g",
    ),
    "flipped_and_fused": Case(
        _by_topi(
            (6, 200),
            lambda x: topi.cast(
                topi.flip(topi.cumsum(topi.exp(topi.cast(topi.flip(x, 1), F)), 1), 1), H
            ),
            H,
        ),
        lambda x: np.exp(x)[:, ::-1].cumsum(1)[:, ::-1],
        "n",
        5e-4,
    ),
    "gated": Case(
        gated,
        lambda x, g: stepped(
            lambda h, x, g: g * h + x, 0, x.swapaxes(0, 1), g.swapaxes(0, 1)
        ).swapaxes(0, 1),
        "ng",
    ),
    "returns": Case(
        _returns,
        lambda r, d: (
            stepped(lambda h, r, d: r + 0.99 * h * (1 - d), 0, r.T[::-1], d.T[::-1])[::-1].T
        ),
        "nf",
    ),
    "offsets": Case(_offsets, lambda x: np.append(0, x.cumsum()), "w", 0),
    "in_place": Case(_in_place, lambda x: x.cumsum(1), "n"),
    "resumed": Case(_resumed, _moving_average, "nn", 3e-3),
    "two_states": Case(_drawdown, _best_less_queue, "n"),
    "two_nests": Case(_two_nests, np.minimum.accumulate, "n", 0),
    "flat": Case(_flat, lambda x: x.reshape(3, -1).cumsum(1).ravel(), "n"),
    "not_affine": Case(
        squashed,
        lambda x: np.vstack([x[:1], stepped(lambda h, x: np.tanh(h / 2 + x), x[0], x[1:])]),
        "n",
    ),
}


def attended(q, k, v, decay, first=0.0, is_strict=False):
    """The results and the last state. Steps come first, and a decay spans the channels."""
    gains = k[..., None] * v[..., None, :]
    states = stepped(lambda s, a, gain: a[..., None] * s + gain, first, decay, gains)
    read = (
        np.concatenate([np.broadcast_to(first, states[:1].shape), states[:-1]])
        if is_strict
        else states
    )
    return np.einsum("...r,...rc->...c", q, read), states[-1]


def _steps_second(answer):
    return lambda *given: answer(*(each.swapaxes(0, 1) for each in given)).swapaxes(0, 1)


@_steps_second
def _retained(q, k, v, log_decay):
    return attended(q, k, v, np.exp(log_decay)[..., None])[0]


def _gated_attention(q, k, v, log_decay, first):
    given = (each.swapaxes(0, 1) for each in (q / q.shape[-1] ** 0.5, k, v, np.exp(log_decay)))
    y, last = attended(*given, first)
    return y.swapaxes(0, 1), last


@_steps_second
def _normalised(q, k, v):
    q, k = (np.where(x > 0, x + 1, np.exp(x)) for x in (q, k))
    return attended(q, k, v, np.ones_like(k))[0] / ((q * k.cumsum(0)).sum(-1, keepdims=True) + 1e-6)


@T.prim_func(s_tir=True)
def _packed_backwards(
    Q: T.Buffer((50, 16), B),
    K: T.Buffer((16, 50), B),
    V: T.Buffer((50, 16), B),
    Rate: T.Buffer((16,), F),
    Ends: T.Buffer((50,), INT),
    Gate: T.Buffer((50, 16), B),
    Y: T.Buffer((50, 16), B),
):
    """Steps outermost and backwards, keys turned, a constant decay for each channel, resets, the
    state read before its update, and a gate in a later stage."""
    S, Sum = T.sblock_alloc_buffer((16, 16), F), T.sblock_alloc_buffer((50, 16), F)
    with T.sblock("recur"):
        for r, c in T.grid(16, 16):
            S[r, c] = T.float32(0)
        for t in range(50):
            for c, r in T.grid(16, 16):
                with T.sblock("read"):
                    vt, vc, vr = T.axis.remap("SSR", [t, c, r])
                    with T.init():
                        Sum[49 - vt, vc] = T.float32(0)
                    Sum[49 - vt, vc] += S[vr, vc] * T.Cast(F, Q[49 - vt, vr])
            for r, c in T.grid(16, 16):
                S[r, c] = T.if_then_else(
                    Ends[49 - t] != 0, T.float32(0), S[r, c] * Rate[r]
                ) + T.Cast(F, V[49 - t, c]) * T.Cast(F, K[r, 49 - t])
    for t, c in T.grid(50, 16):
        with T.sblock("gate"):
            vt, vc = T.axis.remap("SS", [t, c])
            Y[vt, vc] = T.Cast(B, Sum[vt, vc] * T.sigmoid(T.Cast(F, Gate[vt, vc])))


def _packed_answer(q, k, v, rate, ends, gate):
    decay = rate * (1 - ends[:, None])
    return attended(*(x[::-1] for x in (q, k.T, v, decay)), is_strict=True)[0][::-1] / (
        1 + np.exp(-gate)
    )


@T.prim_func(s_tir=True)
def delta_rule(K: T.Buffer((32, 16), F), V: T.Buffer((32, 16), F), Y: T.Buffer((32, 16), F)):
    for column in range(16):
        with T.sblock("delta"):
            c = T.axis.spatial(16, column)
            S, known = T.sblock_alloc_buffer((16,), F), T.sblock_alloc_buffer((1,), F)
            for r in range(16):
                S[r] = T.float32(0)
            for t in range(32):
                known[0] = T.float32(0)
                for r in range(16):
                    known[0] += K[t, r] * S[r]
                for r in range(16):
                    S[r] += T.float32(0.01) * K[t, r] * (V[t, c] - known[0])
                Y[t, c] = known[0]


_RETENTION = recurrences.retention(2, 70, 24, 20)
_GATED = recurrences.gated_linear_attention(1, 1, 70, 16, 16)
MATRICES = {
    "retention": Case(_RETENTION, _retained, "nnnm", 4e-3),
    "strong_retention": Case(_RETENTION, _retained, "nnns", 4e-3),
    "in_float32": Case(recurrences.retention(1, 40, 8, 32, F), _retained, "nnnm"),
    "by_channel": Case(_GATED, _gated_attention, "nnnmn", 4e-3),
    "strong_by_channel": Case(_GATED, _gated_attention, "nnnsn", 4e-3),
    "by_channel_in_float32": Case(
        recurrences.gated_linear_attention(1, 1, 40, 8, 8, F), _gated_attention, "nnnmn"
    ),
    "normalised": Case(
        recurrences.normalised_linear_attention(1, 70, 16, 24, H), _normalised, "nnn", 6e-4
    ),
    "packed_backwards": Case(_packed_backwards, _packed_answer, "nnngfn", 4e-3),
}
