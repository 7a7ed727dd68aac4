"""Chains of two contractions, each with its answer in NumPy."""

import numpy as np
from scipy import special
from tvm import te, tirx, topi

from autosched import workloads
from autosched.tir import dtypes, ir
from tests.support.programs import FLOAT, HALF

LOWEST = float(np.finfo(FLOAT).min)


class Chained:
    def __init__(self, func, answer, integers=(), spread=1):
        """`integers` are the arguments of that kind, and `spread` scales the first."""
        self.func, self.answer, self.integers, self.spread = func, answer, integers, spread

    def arguments(self, spread=1):
        rng, integers, arrays = np.random.default_rng(0), iter(self.integers), []
        for param in self.func.params:
            dtype, scale = str(param.dtype), 1 if arrays else max(spread, self.spread)
            values = (
                rng.standard_normal(ir.shape_of(param)) * scale
                if "float" in dtype
                else next(integers)
            )
            arrays.append(np.asarray(values).astype(dtypes.as_numpy(dtype)))
        return arrays

    def check(self, run, arrays=None):
        arrays = arrays or self.arguments()
        expected = self.answer(
            *(x.astype("float64" if x.dtype.kind != "i" else "int64") for x in arrays)
        )
        run(*arrays)
        # The weights are rounded to the inputs' dtype.
        close = 2.0 ** (2 - dtypes.precision(str(arrays[0].dtype)))
        floor = close * np.sqrt(np.nanmean(expected**2))
        np.testing.assert_allclose(arrays[-1].astype("float64"), expected, rtol=close, atol=floor)


