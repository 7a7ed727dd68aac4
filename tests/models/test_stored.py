"""Graphs that a later process takes whole from the cache."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from autosched.torch import backend, compiling, explain  # noqa: E402
from tests.models import networks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning")


@pytest.fixture
def anew(monkeypatch, log):
    """Compiles as a new process would. `traced` counts the graphs that were not in the cache."""
    trace = compiling.aot_autograd

    def compiled(function, **options):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, options={"log": log, **options})

    def counted(**given):
        compiled.traced += 1
        return trace(**given)

    compiled.traced = 0
    monkeypatch.setattr(compiling, "aot_autograd", counted)
    torch.manual_seed(0)
    with torch.no_grad():
        yield compiled


def test_other_weights_and_inputs_go_through_the_same_graph(anew):
    def model():
        layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Unflatten(1, (4, 4))
        return networks.randomised(torch.nn.Sequential(*layers))

    listing = str(explain(anew(model()), torch.randn(4, 8)))
    other, x = model(), torch.randn(4, 8)
    with pytest.warns(autosched.AutoschedWarning, match="1 of the model's 1 kernels"):
        networks.assert_close((fast := anew(other))(x), other, [x])
    assert (str(explain(fast, x)), anew.traced) == (listing, 1)


def test_it_keeps_what_is_left_to_pytorch_and_changes_inputs_in_place(anew):
    def step(cache, x):
        cache[1:3] = torch.fft.fft(x).real * 2
        return cache.sum(0)

    for _ in range(2):
        cache, x = torch.randn(5, 8), torch.randn(2, 8)
        wanted, version = step(after := cache.clone(), x), cache._version
        torch.testing.assert_close((anew(step)(cache, x), cache), (wanted, after))
        assert cache._version > version
    assert anew.traced == 1


def test_whatever_differs_is_compiled(anew):
    x = torch.randn(8, 8)
    cases = [(1.5, x), (2.5, x), (1.5, x.T), (1.5, x.double()), (1.5, x[:4])]
    for scale, given in cases * 2:

        def function(x, scale=scale):
            return F.relu(x * scale).sum(1)

        torch.testing.assert_close(anew(function)(given), function(given))
    assert anew.traced == len(cases)


def test_arguments_that_share_memory_do_not_take_the_graph_of_those_that_do_not(anew):
    def function(a, b):
        a.mul_(2)
        return b + 1

    anew(function)(torch.ones(4), torch.ones(4))
    both = torch.ones(4)
    assert anew(function)(both, both[:]).tolist() == [3] * 4


def test_a_graph_that_turns_gradients_on_gives_them_if_an_argument_needs_them(anew):
    def function(x):
        with torch.enable_grad():
            return x.exp()

    for needs in (False, True):
        assert anew(function)(torch.ones(4, requires_grad=needs)).requires_grad == needs


def test_a_result_that_is_a_view_of_an_argument_stays_one(anew):
    for _ in range(2):
        view, _ = anew(lambda x: (x[1], x.exp()))(x := torch.randn(3, 4))
        assert view._base is x


def test_a_function_that_dynamo_does_not_look_into_is_traced_each_time(anew):
    scales = [2]

    @torch.compiler.allow_in_graph
    def scaled(x):
        return x * scales[0]

    for scales[0] in (2, 3):
        assert anew(lambda x: scaled(x) + 1)(torch.ones(2)).tolist() == [scales[0] + 1] * 2


def test_it_follows_the_log(anew):
    def function(x):
        return x.softmax(1)

    def is_tuned(**options):
        (kernel,) = explain(anew(function, compare=False, **options), torch.randn(8, 32)).kernels
        return kernel.tuned

    assert [is_tuned(), is_tuned(trials=2), is_tuned(), is_tuned(trials=2)] == [0, 1, 1, 1]
    assert anew.traced == 3
