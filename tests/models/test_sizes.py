"""One compile for every size, through `torch.compile` on the CPU."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn, randn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from autosched.hardware import describe  # noqa: E402
from autosched.logs import read_log  # noqa: E402
from autosched.lowering import compile_plain  # noqa: E402
from autosched.relax import kernels  # noqa: E402
from autosched.torch import backend, explain, running  # noqa: E402
from tests.models.planning import H100  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning"),
]


@pytest.fixture
def built(monkeypatch):
    """The kernels of each compile."""
    found, build = [], kernels.Kernels.tune_and_build

    def counted(self, time_limit):
        found.append(self.listed)
        return build(self, time_limit)

    monkeypatch.setattr(kernels.Kernels, "tune_and_build", counted)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield found


@pytest.fixture
def plain(built, monkeypatch):
    """They are fused as for an H100, and then run as plain loops."""

    def build(_, name, func, *rest):
        return autosched.Kernel(compile_plain(func, describe("cpu")))

    monkeypatch.setattr(kernels._Builder, "build", build)
    monkeypatch.setattr(kernels, "is_worth_workers", lambda _: False)
    monkeypatch.setattr(running, "describe", lambda _: describe(H100))
    return built


def compiled(function, log, dynamic=True, **options):
    return torch.compile(
        function, backend=backend, dynamic=dynamic, options={"log": log, **options}
    )


def checked(call, function, *inputs):
    """Its listing."""
    copies, results = [x.clone() if torch.is_tensor(x) else x for x in inputs], []
    listing = explain(lambda: results.append(call(*inputs)))
    torch.testing.assert_close(results[0], function(*copies), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(list(inputs), copies)
    return listing


def attend(q, k, v, keys, values):
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True), keys, values


def assign(cache, x, start):
    cache[:, start : start + x.shape[1]] = x
    return cache[:, : start + x.shape[1]].sum(1)


def block():
    layers = nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).eval()


# PyTorch 2.11 itself compiles again when the remainder of a pooled side changes.
WIDTH_STEP = 3 if torch.__version__ >= "2.13" else 8
PROGRAMS = {
    "reductions": (
        lambda x: (x.softmax(1) * x.shape[1] ** -0.5 + 0.25, x.var(0), x.argmax(1)),
        lambda n: [randn(n, n + 3)],
    ),
    "slices": (
        lambda x: (x[:, 1:] - x[:, :-1], x[::2, -1] * 2, torch.cat([x.flip(1), x.tril()], 1)),
        lambda n: [randn(n + 2, n + 5)],
    ),
    "reshapes": (
        lambda x: x.transpose(0, 1).reshape(-1, 2 * x.shape[0]).exp().T.flatten().cumsum(0),
        lambda n: [randn(n, n + 1, 2)],
    ),
    "lookups": (
        lambda x, at: (x.gather(1, at), F.cross_entropy(x, at[:, 0])),
        lambda n: [randn(n, n + 3), torch.randint(n + 3, (n, n + 1))],
    ),
    "hashed": (
        lambda x: x[torch.arange(len(x), device=x.device) * 1_000_000_007 % len(x)] + 1,
        lambda n: [randn(n + 1)],
    ),
    "gaps": (lambda x, y: x * y, lambda n: [randn(n, n + 9)[:, 2 : n + 5], randn(n + 3, n).T]),
    "in_place": (assign, lambda n: [torch.ones(2, 32, 3), randn(2, n, 3), n + 1]),
    "images": (block(), lambda n: [randn(n, 8, 4 * n + 9, WIDTH_STEP * n + 14)]),
    "repeats": (nn.InstanceNorm1d(3, affine=True), lambda n: [randn(n, 3, n + 2)]),
    "doubled": (
        lambda x: F.interpolate(x, scale_factor=2).relu(),
        lambda n: [randn(2, 3, n, n + 1)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_every_size(name, plain, log):
    function, inputs = PROGRAMS[name]
    call = compiled(function, log)
    for n in (6, 4, 13):
        text = str(checked(call, function, *inputs(n)))
    assert len(plain) == 1 and "alone" not in text and "Left to PyTorch" not in text


def test_attention_over_a_growing_cache_is_one_chain_on_an_h100(plain, log):
    call = compiled(attend, log)
    for batch, length in ((3, 5), (8, 6), (2, 70)):
        shapes = [(batch, heads, 1, 64) for heads in (4, 2, 2)] + [(batch, 2, length, 64)] * 2
        given = [randn(each).half() for each in shapes]
        torch.testing.assert_close(call(*given), attend(*given), atol=5e-3, rtol=5e-3)
    ((copy, attention),) = plain
    assert copy.calls == 2
    for each in (copy, attention):
        kernel = autosched.build(
            each.func, H100, shapes=dict(zip(each.shapes, (32, 512), strict=True))
        )
        for size in (1, 7, 1023):
            chosen = kernel._binary.chosen(dict.fromkeys(each.shapes, size))
            # Each kernel is declared and then defined. A second may join the parts of split keys.
            assert chosen.source.count("__global__") <= 4 and "main_plain" not in chosen.entry


def test_an_operator_that_needs_a_number_gets_only_that(plain, log):
    def function(x):
        return x.sort(1).values

    call = compiled(function, log)
    for shape in ((3, 5), (9, 5), (4, 6), (7, 5)):
        text = str(checked(call, function, randn(shape)))
    assert len(plain) == 2 and "x.size()[1] is compiled for 5 alone: sort needs it" in text


def test_sizes_that_were_equal_by_chance_may_part(plain, log):
    def function(x, y):
        return x.sum(0) + y.sum(0)

    call = compiled(function, log, dynamic=None)
    for rows in ((3, 3), (5, 5), (4, 6), (7, 2)):
        x, y = (randn(n, 2) for n in rows)
        torch._dynamo.mark_dynamic(x, 0), torch._dynamo.mark_dynamic(y, 0)
        checked(call, function, x, y)
    assert len(plain) == 2


def test_a_float_is_a_constant_until_it_changes(plain, log):
    def function(x, gain):
        return x * gain

    call = compiled(function, log)
    listings = [checked(call, function, randn(5), gain) for gain in (0.5, 0.5, 1.5, 2.5)]
    assert len(plain) == 2 and [len(x.kernels[0].inputs) for x in listings] == [1, 1, 2, 2]


def test_what_is_left_to_pytorch_is_told_the_sizes(plain, log):
    def function(x):
        return x.exp().view(x.shape[0] * x.shape[1]).lgamma() + x.shape[0], 2 * x.shape[1]

    call = compiled(function, log)
    assert all("lgamma" in str(checked(call, function, randn(n, n + 1))) for n in (3, 8))
    assert len(plain) == 1


def test_an_index_is_checked_against_this_calls_size(plain, log):
    call, at = compiled(lambda x, at: x[at] * 2, log), torch.tensor([0, 6])
    call(randn(7), at)
    with pytest.raises(IndexError, match="out of range"):
        call(randn(6), at)
    assert len(plain) == 1


def test_a_marked_range_is_tuned_once(built, log):
    model, x = nn.Linear(8, 8), randn(5, 8)
    torch._dynamo.mark_dynamic(x, 0, min=3, max=40)
    call = compiled(model, log, dynamic=None, trials=2)
    assert "from 3 to 40" in str(checked(call, model, x))
    listing = checked(call, model, randn(33, 8))
    assert len(built) == 1 and list(built[0][0].shapes.values()) == [(3, 40)]
    assert listing.kernels[0].tuned and all(x.trial.sizes for x in read_log(log).records)


def test_a_size_that_was_tuned_alone_keeps_its_kernel(built, log):
    checked(compiled(torch.relu, log, dynamic=False, trials=1), torch.relu, randn(5))
    torch.compiler.reset()
    call = compiled(torch.relu, log)
    listings = [checked(call, torch.relu, randn(n)) for n in (5, 6, 7, 5)]
    assert [each.kernels[0].tuned for each in listings] == [True, False, False, True]
    assert len(built) == 3


def test_a_second_compile_neither_fuses_nor_searches(built, log, monkeypatch):
    def function(x):
        return (x * torch.arange(4).exp()).sum(1)

    checked(compiled(function, log, dynamic=False), function, randn(3, 4))
    torch.compiler.reset()
    monkeypatch.setattr(running, "plan_region", None)
    monkeypatch.setattr(kernels, "best_kernel", None)
    assert checked(compiled(function, log, dynamic=False), function, randn(3, 4)).kernels