def attention(batch, heads, queries, keys, size, dtype=HALF, lengths=None, spread=1, **options):
    def answer(q, k, v, *rest):
        turn = (lambda x: x.swapaxes(1, 2)) if options.get("layout") == "bshd" else np.asarray
        q, (k, v) = (
            turn(q),
            (turn(x).repeat(heads // options.get("kv_heads", heads), 1) for x in (k, v)),
        )
        scores = q @ k.mT * options.get("scale", size**-0.5)
        if cap := options.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        scores += rest[0] if options.get("bias") else 0
        back = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
        seen = (back >= 0 if options.get("causal") else True) & (
            abs(back) <= options.get("window", np.inf)
        )
        seen = (
            seen
            if lengths is None
            else seen & (np.arange(keys) < np.reshape(lengths, (-1, 1, 1, 1)))
        )
        return turn(special.softmax(np.where(seen, scores, LOWEST), -1) @ v)

    func = workloads.attention(
        batch, heads, queries, keys, size, dtype, padded=lengths is not None, **options
    )
    return Chained(func, answer, [lengths], spread)


def hstu(lengths, targets, longest, size=32, spare=5, window=None, contextual=0):
    def answer(q, k, v, offsets, targets, out):
        for start, end, count in zip(offsets, offsets[1:], targets, strict=False):
            n, (qs, ks, vs) = end - start, (x[start:end].swapaxes(0, 1) for x in (q, k, v))
            place = np.maximum(np.minimum(np.arange(n), n - count) - max(contextual - 1, 0), 0)
            back = place[:, None] - place
            seen = (np.eye(n, dtype=bool) | (back > 0)) & (back <= (window or n))
            seen[:contextual, : n - count] = True
            x = qs @ ks.mT / 4
            out[start:end] = (seen * x * special.expit(x) / longest @ vs).swapaxes(0, 1)
        return out

    options = {"alpha": 0.25, "window": window, "contextual": contextual}
    func = workloads.hstu_attention(
        len(lengths), sum(lengths) + spare, longest, 2, size, HALF, **options
    )
    return Chained(func, answer, [np.cumsum([0, *lengths]), targets])


def between_products(rows, keys, middle, answer, dtype=HALF):
    """`middle` makes the weights of the scores. The second operand lies transposed."""
    a, b, c = (te.placeholder(shape, dtype) for shape in ((rows, 40), (40, keys), (24, keys)))
    d, j = te.reduce_axis((0, 40)), te.reduce_axis((0, keys))
    scores = te.compute(
        (rows, keys), lambda i, n: te.sum(a[i, d].astype(FLOAT) * b[d, n].astype(FLOAT), axis=d)
    )
    weights, extra = middle(scores)
    total = te.compute(
        (rows, 24), lambda i, e: te.sum(weights[i, j].astype(FLOAT) * c[e, j].astype(FLOAT), axis=j)
    )
    out = te.compute(
        (rows, 24), lambda i, e: total[i, e] if extra is None else total[i, e] / extra[i]
    )
    return Chained(te.create_prim_func([a, b, c, out]), lambda a, b, c, _: answer(a @ b) @ c.T)


def _elementwise(function, dtype=HALF):
    return lambda s: (te.compute(s.shape, lambda i, j: function(s[i, j], i, j).astype(dtype)), None)


def _row(reducer, x):
    j = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: reducer(x[i, j], axis=j))


def _late_softmax(scores):
    """Spelled otherwise: an added mask of minus infinity, a temperature after the shift, and the
    division after the second product."""
    x = te.compute(scores.shape, lambda i, j: scores[i, j] + tirx.Select(j > 2 * i, -np.inf, 0.0))
    top = _row(te.max, x)
    exp = te.compute(x.shape, lambda i, j: te.exp((x[i, j] - top[i]) * 0.3))
    return te.compute(x.shape, lambda i, j: exp[i, j].astype(HALF)), _row(te.sum, exp)


def _normalised_squares(scores):
    squares = te.compute(scores.shape, lambda i, j: scores[i, j] * scores[i, j])
    total = _row(te.sum, squares)
    return te.compute(
        scores.shape, lambda i, j: (squares[i, j] / total[i]).astype("bfloat16")
    ), None


def masked_twice(before, after, rows=70, keys=130, is_shifted=True):
    """The weights are zero where they are not seen `after` the softmax. That hides the NaNs of a
    row that sees nothing `before` it. Unshifted scores are capped, or their exponentials would
    overflow."""

    def score(x, tanh):
        return x / 6 if is_shifted else tanh(x / 60) * 10

    def middle(scores):
        x = te.compute(
            scores.shape,
            lambda i, j: tirx.Select(before(i, j), score(scores[i, j], te.tanh), -np.inf),
        )
        top = _row(te.max, x)
        exp = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i] if is_shifted else x[i, j]))
        total = _row(te.sum, exp)

        def weight(i, j):
            kept = exp[i, j] / total[i]
            sides = (after(i, j), kept, 0.0) if is_shifted else (tirx.Not(after(i, j)), 0.0, kept)
            return tirx.Select(*sides).astype("bfloat16")

        return te.compute(x.shape, weight), None

    def answer(scores):
        places = np.indices(scores.shape)
        with np.errstate(invalid="ignore"):
            weights = special.softmax(np.where(before(*places), score(scores, np.tanh), -np.inf), 1)
        return np.where(after(*places), weights, 0)

    return between_products(rows, keys, middle, answer, "bfloat16")


def _well_before(i, j):
    return j < 2 * i - 6


def perceptron():
    """Two layers with biases, in 64-bit indices, as a model's importer would write them."""
    rows, inputs, hidden, outputs = (tirx.const(size, "int64") for size in (70, 32, 150, 48))
    shapes = (rows, inputs), (hidden, inputs), (hidden,), (outputs, hidden), (outputs,)
    x, w, b, v, c = (te.placeholder(shape, HALF) for shape in shapes)
    inner = topi.cast(topi.tanh(topi.nn.dense(x, w, b, FLOAT)), HALF)
    func = te.create_prim_func([x, w, b, v, c, topi.cast(topi.nn.dense(inner, v, c, FLOAT), HALF)])
    return Chained(func, lambda x, w, b, v, c, _: np.tanh(x @ w.T + b) @ v.T + c)


