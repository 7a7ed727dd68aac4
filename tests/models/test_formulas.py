"""However a function is spelt, and however large, its intermediates stay on chip."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from autosched.torch.taking import Operators  # noqa: E402
from tests.models import formulas  # noqa: E402
from tests.models.planning import H100, Planned  # noqa: E402
from tests.models.test_plans import kernels_of  # noqa: E402
from tests.support.emulator import emulate  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The log")]
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def checked(function, inputs):
    planned = Planned(function, *inputs)
    assert_close(planned(*inputs), function(*inputs))
    assert not planned.left
    return planned


def largest_stored(planned):
    return max(view.node.size for launch in planned.launches for view in launch.outputs)


def without_data(function, *shapes, dtype=torch.bfloat16):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return Planned(function, *inputs, operators=Operators(torch.device("meta")))


@pytest.mark.parametrize("name", formulas.SOFTMAXES)
def test_attention_stores_no_scores_however_its_softmax_is_spelt(name):
    function = formulas.attention(formulas.SOFTMAXES[name])
    checked(function, formulas.attention_inputs(torch.float32))
    planned = Planned(function, *(inputs := formulas.attention_inputs(torch.float16)))
    assert largest_stored(planned) <= inputs[0].numel()
    assert sum(bool(each.chain) for each in kernels_of(planned)) == 1


@pytest.mark.parametrize("name", formulas.SOFTMAXES)
def test_such_a_chain_is_right_on_hopper(name):
    function = formulas.attention(formulas.SOFTMAXES[name])
    planned = Planned(function, *(inputs := formulas.attention_inputs(torch.float16)))

    def emulated(func):
        (schedule,) = autosched.sample(func, H100, 1)
        return lambda *tensors: emulate(schedule, [each.numpy() for each in tensors])

    planned.kernel_for = emulated
    wanted = function(*(each.double() for each in inputs))
    assert_close(planned(*inputs), wanted, rtol=1e-2, atol=1e-2, check_dtype=False)


@pytest.mark.parametrize("name", formulas.NEAR_MISSES)
def test_what_only_looks_like_such_a_softmax_keeps_its_result(name):
    function = formulas.attention(formulas.NEAR_MISSES[name])
    checked(function, formulas.attention_inputs(torch.float32, 40, 40))


@pytest.mark.parametrize("name", ["shifted_with_sinks", "padded", "with_its_logarithm"])
def test_one_such_chain_serves_every_length(name, log):
    torch.compiler.reset()
    function = formulas.attention(formulas.SOFTMAXES[name])
    fast = torch.compile(function, backend="autosched", options={"log": log})
    first, second = (formulas.attention_inputs(torch.float32, n, n + 9) for n in (70, 101))
    for each in first[:3]:
        torch._dynamo.mark_dynamic(each, 2)
    listing = autosched.torch.explain(fast, *first)
    assert len(listing.kernels) == 1 and "alone" not in str(listing)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(fast(*second), function(*second))


@pytest.mark.parametrize("name", formulas.PAIRWISE)
def test_the_distances_between_points_are_not_stored(name):
    torch.manual_seed(0)
    planned = checked(formulas.PAIRWISE[name], [torch.randn(n, 3) for n in (700, 600)])
    assert largest_stored(planned) <= 700
    assert len(kernels_of(planned)) == len(planned.launches)


@pytest.mark.parametrize("name", formulas.CROPPED)
def test_a_convolution_computes_only_what_is_read_of_it(name):
    torch.manual_seed(0)
    function, shapes = formulas.CROPPED[name]
    planned = checked(function, inputs := [torch.randn(shape) for shape in shapes])
    (convolution,) = (x for x in planned.launches[-1].nodes if x.name == "conv")
    assert convolution.size == function(*inputs).numel()


@pytest.mark.parametrize(
    "then",
    [
        lambda y: y[..., :-2].relu() + y[..., 2:].tanh(),
        lambda y: y[..., :-2] * y[..., 2:],
        lambda y: y[..., 1:-1].flip(-1).relu(),
        lambda y: y[..., ::2].relu(),
        lambda y: y[:, 1].relu(),
        lambda y: y.flatten(1)[:, 3:25].relu(),
        lambda y: F.pad(y[..., 3:], (1, 0)).tanh(),
        lambda y: (y[..., :-2].relu(), y),
    ],
)
def test_a_convolution_that_is_not_read_as_one_box_keeps_its_result(then):
    torch.manual_seed(0)
    inputs = torch.randn(2, 8, 22), torch.randn(8, 1, 3)
    checked(lambda x, w: then(F.conv1d(x, w, groups=8)), inputs)


def test_a_bilinear_layer_is_one_kernel():
    torch.manual_seed(0)
    shapes = (50, 32), (50, 24), (16, 32, 24), (16,)
    checked(F.bilinear, [torch.randn(shape) for shape in shapes])
    planned = without_data(F.bilinear, (4096, 128), (4096, 64), (256, 128, 64))
    assert largest_stored(planned) == 4096 * 256


@pytest.mark.parametrize("name", formulas.PICKED)
def test_a_loss_with_known_classes_stores_no_logits(name):
    torch.manual_seed(0)
    checked(formulas.PICKED[name], [torch.randn(n, 32) for n in (300, 520)])
    assert largest_stored(without_data(formulas.PICKED[name], (4096, 64), (8192, 64))) <= 4096


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(1, 32, 8192, 128)] * 3),
        (formulas.contrastive, [(32768, 1024), (131072, 1024)]),
        (lambda x, w: (x @ w.T).argmax(1), [(131072, 128), (32768, 128)]),
        (lambda a, b: (a[:, :, None] + b).amin(1), [(2048, 2048)] * 2),
        (formulas.chamfer, [(65536, 3)] * 2),
    ],
)
def test_an_intermediate_may_have_more_elements_than_32_bits_count(function, shapes):
    planned = without_data(function, *shapes)
    assert not planned.left and largest_stored(planned) <= 1 << 25


@pytest.mark.parametrize("name", formulas.HUGE)
def test_such_an_intermediate_gives_the_right_result(name, log):
    (function, shortcut), inputs = formulas.HUGE[name], formulas.huge_inputs()
    # Were PyTorch to run it, it would take gigabytes.
    assert not without_data(function, *(each.shape for each in inputs), dtype=torch.float32).left
    assert_close(autosched.torch.build(function, *inputs, log=log)(*inputs), shortcut(*inputs))


@pytest.mark.parametrize("then", [torch.argmax, torch.flatten, partial(torch.cumsum, dim=1)])
def test_what_would_count_past_32_bits_is_left_to_pytorch(then):
    planned = without_data(lambda a, b: then(a * b).sin(), (1 << 16, 1), (1 << 15,))
    assert planned.left
