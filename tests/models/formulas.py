"""Functions as people write them, whose large intermediates need not be stored."""

from math import inf

import torch
from torch.nn import functional as F

from tests.models.training import wide


def attention(weights):
    """`weights` takes the scores and one sink for each row. It may give further results."""

    def function(q, k, v, sinks):
        scores = q @ k.mT * 0.25
        found = weights(scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1))
        first, *others = found if isinstance(found, tuple) else [found]
        return first.to(v.dtype) @ v, *others

    return function


def attention_inputs(dtype, queries=70, keys=90, device="cpu"):
    torch.manual_seed(0)
    shapes = (2, 3, queries, 16), (2, 3, keys, 16), (2, 3, keys, 16), (3,)
    return [(torch.randn(shape) + 2 * (len(shape) == 1)).to(device, dtype) for shape in shapes]


def _later(x):
    """The first three rows see nothing."""
    rows, keys = (torch.arange(n, device=x.device) for n in x.shape[-2:])
    return keys > rows[:, None] - 3


def _shifted_with_sinks(x, sinks):
    both = torch.cat([x.masked_fill(_later(x), -inf), sinks], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1]


def _from_its_logarithm(x, _):
    total = x.logsumexp(-1)
    return (x - total[..., None]).exp(), total


def _with_its_logarithm(x, _):
    hidden = _later(x)
    x = x.masked_fill(hidden, -inf)
    return wide(x).softmax(-1).masked_fill(hidden, 0), wide(x).logsumexp(-1, keepdim=True)


def _in_base_two(x, _):
    powers = (x - x.amax(-1, keepdim=True)).exp2()
    return powers / powers.sum(-1, keepdim=True)


SOFTMAXES = {
    "shifted": lambda x, _: wide(x - x.amax(-1, keepdim=True).detach()).softmax(-1),
    "shifted_with_sinks": _shifted_with_sinks,
    "sinks_first": lambda x, s: torch.cat([s, x], -1).softmax(-1)[..., 1:],
    "several_sinks": lambda x, s: torch.cat([s, x, s - 1, s * 2], 3).softmax(3)[..., 1:-2],
    "padded": lambda x, _: F.pad(wide(x), (1, 2), value=3).softmax(-1).to(x.dtype)[..., 1:-2],
    "from_log_softmax": lambda x, _: x.log_softmax(-1).exp(),
    "from_its_logarithm": _from_its_logarithm,
    "with_its_logarithm": _with_its_logarithm,
    "scaled_by_its_logarithm": lambda x, s: x.softmax(-1) * (x.logsumexp(-1, True) - s).sigmoid(),
    "in_base_two": _in_base_two,
    "masked_twice": lambda x, _: (
        x.masked_fill(_later(x), -inf).softmax(-1).masked_fill(_later(x), 0)
    ),
}
NEAR_MISSES = {
    "shifted_by_columns": lambda x, _: (x - x.amax(-2, keepdim=True)).softmax(-1),
    "shifted_by_other_rows": lambda x, _: (x - x.amax(-1).unsqueeze(-2)).softmax(-1),
    "shifted_along_columns": lambda x, _: (x - x.amax(-1, keepdim=True)).softmax(-2),
    "shifted_twice_as_far": lambda x, _: x.sub(x.logsumexp(-1, True), alpha=2).exp(),
    "another_logarithm": lambda x, _: (x - (x * 2).logsumexp(-1, True)).exp(),
    "logarithm_of_columns": lambda x, _: (x.softmax(-1), x.logsumexp(-2)),
    "log_softmax_of_columns": lambda x, _: x.log_softmax(-2).exp(),
    "the_sink_is_kept": lambda x, s: torch.cat([x, s], -1).softmax(-1)[..., 1:],
    "the_padding_is_kept": lambda x, _: F.pad(x, (1, 0)).softmax(-1)[..., :-1],
    "sinks_beside_columns": lambda x, s: torch.cat([x, s], -1).softmax(-2)[..., :-1],
    "the_sink_is_a_result": lambda x, s: (
        (p := torch.cat([x, s], -1).softmax(-1))[..., :-1],
        p[..., -1],
    ),
}
"""They look like those, and are not. Their scores are square."""