def from_library_operators():
    """With the library's own softmax, and a mask that is an argument."""
    shapes = (3, 40, 32), (3, 90, 32), (3, 90, 32)
    (q, k, v), mask = (
        (te.placeholder(shape, HALF) for shape in shapes),
        te.placeholder((90,), "int8"),
    )
    scores = topi.nn.batch_matmul(q, k, out_dtype=FLOAT)
    scores = te.compute(
        scores.shape, lambda b, i, j: tirx.Select(mask[j] > 0, scores[b, i, j] / 5, -1e9)
    )
    weights = topi.cast(topi.nn.softmax(scores), HALF)
    out = topi.nn.batch_matmul(weights, v, out_dtype=FLOAT, transpose_b=False)

    def answer(q, k, v, mask, _):
        return special.softmax(np.where(mask > 0, q @ k.mT / 5, -1e9), -1) @ v

    return Chained(te.create_prim_func([q, k, v, mask, out]), answer, [np.arange(90) % 3])


def gated_by_inputs():
    """No maximum, a bias for each score and another for each key."""
    shapes = (50, 16), (128, 16), (128, 16), (50, 128), (128,)
    q, k, v, bias, shift = map(te.placeholder, shapes, ["bfloat16"] * 5, "QKVBS")
    scores = topi.nn.dense(q, k, out_dtype=FLOAT)

    def weight(i, j):
        added = bias[i, j].astype(FLOAT) + shift[j].astype(FLOAT)
        return te.sigmoid(scores[i, j] / 4 + added).astype("bfloat16")

    out = topi.nn.matmul(te.compute(scores.shape, weight), v, out_dtype=FLOAT)
    return Chained(
        te.create_prim_func([q, k, v, bias, shift, out]),
        lambda q, k, v, bias, shift, _: special.expit(q @ k.T / 4 + bias + shift) @ v,
    )


ATTENTION = {
    "plain": attention(1, 2, 128, 192, 64),
    "causal": attention(1, 1, 200, 200, 32, causal=True),
    "window_bshd_grouped": attention(
        1, 4, 70, 230, 16, layout="bshd", kv_heads=2, causal=True, window=40
    ),
    "bias_softcap": attention(1, 2, 45, 83, 24, "bfloat16", bias=True, softcap=2.0, value_size=40),
    "causal_bias": attention(1, 2, 150, 202, 16, bias=True, causal=True),
    "padded_with_an_empty_batch": attention(
        3, 1, 40, 150, 32, lengths=[70, 0, 150], out_dtype=FLOAT
    ),
    "more_queries_than_keys": attention(1, 1, 190, 100, 16, causal=True),
    "large_logits": attention(1, 1, 64, 160, 32, spread=60),
    "one_query": attention(2, 2, 1, 300, 128, kv_heads=1),
    "wide_heads": attention(1, 1, 64, 96, 256),
}
HSTU = {
    "hstu": hstu([70, 0, 150, 1], [3, 0, 20, 1], 160),
    "hstu_window_contextual": hstu([140, 9], [5, 2], 150, window=30, contextual=4),
}
OTHERS = {
    "perceptron": perceptron(),
    "gated_by_inputs": gated_by_inputs(),
    "from_library_operators": from_library_operators(),
    "sigmoid_attention": between_products(
        70,
        130,
        _elementwise(lambda s, i, j: te.sigmoid(s / 6 - 2)),
        lambda s: special.expit(s / 6 - 2),
    ),
    "two_layers": between_products(
        90, 200, _elementwise(lambda s, i, j: te.max(s, 0)), lambda s: np.maximum(s, 0)
    ),
    "late_softmax": between_products(
        50,
        170,
        _late_softmax,
        lambda s: special.softmax(
            np.where(np.arange(170) > 2 * np.arange(50)[:, None], -np.inf, s * 0.3), 1
        ),
    ),
    "normalised_squares": between_products(
        30, 77, _normalised_squares, lambda s: s * s / (s * s).sum(1)[:, None], dtype="bfloat16"
    ),
    "blind_rows_hidden": masked_twice(_well_before, _well_before),
    "blind_rows_hidden_unshifted": masked_twice(_well_before, _well_before, is_shifted=False),
    "blind_rows_hidden_by_row": masked_twice(_well_before, lambda i, j: i > 3),
    "blind_rows_hidden_until_past_the_keys": masked_twice(
        _well_before, lambda i, j: j >= 142 - 4 * i
    ),
}
CHAINS = ATTENTION | HSTU | OTHERS
