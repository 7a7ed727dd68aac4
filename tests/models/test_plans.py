"""What small programs come to on an H100: few kernels, and little through memory."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from autosched.analysis import accept  # noqa: E402
from autosched.hardware import describe  # noqa: E402
from autosched.intrinsics.catalog import select  # noqa: E402
from autosched.search.setup import make_space  # noqa: E402
from autosched.tir import ir  # noqa: E402
from tests.models.planning import H100, Planned  # noqa: E402

INF = float("inf")
pytestmark = pytest.mark.slow


def kernels_of(planned):
    """The first stage of each, as the rules divide them."""
    spaces = (
        make_space(accept(x.func), describe(H100), None, select(None)) for x in planned.launches
    )
    return [part["none"].contexts[0] for space in spaces for part in space.forms()]


def activations(x):
    return F.hardswish(F.hardswish(F.elu(F.mish(F.softplus(x + x.sin() ** 2)))))


def divergence(x, y):
    return F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean")


def loss(x):
    return F.cross_entropy(x, x[:, 0].long().clamp(0, 3))


def norm_of_a_map(x):
    return F.group_norm(x.relu() + 1, 2)


def joined(x, y):
    return torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), y], 1).relu()


@pytest.mark.parametrize(
    ("function", "shapes", "most_kernels"),
    [
        (activations, [(512, 1024)], 1),
        (F.smooth_l1_loss, [(512, 1024)] * 2, 1),
        (divergence, [(512, 1024)] * 2, 3),
        (F.cosine_similarity, [(512, 1024)] * 2, 2),
        (loss, [(512, 1024)], 4),
        (norm_of_a_map, [(1, 8, 256, 256)], 2),
        (lambda x: F.max_pool1d(F.elu(x), 3, 2), [(4, 32, 4001)], 1),
        (lambda x: x.max(1), [(64, 128, 65)], 1),
        (joined, [(2, 16, 64, 64), (2, 8, 128, 128)], 1),
        (lambda x: F.pad(x.flip(1), (2, 2), "reflect").tanh(), [(512, 1024)], 1),
    ],
)
def test_nothing_large_goes_through_memory(function, shapes, most_kernels):
    torch.manual_seed(0)
    planned = Planned(function, *(inputs := [torch.randn(shape) for shape in shapes]))
    torch.testing.assert_close(planned(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    results = {view.node for call in planned.calls for view in call.plan.outputs}
    made = {view.node for launch in planned.launches for view in launch.outputs}
    assert all(node.size <= 1024 for node in made - results) and not planned.left
    assert len(kernels_of(planned)) <= most_kernels


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "function",
    [lambda x: F.group_norm(x, 2), lambda x: F.layer_norm(x, x.shape[1:]), lambda x: x.var((2, 3))],
    ids=["group", "layer", "variance"],
)
def test_the_variance_of_a_long_row_takes_one_pass_and_does_not_cancel(function, order):
    x = (torch.randn(1, 6, 130, 130) + 3000).contiguous(memory_format=order)
    planned = Planned(function, x)
    torch.testing.assert_close(planned(x).double(), function(x.double()), rtol=1e-3, atol=1e-3)
    sums = [
        y
        for each in planned.launches
        for y in each.nodes
        if y.reduction and y.iterations == x.numel()
    ]
    assert len(sums) == 2 and all(y.origin is not None for x in sums for y in x.sources.values())


@pytest.mark.parametrize(
    "norm",
    [
        F.instance_norm,
        lambda y: F.rms_norm(y, [18]),
        lambda y: F.layer_norm(y, [18]),
        lambda y: y.softmax(3),
    ],
    ids=["instance", "rms", "layer", "softmax"],
)
def test_a_convolution_before_a_norm_stores_the_results_layout(norm):
    def function(x, w):
        return norm(F.conv2d(x, w))

    planned = Planned(function, *(inputs := (torch.randn(2, 8, 20, 20), torch.randn(16, 8, 3, 3))))
    torch.testing.assert_close(planned(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    *_, conv, norm = planned.launches
    assert conv.outputs[0].shape == (2, 16, 18, 18)
    assert "copy" not in [node.name for node in norm.nodes]


def thin_then_wide(x, thin, wide):
    return F.conv_transpose2d(F.conv2d(x, thin, groups=16) + 1, wide)


def rows_then_a_norm(x, w):
    return F.rms_norm(F.conv2d(x, w).sin().logsumexp(1), [62])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (thin_then_wide, [(2, 64, 40, 40), (16, 4, 3, 3), (16, 16, 3, 3)]),
        (rows_then_a_norm, [(2, 8, 64, 64), (32, 8, 3, 3)]),
    ],
)
def test_what_passes_between_kernels_keeps_its_16_bits(function, shapes):
    torch.manual_seed(0)
    planned = Planned(function, *(inputs := [torch.randn(x).half() / 8 for x in shapes]))
    wanted = function(*(x.float() for x in inputs))
    torch.testing.assert_close(planned(*inputs).float(), wanted, rtol=1e-2, atol=1e-2)
    assert {x.node.dtype for each in planned.launches for x in each.outputs} == {"float16"}
    assert all(sum(x.is_product for x in each.nodes) < 2 for each in planned.launches)


@pytest.mark.parametrize("fold", [torch.sum, torch.mean, torch.amax, torch.var, torch.argmax])
def test_a_reduction_of_an_upsampled_row_takes_each_element_once(fold):
    def function(x):
        return fold(F.interpolate(x, scale_factor=3).tanh(), 2)

    planned = Planned(function, x := torch.randn(2, 3, 50))
    torch.testing.assert_close(planned(x), function(x))
    most = max(node.iterations for launch in planned.launches for node in launch.nodes)
    assert most == x.numel() or fold is torch.argmax


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "function",
    [F.softplus, F.mish, F.elu, F.selu, F.hardswish, F.hardsigmoid, torch.expm1, torch.log1p],
)
def test_a_shorter_formula_is_within_a_rounding(function, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype if dtype.itemsize == 2 else torch.bfloat16)
    x = x[x.isfinite()].to(dtype)
    got, wanted, kind = Planned(function, x)(x), function(x.double()), torch.finfo(dtype)
    units = 1 if dtype.itemsize == 2 else 8
    limits = {"rtol": units * kind.eps, "atol": kind.tiny * (128 if kind.tiny < 1e-30 else 2**-10)}
    torch.testing.assert_close(got, wanted.to(dtype), equal_nan=True, **limits)


def by_pytorchs_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask)


def by_a_safe_softmax(q, k, v, mask):
    return torch._safe_softmax(torch.where(mask, q @ k.mT * 0.25, -INF), -1) @ v


def by_einsums(q, k, v, mask):
    scores = torch.einsum("bhid,bhjd->bhij", q, k).float().masked_fill(~mask, -1e9) / 4
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1).to(v.dtype), v)


@pytest.mark.parametrize("function", [by_pytorchs_math, by_a_safe_softmax, by_einsums])
def test_attention_is_one_chain_however_it_is_spelt(function):
    torch.manual_seed(0)
    mask = (torch.arange(64) < torch.tensor([[50], [0]]))[:, None, None].expand(2, 1, 64, 64)
    inputs = *torch.randn(3, 2, 2, 64, 16).half(), mask
    planned = Planned(function, *inputs)
    torch.testing.assert_close(planned(*inputs), function(*inputs), rtol=1e-2, atol=1e-2)
    (context,) = kernels_of(planned)
    (first,) = context.chain.firsts
    assert {ir.dtype_of(x.value) for x in (first.a, first.b, context.chain.c)} == {"float16"}
