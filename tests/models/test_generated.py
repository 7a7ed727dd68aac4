"""Random PyTorch programs that branch, look up and change their inputs give what eager gives."""

from random import Random

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from autosched.graph import recomputing, statistics  # noqa: E402
from tests.models.planning import Planned  # noqa: E402

STEPS = (
    *(lambda x, y, n: x + y, lambda x, y, n: x * y.sigmoid(), lambda x, y, n: F.mish(x)) * 2,
    lambda x, y, n: x.softmax(n),
    lambda x, y, n: x.log_softmax(n) * y.softmax(n),
    lambda x, y, n: x - y.mean(n, keepdim=True),
    lambda x, y, n: x / (y.var((n, (n + 1) % 4), keepdim=True) + 1),
    lambda x, y, n: x + (x.softmax(n) * y).sum(),
    lambda x, y, n: x + y.gather(n, x.argmax(n, keepdim=True)),
    lambda x, y, n: F.group_norm(x, 2) + F.layer_norm(y, y.shape[max(n, 1) :]),
    lambda x, y, n: F.avg_pool2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), 3, 2, 1),
    lambda x, y, n: F.conv2d(x, y.flatten()[:324].view(6, 6, 3, 3) / 8, padding=1),
    lambda x, y, n: x.flip(n).roll(1, n).transpose(2, 3),
    lambda x, y, n: torch.cat([x[:, :2], y[:, 2:].tanh()], 1),
    lambda x, y, n: x.index_copy(1, torch.arange(1, 5, 2), y[:, :2]),
    lambda x, y, n: x.mul_(y.tanh()),
    lambda x, y, n: (x[:, 1:3].copy_(y[:, 3:5] * 2), x)[1],
    lambda x, y, n: (x.select(n, 1).add_(1), y + x)[1],
)


def program(seed):
    def function(*inputs):
        rng, pool = Random(seed), list(inputs)
        for _ in range(rng.randint(3, 8)):
            pool.append(
                rng.choice(STEPS)(rng.choice(pool[-3:]), rng.choice(pool), rng.randrange(4))
            )
        return pool[-1] * 1, rng.choice(pool).amax(rng.randrange(4))

    return function


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), 33, 87])
def test_a_random_program_matches_eager(seed, monkeypatch):
    """With the choices that large tensors get."""
    monkeypatch.setattr(recomputing, "_LEAST_BYTES", 0)
    monkeypatch.setattr(statistics, "_SHORT", 8)
    monkeypatch.setattr(statistics, "_ONE_BLOCK", 8)
    torch.manual_seed(seed)
    x, y = torch.randn(2, 2, 6, 7, 7)
    inputs = x.clone(), y.contiguous(memory_format=torch.channels_last)
    planned, wide = Planned(program(seed), *inputs), [each.double() for each in inputs]
    got, wanted = (planned(*inputs), inputs), (program(seed)(*wide), wide)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, check_dtype=False)
