"""Products with further products, scales and reductions around them, each with its answer."""

import numpy as np
from scipy.special import entr, expit, log_softmax, logsumexp, softmax
from tvm import te, tirx, topi

from tests.support.programs import FLOAT, HALF, Example

EIGHT = "float8_e4m3fn"


def _example(inputs, outputs, answer):
    return Example(te.create_prim_func([*inputs, *outputs]), answer, len(inputs))


def _inputs(*shapes, dtype=HALF):
    return [te.placeholder(shape, dtype, f"In{n}") for n, shape in enumerate(shapes)]


def product(x, w, name="Product"):
    k = te.reduce_axis((0, x.shape[1]), "k")
    shape = x.shape[0], w.shape[0]
    return te.compute(
        shape, lambda i, j: te.sum(x[i, k].astype(FLOAT) * w[j, k].astype(FLOAT), axis=k), name
    )


def along_rows(reducer, term, rows, length, name):
    k = te.reduce_axis((0, length), "along")
    return te.compute(rows, lambda *i: reducer(term(*i, k), axis=k), name)


def _halved(x):
    return te.compute(x.shape, lambda *i: x(*i).astype(HALF), "Out")


def gated(m=70, n=72, k=96, dtype=HALF):
    x, g, u = inputs = _inputs((m, k), (n, k), (n, k), dtype=dtype)
    gate, up = product(x, g, "Gate"), product(x, u, "Up")
    out = te.compute((m, n), lambda i, j: gate[i, j] * te.sigmoid(gate[i, j]) * up[i, j], "Gated")
    return _example(inputs, [out], lambda x, g, u: x @ g.T * expit(x @ g.T) * (x @ u.T))


def gated_and_saved(m=70, n=72, k=96, saved=HALF):
    """As in training, where the gradient needs both factors."""
    x, g, u = inputs = _inputs((m, k), (n, k), (n, k))
    gate, up = product(x, g, "Gate"), product(x, u, "Up")
    out = te.compute((m, n), lambda i, j: gate[i, j] * te.sigmoid(gate[i, j]) * up[i, j], "Gated")
    return _example(
        inputs,
        [topi.cast(gate, saved), topi.cast(up, HALF), _halved(out)],
        lambda x, g, u: (x @ g.T, x @ u.T, x @ g.T * expit(x @ g.T) * (x @ u.T)),
    )


def with_activation(m=70, n=96, k=96):
    """The sums themselves are a result too."""
    y = product(*(inputs := _inputs((m, k), (n, k))))
    return _example(inputs, [y, _halved(topi.tanh(y))], lambda x, w: (x @ w.T, np.tanh(x @ w.T)))


def gated_by_halves(m=40, n=48, k=64, interleaved=False):
    """One product gives both the gate and the value."""
    x, w, bias = inputs = _inputs((m, k), (2 * n, k), (2 * n,))
    raw = product(x, w)
    both = te.compute(raw.shape, lambda i, j: raw[i, j] + bias[j].astype(FLOAT), "Biased")
    places = (lambda j: (2 * j, 2 * j + 1)) if interleaved else (lambda j: (j, j + n))
    out = te.compute(
        (m, n), lambda i, j: te.sigmoid(both[i, places(j)[0]]) * both[i, places(j)[1]], "Gated"
    )

    def answer(x, w, bias):
        gate, value = ((x @ w.T + bias)[:, columns] for columns in places(np.arange(n)))
        return expit(gate) * value

    return _example(inputs, [out], answer)


def lstm_cell(m=24, n=32, k=64):
    x, w, old = inputs = _inputs((m, k), (4 * n, k), (m, n))
    gates = product(x, w, "Gates")

    def remembered(i, j):
        kept = te.sigmoid(gates[i, n + j]) * old[i, j].astype(FLOAT)
        return kept + te.sigmoid(gates[i, j]) * te.tanh(gates[i, 2 * n + j])

    cell = te.compute((m, n), remembered, "Cell")
    out = te.compute(
        (m, n), lambda i, j: te.sigmoid(gates[i, 3 * n + j]) * te.tanh(cell[i, j]), "Hidden"
    )

    def answer(x, w, old):
        entry, forget, new, shown = np.split(x @ w.T, 4, 1)
        cell = expit(forget) * old + expit(entry) * np.tanh(new)
        return cell, expit(shown) * np.tanh(cell)

    return _example(inputs, [cell, out], answer)


