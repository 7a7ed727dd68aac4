"""Functions whose intermediates stay on chip, through the backend on the device."""

import pytest

torch = pytest.importorskip("torch")

from autosched.torch import build  # noqa: E402
from tests.models import formulas  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The log")]


def check(function, inputs, log, close, reference=None):
    fast = build(function, *inputs, log=log)
    assert "Left to PyTorch" not in str(fast)
    wanted = (reference or function)(*(each.double() for each in inputs))
    torch.testing.assert_close(fast(*inputs), wanted, rtol=close, atol=close, check_dtype=False)


@pytest.mark.parametrize("name", formulas.SOFTMAXES)
def test_attention_matches_float64_however_its_softmax_is_spelt(name, log):
    inputs = formulas.attention_inputs(torch.float16, 520, 600, "cuda")
    check(formulas.attention(formulas.SOFTMAXES[name]), inputs, log, 1e-2)


@pytest.mark.parametrize("name", formulas.PAIRWISE)
def test_work_on_pairs_of_points_matches_float64(name, log):
    torch.manual_seed(0)
    inputs = [torch.randn(n, 3).cuda() for n in (700, 600)]
    check(formulas.PAIRWISE[name], inputs, log, 1e-4)


@pytest.mark.parametrize("name", formulas.PICKED)
def test_a_loss_with_known_classes_matches_float64(name, log):
    torch.manual_seed(0)
    inputs = [torch.randn(n, 64).half().cuda() / 2 for n in (2000, 4100)]
    check(formulas.PICKED[name], inputs, log, 1e-2)


@pytest.mark.parametrize("name", formulas.CROPPED)
def test_a_cropped_convolution_matches_float64(name, log):
    torch.manual_seed(0)
    function, shapes = formulas.CROPPED[name]
    check(function, [torch.randn(shape).half().cuda() / 4 for shape in shapes], log, 1e-2)


@pytest.mark.parametrize("name", formulas.HUGE)
def test_an_intermediate_may_have_more_elements_than_32_bits_count(name, log):
    function, shortcut = formulas.HUGE[name]
    check(function, formulas.huge_inputs("cuda"), log, 1e-4, shortcut)


def test_so_may_attentions_scores(log):
    def attention(q, k, v):
        return (q @ k.mT * 0.125).softmax(-1) @ v

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 33, 8192, 64, device="cuda").half()
    last = build(attention, q, k, v, log=log)(q, k, v)[-1]
    wanted = attention(*(each[-1].double() for each in (q, k, v)))
    torch.testing.assert_close(last.double(), wanted, rtol=1e-2, atol=1e-3)
