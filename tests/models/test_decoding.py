"""What a decoding step comes to on Hopper. The launches run as plain loops on the CPU."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from tests.models.planning import Planned  # noqa: E402

pytestmark = pytest.mark.slow


def checked(function, *inputs):
    """The launches, once their results and their changes to the inputs are eager's."""
    planned, copies = Planned(function, *inputs), [each.clone() for each in inputs]
    torch.testing.assert_close(planned(*inputs), function(*copies), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(list(inputs), copies, rtol=1e-4, atol=1e-4)
    return planned.launches


def count(launches, is_wanted):
    return sum(any(map(is_wanted, launch.nodes)) for launch in launches)


def step(x, at, keys, values, *weights):
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (-1, 16)).transpose(1, 2)
        for w, b in zip(weights[:3], weights[3:], strict=True)
    )
    return (
        q.flip(-1) * q,
        keys.index_copy_(2, at, k.tanh()).sum(),
        values.index_copy_(2, at, v).sum(),
    )


@pytest.mark.parametrize(("batch", "products"), [(1, 1), (64, 1), (65, 3)])
def test_projections_of_few_rows_are_one_product_of_weights_where_they_lie(batch, products):
    torch.manual_seed(0)
    weights = [torch.randn(n, *rest) / 6 for rest in ((32,), ()) for n in (64, 32, 32)]
    caches = (torch.randn(batch, 2, 5, 16) for _ in range(2))
    launches = checked(step, torch.randn(batch, 1, 32), torch.tensor([3]), *caches, *weights)
    assert count(launches, lambda node: node.is_product) == products
    assert count(launches, lambda node: node.name == "concat") == 0


@pytest.mark.parametrize(("reads_the_first", "expected"), [(False, 1), (True, 2)])
def test_updates_share_a_launch_unless_one_reads_the_other(reads_the_first, expected):
    def update(x, at, keys, values):
        keys.index_copy_(0, at, x * 2)
        values.index_copy_(0, at, keys[:1] if reads_the_first else x + 1)
        return x.cos()

    caches = (torch.randn(6, 40) for _ in range(2))
    launches = checked(update, torch.randn(1, 40), torch.tensor([0]), *caches)
    assert count(launches, lambda node: node.update) == expected


@pytest.mark.parametrize(("queries", "copies"), [(1, 0), (100, 2)])
def test_few_queries_read_a_caches_pages_where_they_lie(queries, copies):
    def attend(q, keys, values, table):
        k, v = (each[table].flatten(1, 2).transpose(1, 2) for each in (keys, values))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    caches, table = (torch.randn(64, 16, 2, 32) for _ in range(2)), torch.randperm(64).view(2, 32)
    launches = checked(attend, torch.randn(2, 4, queries, 32), *caches, table - 5)
    assert count(launches, lambda node: node.name == "take") == copies


def block(norm, x, mixed, out, gain, gate, up, down):
    x = x + F.linear(mixed, out)
    y = norm(x, gain.shape, gain, eps=1e-5)
    return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


@pytest.mark.parametrize(
    ("norm", "rows", "expected"), [(F.rms_norm, 1, 3), (F.layer_norm, 16, 3), (F.rms_norm, 65, 4)]
)
def test_a_norm_of_few_rows_joins_its_products_and_leaves_its_residual_behind(norm, rows, expected):
    torch.manual_seed(0)
    shapes = [(rows, 272), (rows, 288), (272, 288), (272,), (288, 272), (288, 272), (272, 288)]
    inputs = [
        torch.randn(each).half() / (1 if n in (0, 1, 3) else 16) for n, each in enumerate(shapes)
    ]
    planned = Planned(partial(block, norm), *inputs)
    assert len(planned.launches) == expected
    exact = block(norm, *(each.double() for each in inputs))
    torch.testing.assert_close(planned(*inputs).double(), exact, rtol=5e-3, atol=1e-2)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_pooling_before_a_classifier_keeps_its_own_kernel(batch):
    """Every block of the product would pool all the channels again."""
    x, weight = torch.randn(batch, 512, 49).half(), torch.randn(300, 512).half()
    assert len(Planned(lambda x, w: F.linear(x.mean(-1), w), x, weight).launches) == 2
