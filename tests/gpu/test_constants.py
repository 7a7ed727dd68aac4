"""Constant arguments on a GPU."""

import pytest

import autosched
from autosched import workloads

pytestmark = pytest.mark.gpu
FUNC = workloads.matmul(200, 250, 330)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def arguments(torch):
    shapes = (200, 330), (330, 250), (200, 250)
    return [torch.randint(-2, 3, shape, device="cuda").half() for shape in shapes]


def test_weights_are_packed_once_on_any_stream(torch, log):
    result = autosched.tune(FUNC, "cuda", trials=3, log=log, constants=["B"], pack_b=True)
    assert {trial.status for trial in result.trials} == {"ok"}
    kernel, (a, b, out) = autosched.build(FUNC, "cuda", log=log, constants=["B"]), arguments(torch)
    expected = a @ b
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(a, b, torch.empty_like(out))
    b.neg_()
    kernel(a, b, out)
    assert torch.equal(out, expected)
    kernel(a, b.clone(), out)
    assert torch.equal(out, -expected)


def test_a_graph_can_be_captured_once_the_weights_are_packed(torch):
    (schedule,) = autosched.sample(FUNC, "cuda", 1, constants=["B"], pack_b=True)
    kernel, (a, b, out) = autosched.compile(schedule, "cuda"), arguments(torch)
    kernel(a, b, out)
    other, graph = b.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(autosched.ArgumentError, match="being captured"):
            kernel(a, other, out)
        kernel(a, b, out)
    a.neg_()
    graph.replay()
    assert torch.equal(out, a @ b)