def _gaps(a, b):
    return a[:, None] - b


def chamfer(a, b):
    squares = _gaps(a, b).square().sum(-1)
    return squares.amin(0).mean() + squares.amin(1).mean()


PAIRWISE = {
    "chamfer": chamfer,
    "nearest": lambda a, b: _gaps(a, b).norm(dim=-1).argmin(1),
    "within_a_cube": lambda a, b: (_gaps(a, b).abs().amax(-1) < 1).sum(1),
    "smoothed": lambda a, b: (torch.exp(-_gaps(a, b).square().mean(-1)) * b[:, 0]).sum(1),
    "volumes": lambda a, b: _gaps(a, b).prod(-1).logsumexp(0),
}
"""Of two sets of points."""


def contrastive(a, b):
    return F.cross_entropy(wide(a @ b.T), torch.arange(len(a), device=a.device))


PICKED = {
    "diagonal": contrastive,
    "first_column": lambda a, b: wide(a @ b.T).log_softmax(1)[:, 0].mean(),
    "worst_of_the_diagonal": lambda a, b: wide(a @ b.T * 0.5).log_softmax(1).diagonal().amin(),
}
"""Losses whose classes are known beforehand."""

CROPPED = {
    "causal": (
        lambda x, w, b: F.conv1d(x, w, b, padding=8, dilation=4)[..., :-8].relu(),
        [(2, 16, 128), (16, 16, 3), (16,)],
    ),
    "depthwise": (
        lambda x, w, b: F.silu(F.conv1d(x, w, b, padding=3, groups=16)[..., :-3]),
        [(2, 16, 128), (16, 1, 4), (16,)],
    ),
    "depthwise_by_token": (
        lambda x, w, b: F.silu(F.conv1d(x.mT, w, b, padding=3, groups=16)[..., 3:].mT),
        [(2, 128, 16), (16, 1, 4), (16,)],
    ),
    "transposed": (
        lambda x, w, b: F.elu(F.conv_transpose1d(x, w, b, 4)[..., 3:-1]),
        [(2, 16, 64), (16, 16, 8), (16,)],
    ),
    "rows_and_filters": (
        lambda x, w, b: F.conv2d(x, w, b, padding=(2, 1))[:, 8:, 1:-1].tanh(),
        [(2, 16, 16, 16), (24, 16, 3, 3), (24,)],
    ),
}
"""Convolutions of which a part is used, with their inputs' shapes."""


def _folded(a, b):
    """Rows of the turned outer product, four at a time."""
    return (a[:, None] * b).T.reshape(len(b) // 4, -1).abs().amax(1)


HUGE = {
    "folded": (_folded, lambda a, b: a.abs().max() * b.abs().view(-1, 4).amax(1)),
    "mean": (lambda a, b: _gaps(a, b).mean(), lambda a, b: a.mean() - b.mean()),
    "variance": (
        lambda a, b: _gaps(a, b).var(correction=0),
        lambda a, b: a.var(correction=0) + b.var(correction=0),
    ),
    "farthest": (
        lambda a, b: _gaps(a, b).abs().argmax(1),
        lambda a, b: torch.where(a - b.min() > b.max() - a, b.argmin(), b.argmax()),
    ),
}
"""Of two long vectors, each with a way to its result that takes no matrix."""


def huge_inputs(device="cpu"):
    """They have over 2³¹ pairs. The last elements stand out, and a lost carry would miss them."""
    torch.manual_seed(0)
    a, b = torch.randn(2**15 + 8, device=device) + 1, torch.randn(2**16, device=device)
    a[-1], b[-1] = 9, 7
    return a, b