def complex_product(m=40, n=48, k=64):
    a, b, c, d = inputs = _inputs((m, k), (m, k), (n, k), (n, k))
    ac, bd, ad, bc = (product(*x, f"P{n}") for n, x in enumerate([(a, c), (b, d), (a, d), (b, c)]))
    real = te.compute((m, n), lambda i, j: ac[i, j] - bd[i, j], "Real")
    imaginary = te.compute((m, n), lambda i, j: ad[i, j] + bc[i, j], "Imaginary")
    size = te.compute((m, n), lambda *i: te.abs(real(*i)) + te.abs(imaginary(*i)), "Size")
    return _example(
        inputs, [size], lambda a, b, c, d: abs(a @ c.T - b @ d.T) + abs(a @ d.T + b @ c.T)
    )


def block_scaled(m=70, n=128, k=256, dtype=EIGHT, block=(1, 64, 64), staged=False):
    """`block` is the rows, columns and K that share a scale."""
    down, across, deep = block
    x, w = _inputs((m, k), (n, k), dtype=dtype)
    sx = te.placeholder((-(-m // down), k // deep), FLOAT, "RowScales")
    sw = te.placeholder((-(-n // across), k // deep), FLOAT, "ColumnScales")
    if staged:
        kind = FLOAT if "float" in dtype else "int32"

        def term(i, j, g, r):
            return x[i, g * deep + r].astype(kind) * w[j, g * deep + r].astype(kind)

        def scaled(i, j, g):
            return inner[i, j, g].astype(FLOAT) * sx[i // down, g] * sw[j // across, g]

        inner = along_rows(te.sum, term, (m, n, k // deep), deep, "Inner")
        total = along_rows(te.sum, scaled, (m, n), k // deep, "Total")
    else:

        def term(i, j, r):
            left = x[i, r].astype(FLOAT) * sx[i // down, r // deep]
            return left * (w[j, r].astype(FLOAT) * sw[j // across, r // deep])

        total = along_rows(te.sum, term, (m, n), k, "Total")

    def answer(x, w, sx, sw):
        sx, sw = (s.repeat(n, 0).repeat(deep, 1) for s, n in ((sx, down), (sw, across)))
        return (x * sx[:m]) @ (w * sw[:n]).T

    # Hopper's float8 cores add with about 14 bits, and the largest of many scales multiply that.
    floor = 4e-3 * k**0.5 * (dtype == EIGHT) * (3 if n > 1000 else 1)
    return _example([x, w, sx, sw], [total], answer)._replace(floors=(floor,))


def weighted(m=40, n=48, k=64):
    """A third factor along K, and a constant one."""
    x, w, g = inputs = _inputs((m, k), (n, k), (k,))

    def term(i, j, r):
        return x[i, r].astype(FLOAT) * w[j, r].astype(FLOAT) * g[r].astype(FLOAT) * 0.5

    return _example(
        inputs, [along_rows(te.sum, term, (m, n), k, "Total")], lambda x, w, g: x * g @ w.T / 2
    )


def cross_entropy(m=40, n=512, k=32):
    x, w = _inputs((m, k), (n, k))
    labels, logits = te.placeholder((m,), "uint8", "Labels"), product(x, w, "Logits")
    top = along_rows(te.max, logits, (m,), n, "Top")
    powers = te.compute((m, n), lambda i, j: te.exp(logits[i, j] - top[i]), "Powers")
    total = along_rows(te.sum, powers, (m,), n, "Total")

    def labelled(i, j):
        return tirx.if_then_else(labels[i].astype("int32") == j, logits[i, j], 0.0)

    own = along_rows(te.sum, labelled, (m,), n, "Own")
    loss = te.compute((m,), lambda i: top[i] + te.log(total[i]) - own[i], "Loss")

    def answer(x, w, labels):
        return logsumexp(x @ w.T, 1) - (x @ w.T)[np.arange(m), labels.astype(int)]

    return _example([x, w, labels], [loss], answer)


def mean_loss(m=40, n=333, k=32):
    """As PyTorch spells it: a log-softmax, of which one element a row is gathered, unless its label
    is negative."""
    x, w = _inputs((m, k), (n, k))
    labels, logits = te.placeholder((m,), "int64", "Labels"), product(x, w, "Logits")
    logs = topi.nn.log_softmax(logits)
    picked = te.compute(
        (m,), lambda i: tirx.if_then_else(labels[i] < 0, 0.0, -logs[i, labels[i]]), "Picked"
    )

    def answer(x, w, labels):
        logs = x @ w.T - logsumexp(x @ w.T, 1, keepdims=True)
        return -np.where(labels < 0, 0, logs[np.arange(m), labels.astype(int)]).sum(keepdims=True)

    return _example([x, w, labels], [topi.sum(picked, keepdims=True)], answer)


def layer_norm(m=70, n=44, k=64):
    x, w, bias = inputs = _inputs((m, k), (n, k), (n,))
    raw = product(x, w)
    y = te.compute((m, n), lambda i, j: raw[i, j] + bias[j].astype(FLOAT), "Biased")
    total = along_rows(te.sum, y, (m,), n, "Total")
    mean = te.compute((m,), lambda i: total[i] / n, "Mean")
    centred = te.compute((m, n), lambda i, j: y[i, j] - mean[i], "Centred")
    spread = along_rows(te.sum, lambda i, j: centred[i, j] * centred[i, j], (m,), n, "Spread")
    out = te.compute((m, n), lambda i, j: centred[i, j] * te.rsqrt(spread[i] / n), "Normed")

    def answer(x, w, bias):
        y = x @ w.T + bias
        return (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True), y.mean(1)

    return _example(inputs, [out, mean], answer)


def router(m=70, n=64, k=64):
    inputs = _inputs((m, k), (n, k))
    out = _halved(topi.nn.softmax(product(*inputs)))
    return _example(inputs, [out], lambda x, w: softmax(x @ w.T, 1))


def head_norm(m=40, heads=3, size=32, k=64):
    """The result has other axes than the product."""
    inputs = _inputs((m, k), (heads * size, k))
    y = product(*inputs)
    squares = along_rows(
        te.sum, lambda i, h, d: y[i, h * size + d] * y[i, h * size + d], (m, heads), size, "Squares"
    )
    out = te.compute(
        (heads, m, size), lambda h, i, d: y[i, h * size + d] * te.rsqrt(squares[i, h]), "Normed"
    )

    def answer(x, w):
        y = (x @ w.T).reshape(m, heads, size).swapaxes(0, 1)
        return y / np.linalg.norm(y, axis=2, keepdims=True)

    return _example(inputs, [out], answer)


def gated_and_quantized(m=40, n=128, k=64, block=32):
    x, g, u = inputs = _inputs((m, k), (n, k), (n, k))
    gate, up = product(x, g, "Gate"), product(x, u, "Up")
    y = te.compute((m, n), lambda i, j: te.max(gate[i, j], 0.0) * up[i, j], "Gated")
    top = along_rows(
        te.max, lambda i, b, r: te.abs(y[i, b * block + r]), (m, n // block), block, "Top"
    )
    scale = te.compute(top.shape, lambda i, b: top[i, b] / 448, "Scale")
    out = te.compute((m, n), lambda i, j: y[i, j] / scale[i, j // block], "Quantized")

    def answer(x, g, u):
        y = np.maximum(x @ g.T, 0) * (x @ u.T)
        scale = abs(y).reshape(m, -1, block).max(2) / 448
        return y / scale.repeat(block, 1), scale

    return _example(inputs, [out, scale], answer)


def best_match(m=40, n=300, k=32, dtype=HALF):
    inputs = _inputs((m, k), (n, k), dtype=dtype)
    return _example(inputs, [topi.argmax(product(*inputs), 1)], lambda x, w: (x @ w.T).argmax(1))


def column_maxima(m=300, n=40, k=32):
    inputs = _inputs((m, k), (n, k))
    return _example(inputs, [topi.max(product(*inputs), 0)], lambda x, w: (x @ w.T).max(0))


def squared_error(m=40, n=300, k=32):
    x, w, wanted = inputs = _inputs((m, k), (n, k), (m, n))
    y = product(x, w)
    error = te.compute((m, n), lambda i, j: y[i, j] - wanted[i, j].astype(FLOAT), "Error")
    total = topi.sum(error * error, keepdims=True)
    return _example(inputs, [total], lambda x, w, y: np.full((1, 1), ((x @ w.T - y) ** 2).sum()))


def late_interaction(queries=24, documents=5, tokens=32, k=32):
    q, d = inputs = _inputs((queries, k), (documents, tokens, k))

    def term(i, n, t, r):
        return q[i, r].astype(FLOAT) * d[n, t, r].astype(FLOAT)

    scores = along_rows(te.sum, term, (queries, documents, tokens), k, "Scores")
    best = along_rows(te.max, scores, (queries, documents), tokens, "Best")
    return _example(inputs, [topi.sum(best, 0)], lambda q, d: (d @ q.T).max(1).sum(1))


def moments(m=40, n=300, k=32, offset=0.0):
    """Each row's mean, and its variance about that."""
    inputs = _inputs((m, k), (n, k))
    y = product(*inputs) + offset
    mean = topi.sum(y, 1, keepdims=True) / n
    spread = topi.sum(topi.power(y - mean, 2.0), 1) / n
    return _example(
        inputs, [mean, spread], lambda x, w: ((x @ w.T).mean(1)[:, None] + offset, (x @ w.T).var(1))
    )


def entropy(m=40, n=300, k=32):
    inputs = _inputs((m, k), (n, k))
    logs = topi.nn.log_softmax(product(*inputs))
    out = topi.sum(topi.exp(logs) * logs, 1)
    return _example(inputs, [out], lambda x, w: -entr(softmax(x @ w.T, 1)).sum(1))


def masked_statistics(m=40, n=300, k=32):
    """The first rows see no column, so only the mask keeps NaNs out of their sums."""
    y = product(*(inputs := _inputs((m, k), (n, k))))

    def masked(term, name, reducer=te.sum, fill=0.0):
        def element(i, j):
            return tirx.if_then_else(j < 9 * i - 20, term(i, j), tirx.const(fill, FLOAT))

        return along_rows(reducer, element, (m,), n, name)

    total = masked(lambda i, j: y[i, j] * y[i, j], "Total")
    share = masked(lambda i, j: (te.abs(y[i, j]) + 1) / total[i], "Share")
    inverse = masked(lambda i, j: 1 / total[i], "Inverse")

    def answer(x, w):
        y, seen = x @ w.T, np.arange(n) < 9 * np.arange(m)[:, None] - 20
        total = (y * y).sum(1, where=seen, keepdims=True)
        with np.errstate(divide="ignore"):
            return tuple((each / total).sum(1, where=seen) for each in (abs(y) + 1, y**0))

    return _example(inputs, [share, inverse], answer)


def masked_expectation(m=40, n=300, k=32):
    """Of the scores, under their own softmax."""
    y = product(*(inputs := _inputs((m, k), (n, k))))
    x = te.compute(y.shape, lambda i, j: tirx.if_then_else(j < 9 * i - 20, y[i, j], -np.inf))
    top = along_rows(te.max, x, (m,), n, "Top")
    total = along_rows(te.sum, lambda i, j: te.exp(x[i, j] - top[i]), (m,), n, "Total")

    def term(i, j):
        return tirx.if_then_else(j < 9 * i - 20, te.exp(x[i, j] - top[i]) / total[i] * x[i, j], 0.0)

    def answer(x, w):
        rows = (row[: max(0, 9 * i - 20)] for i, row in enumerate(x @ w.T))
        return np.array([softmax(row) @ row if len(row) else 0 for row in rows])

    return _example(inputs, [along_rows(te.sum, term, (m,), n, "Expected")], answer)


def soft_labels(m=40, n=300, k=32):
    x, w, wanted = inputs = _inputs((m, k), (n, k), (m, n))
    out = topi.sum(topi.nn.log_softmax(product(x, w)) * topi.abs(topi.cast(wanted, FLOAT)), 1)
    return _example(inputs, [out], lambda x, w, t: (log_softmax(x @ w.T, 1) * abs(t)).sum(1))


def distillation(m=40, n=300, k=32, axis=1, dtype=HALF):
    """The divergence of one product's softmax from another's."""
    x, w, y, v = inputs = _inputs((m, k), (n, k), (m, k), (n, k), dtype=dtype)
    logs, wanted = (topi.nn.log_softmax(z, axis) for z in (product(x, w), product(y, v, "Teacher")))

    def answer(x, w, y, v):
        logs, wanted = log_softmax(x @ w.T, axis), log_softmax(y @ v.T, axis)
        return (np.exp(wanted) * (wanted - logs)).sum(axis)

    return _example(inputs, [topi.sum(topi.exp(wanted) * (wanted - logs), axis)], answer)


def contrastive(m=300, n=270, k=32):
    """The log-sum-exp of each row and of each column."""
    inputs = _inputs((m, k), (n, k))
    y = product(*inputs)
    tops = [topi.max(y, axis, keepdims=True) for axis in range(2)]
    outs = [x + topi.log(topi.sum(topi.exp(y - x), n, keepdims=True)) for n, x in enumerate(tops)]
    return _example(
        inputs, outs, lambda x, w: tuple(logsumexp(x @ w.T, n, keepdims=True) for n in range(2))
    )


def added_products(m=40, n=48, k=64, rank=16, scale=1.0):
    x, w, u, v, bias = inputs = _inputs((m, k), (n, k), (m, rank), (n, rank), (n,))
    y = product(x, w) + topi.cast(bias, FLOAT) + product(u, v, "Low") * scale
    return _example(inputs, [y], lambda x, w, u, v, bias: x @ w.T + bias + u @ v.T * scale)


def after_a_convolution(then, answer, side=12, batch=3):
    """NHWC, 2×2, with no padding."""
    x, w = inputs = _inputs((batch, side + 1, side + 1, 8), (24, 2, 2, 8))
    r, s, c = (te.reduce_axis((0, extent)) for extent in (2, 2, 8))

    def element(n, i, j, o):
        return te.sum(x[n, i + r, j + s, c].astype(FLOAT) * w[o, r, s, c].astype(FLOAT), [r, s, c])

    def convolved(x, w):
        taps = np.ndindex(2, 2)
        return answer(sum(x[:, r : r + side, s : s + side] @ w[:, r, s].T for r, s in taps))

    return _example(inputs, then(te.compute((batch, side, side, 24), element, "Conv")), convolved)


def _batch_statistics(y):
    mean = topi.sum(y, [0, 1, 2], keepdims=True) / float(np.prod([int(n) for n in y.shape[:3]]))
    return [mean, topi.sum((y - mean) * (y - mean), [0, 1, 2])]


FUSED = {
    "gated": gated(),
    "gated_misaligned": gated(37, 50, 45),
    "gated_few_rows": gated(4, 64, 1024),
    "gated_float32": gated(dtype=FLOAT),
    "gated_by_halves": gated_by_halves(),
    "gated_interleaved": gated_by_halves(interleaved=True),
    "lstm_cell": lstm_cell(),
    "complex": complex_product(),
    "block_scaled": block_scaled(),
    "block_scaled_staged": block_scaled(staged=True),
    "block_scaled_int8": block_scaled(n=72, dtype="int8", block=(1, 1, 32)),
    "block_scaled_int8_staged": block_scaled(dtype="int8", block=(16, 64, 128), staged=True),
    "row_scaled_int8": block_scaled(dtype="int8", block=(1, 1, 256)),
    "weighted": weighted(),
    "cross_entropy": cross_entropy(),
    "cross_entropy_ragged": cross_entropy(n=333),
    "mean_loss": mean_loss(),
    "layer_norm": layer_norm(),
    "router": router(),
    "head_norm": head_norm(),
    "gated_and_quantized": gated_and_quantized(),
    "best_match": best_match(),
    "best_match_short": best_match(n=50),
    "column_maxima": column_maxima(),
    "squared_error": squared_error(),
    "late_interaction": late_interaction(),
    "moments": moments(),
    "entropy": entropy(),
    "soft_labels": soft_labels(),
    "distillation": distillation(),
    "distillation_down_columns": distillation(300, 40, axis=0, dtype="bfloat16"),
    "contrastive": contrastive(),
    "added_products": added_products(),
    "low_rank_update": added_products(scale=0.3),
    "batch_statistics": after_a_convolution(
        _batch_statistics,
        lambda y: (y.mean((0, 1, 2), keepdims=True), y.var((0, 1, 2)) * y[..., 0].size),
    ),
    "global_pooling": after_a_convolution(
        lambda y: [topi.max(y, [1, 2])], lambda y: y.max((1, 2)), side=28, batch=2
    ),
    "window_pooling": after_a_convolution(
        lambda y: [topi.nn.pool2d(y, (2, 2), (2, 2), (1, 1), (0,) * 4, "max", layout="NHWC")],
        lambda y: y.reshape(3, 6, 2, 6, 2, 24).max((2, 4)),
    ),
    "masked_statistics": masked_statistics(),
    "masked_expectation": masked_expectation(),
}


def quantized(m=9, n=512, block=128, normed=True, dtype=HALF):
    """Each block of a row by its own largest element."""
    x, g = inputs = _inputs((m, n), (n,), dtype=dtype)
    squares = along_rows(
        te.sum, lambda i, j: x[i, j].astype(FLOAT) * x[i, j].astype(FLOAT), (m,), n, "Squares"
    )

    def scaled(i, j):
        value = x[i, j].astype(FLOAT) * g[j].astype(FLOAT)
        return value * te.rsqrt(squares[i] / n) if normed else value

    y = te.compute((m, n), scaled, "Scaled")
    top = along_rows(
        te.max, lambda i, b, r: te.abs(y[i, b * block + r]), (m, n // block), block, "Top"
    )
    scale = te.compute(top.shape, lambda i, b: top[i, b] / 448, "Scale")
    out = te.compute((m, n), lambda i, j: y[i, j] / scale[i, j // block], "Quantized")

    def answer(x, g):
        y = x * g / (np.sqrt((x * x).mean(1, keepdims=True)) if normed else 1)
        scale = abs(y).reshape(m, -1, block).max(2) / 448
        return y / scale.repeat(block, 1), scale

    return _example(inputs, [out, scale], answer)


def quantized_through_reshapes(m=6, n=256, block=32):
    """From TOPI's operators, with a residual that is a result too, and indices of mixed widths."""
    shape = [tirx.const(size, "int64") for size in (2, m, n)]
    x, y = inputs = _inputs(shape, shape, dtype=FLOAT)
    total = x + y
    centred = topi.reshape(total - topi.sum(total, 2, True) / n, (2, m, n // block, block))
    out = topi.reshape(centred / topi.max(topi.abs(centred), 3, True), x.shape)

    def answer(x, y):
        centred = (x + y - (x + y).mean(2, keepdims=True)).reshape(2, m, -1, block)
        return x + y, (centred / abs(centred).max(3, keepdims=True)).reshape(x.shape)

    return _example(inputs, [total, out], answer)


def group_norm(batch=3, groups=4, channels=6, pixels=40):
    (x,) = inputs = _inputs((batch, groups * channels, pixels), dtype=FLOAT)

    def over_group(term, name):
        c, p = te.reduce_axis((0, channels), "c"), te.reduce_axis((0, pixels), "p")
        return te.compute(
            (batch, groups),
            lambda n, g: te.sum(term(n, g, x[n, g * channels + c, p]), axis=[c, p]),
            name,
        )

    count = channels * pixels
    total = over_group(lambda n, g, v: v, "Total")
    spread = over_group(
        lambda n, g, v: (v - total[n, g] / count) * (v - total[n, g] / count), "Spread"
    )

    def normed(n, c, p):
        centred = x[n, c, p] - total[n, c // channels] / count
        return centred * te.rsqrt(spread[n, c // channels] / count)

    def answer(x):
        y = x.reshape(batch, groups, -1)
        return ((y - y.mean(2, keepdims=True)) / y.std(2, keepdims=True)).reshape(x.shape)

    return _example(inputs, [te.compute(x.shape, normed, "Normed")], answer)


def softmax_of_block_maxima(m=5, n=1536, block=16):
    """A whole row's reduction, one of each block, and another whole row's after that."""
    (x,) = inputs = _inputs((m, n), dtype=FLOAT)
    top = along_rows(te.max, x, (m,), n, "Top")
    peaks = along_rows(
        te.max, lambda i, b, r: x[i, b * block + r] - top[i], (m, n // block), block, "Peaks"
    )
    total = along_rows(
        te.sum, lambda i, j: te.exp(peaks[i, j // block]) * x[i, j] * x[i, j], (m,), n, "Total"
    )
    out = te.compute((m, n), lambda i, j: x[i, j] * peaks[i, j // block] / total[i], "Out")

    def answer(x):
        peaks = x.reshape(m, -1, block).max(2) - x.max(1, keepdims=True)
        wide = peaks.repeat(block, 1)
        return x * wide / (np.exp(wide) * x * x).sum(1, keepdims=True), peaks

    return _example(inputs, [out, peaks], answer)


def attention_with_statistics(heads=2, queries=70, keys=150, size=32, causal=True, again=False):
    """With each row's log-sum-exp and maximum. `again` computes them apart from the softmax."""
    q, k, v = inputs = _inputs((heads, queries, size), (heads, keys, size), (heads, keys, size))
    rows, shape = (heads, queries), (heads, queries, keys)

    def term(h, i, j, d):
        return q[h, i, d].astype(FLOAT) * k[h, j, d].astype(FLOAT)

    def masked(h, i, j):
        score = raw[h, i, j] * 0.25
        return tirx.if_then_else(j <= i, score, tirx.min_value(FLOAT)) if causal else score

    def statistics(name):
        top = along_rows(te.max, scores, rows, keys, f"{name}Top")
        powers = te.compute(shape, lambda *i: te.exp(scores(*i) - top(*i[:2])), f"{name}Powers")
        return top, powers, along_rows(te.sum, powers, rows, keys, f"{name}Total")

    def mixed(h, i, d, j):
        return weights[h, i, j].astype(FLOAT) * v[h, j, d].astype(FLOAT)

    raw = along_rows(te.sum, term, shape, size, "Raw")
    scores = te.compute(shape, masked, "Scores")
    top, powers, total = statistics("")
    weights = te.compute(shape, lambda *i: (powers(*i) / total(*i[:2])).astype(HALF), "Weights")
    out = along_rows(te.sum, mixed, (*rows, size), keys, "Mixed")
    top, _, total = statistics("Other") if again else (top, powers, total)
    lse = te.compute(rows, lambda *i: top(*i) + te.log(total(*i)), "Lse")

    def answer(q, k, v):
        scores = q @ k.swapaxes(1, 2) / 4
        scores = np.where(np.tri(queries, keys, dtype=bool) | (not causal), scores, -np.inf)
        return softmax(scores, 2) @ v, logsumexp(scores, 2), scores.max(2)

    example = _example(inputs, [out, lse, top], answer)
    return example._replace(floors=(2e-3, 0, 0))


def attending(count, then, answer, tokens=80, size=32):
    """`then` takes a function from queries and keys to scores, one from weights and values to
    their product, and the inputs."""
    inputs = _inputs(*[(tokens, size)] * count)

    def mixed(weights, v):
        narrow = topi.cast(weights, HALF)

        def term(i, d, j):
            return narrow[i, j].astype(FLOAT) * v[j, d].astype(FLOAT)

        return along_rows(te.sum, term, v.shape, tokens, "Mixed")

    outputs = then(mixed, *inputs)
    return _example(inputs, outputs, answer)._replace(floors=(4e-3,) * len(outputs))


def _with_sinks(mixed, q, k, v, sinks):
    scores, sink = (
        product(q, k),
        te.compute((q.shape[0], 1), lambda i, _: sinks[i, 0].astype(FLOAT)),
    )
    top = topi.maximum(topi.max(scores, 1, keepdims=True), sink)
    powers = topi.exp(scores - top)
    return [mixed(powers, v) / (topi.sum(powers, 1, keepdims=True) + topi.exp(sink - top))]


def _between_projections(mixed, x, w, k, v, z):
    """Each projection is narrow enough to make a chain with its neighbour, and take it away."""

    def projected(rows, weights, name):
        def term(i, j, d):
            return rows[i, d].astype(FLOAT) * weights[j, d].astype(FLOAT)

        return along_rows(te.sum, term, rows.shape, rows.shape[1], name)

    queries = topi.cast(projected(x, w, "Queries") / 8, HALF)
    attended = topi.cast(mixed(topi.nn.softmax(product(queries, k)), v), HALF)
    return [projected(attended, z, "Last") / 32]


def _rounded(x):
    return x.astype(HALF).astype(x.dtype)


def _one_softmax(then):
    return lambda mixed, q, k, *rest: then(mixed, topi.nn.softmax(product(q, k)), *rest)


def _weights(q, k):
    return softmax(q @ k.T, 1)


_soft = topi.nn.softmax
ATTENDING = {
    "sinks": attending(
        4, _with_sinks, lambda q, k, v, z: softmax(np.c_[q @ k.T, z[:, 0]], 1)[:, :-1] @ v
    ),
    "difference": attending(
        5,
        lambda mixed, q, k, a, b, v: [
            mixed(_soft(product(q, k)), v) - mixed(_soft(product(a, b, "Other")), v) * 0.5
        ],
        lambda q, k, a, b, v: (_weights(q, k) - _weights(a, b) / 2) @ v,
    ),
    "added_scores": attending(
        5,
        lambda mixed, q, k, a, b, v: [mixed(_soft(product(q, k) + product(a, b, "Other")), v)],
        lambda q, k, a, b, v: softmax(q @ k.T + a @ b.T, 1) @ v,
    ),
    "two_values": attending(
        4,
        _one_softmax(lambda mixed, weights, u, v: [mixed(weights, u), mixed(weights, v)]),
        lambda q, k, u, v: (_weights(q, k) @ u, _weights(q, k) @ v),
    ),
    "projected": attending(
        5,
        _between_projections,
        lambda x, w, k, v, z: _weights(_rounded(x @ w[:32].T / 8), k) @ v @ z[:32].T / 32,
    ),
    "weight_of_each_key": attending(
        3,
        _one_softmax(lambda mixed, weights, v: [mixed(weights, v), topi.sum(weights, 0)]),
        lambda q, k, v: (_weights(q, k) @ v, _weights(q, k).sum(0)),
    ),
}
"""Relatives of attention, none of which needs its scores in memory."""
SEVERAL_RESULTS = {
    "saved": gated_and_saved(),
    "saved_wide": gated_and_saved(130, 136, 64, FLOAT),
    "activation": with_activation(),
}
WITH_STATISTICS = {
    "causal": attention_with_statistics(),
    "one_query": attention_with_statistics(queries=1, keys=700, causal=False),
    "computed_twice": attention_with_statistics(again=True),
}
SEGMENTED = {
    "norm_then_blocks": quantized(),
    "norm_then_short_blocks": quantized(n=1056, block=32, dtype=FLOAT),
    "blocks_alone": quantized(normed=False),
    "through_reshapes": quantized_through_reshapes(),
    "group_norm": group_norm(),
    "between_rows": softmax_of_block_maxima(),
}
"""Rows whose stages split an axis in different ways. Each is one kernel."""
