"""One compile for every size, through `torch.compile` on the device."""

from copy import deepcopy

import pytest

torch = pytest.importorskip("torch")

from tests.models.test_sizes import PROGRAMS, attend, built, checked, compiled  # noqa: E402, F401

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning"),
]


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_every_size(name, built, log):  # noqa: F811
    function, inputs = PROGRAMS[name]
    function = deepcopy(function).cuda() if isinstance(function, torch.nn.Module) else function
    call = compiled(function, log, tf32=False)
    for n in (6, 4, 13):
        given = (x.cuda() if torch.is_tensor(x) else x for x in inputs(n))
        with torch.backends.cudnn.flags(enabled=False):
            assert "Left to PyTorch" not in str(checked(call, function, *given))
    assert len(built) == 1


def test_a_cache_grows_and_a_step_can_be_captured(built, log):  # noqa: F811
    call = compiled(attend, log)
    for batch, length in ((3, 5), (5, 6), (7, 700)):
        shapes = [(batch, n, 1, 64) for n in (4, 2, 2)] + [(batch, 2, length, 64)] * 2
        given = [torch.randn(each, dtype=torch.float16, device="cuda") for each in shapes]
        call(*given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = call(*given)
        graph.replay()
        torch.testing.assert_close(results, attend(*given), atol=5e-3, rtol=5e-3)
    assert len(built) == 1
