"""Whole models and custom operators on a GPU, in CUDA graphs too."""

import pytest
import tvm
from tvm import relax

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from tests.models import networks  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The log")]

NETWORKS = {
    "residual": lambda: networks.residual(torch.float16, width=64, side=64),
    # For cuDNN, PyTorch makes a mask finite, so that an empty sequence no longer gives zeros.
    "encoder": lambda: networks.encoder(torch.float16, tokens=200, shortest=1, width=128),
    "spelled out": lambda: networks.encoder(
        torch.bfloat16, tokens=200, width=128, spelled_out=True
    ),
}


@pytest.fixture(params=NETWORKS)
def network(request):
    torch.compiler.reset()
    model, inputs = NETWORKS[request.param]()
    return model.cuda(), [each.cuda() for each in inputs]


def replayed(call, inputs):
    """The result of a graph that was captured on other data."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    placeholders = [torch.ones_like(each) for each in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(*placeholders)
    with torch.cuda.graph(graph, stream=stream):
        result = call(*placeholders)
    for placeholder, each in zip(placeholders, inputs, strict=True):
        placeholder.copy_(each)
    graph.replay()
    return result


def test_a_relax_build_in_tvms_own_graphs(network, log):
    model, inputs = network
    mod = autosched.torch.to_relax(torch.export.export(model, tuple(inputs)))
    linked = autosched.relax.ApplyLog("cuda", log)(mod)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        main = relax.VirtualMachine(tvm.compile(linked, "cuda"), tvm.cuda(0))["main"]
    for given in ([torch.ones_like(each) for each in inputs], inputs):
        (result,) = main(*(tvm.runtime.from_dlpack(each) for each in given))
        torch.cuda.synchronize()
        networks.assert_close(torch.from_dlpack(result), model, given)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_backend_in_a_captured_graph(network, frozen, log):
    model, inputs = network
    call = torch.compile(
        model, backend=autosched.torch.backend, options={"log": log, "frozen": frozen}
    )
    with pytest.warns(autosched.AutoschedWarning, match="^The log") as said:
        networks.assert_close(replayed(call, inputs), model, inputs)
    assert not [each.message for each in said if "failed" in str(each.message)]


def test_a_custom_operator_with_workspace_in_a_captured_graph():
    func = autosched.workloads.matmul(64, 64, 4096)
    (schedule,) = autosched.sample(func, "cuda", 1, split_k=4, cluster_k=False)
    op = autosched.torch.custom_op("gpu_tests::product", autosched.compile(schedule, "cuda"))
    a, b = (torch.randn(shape, device="cuda").half() / 8 for shape in ((64, 4096), (4096, 64)))
    call = torch.compile(lambda a, b: op(a, b) * 2, backend="aot_eager", fullgraph=True)
    expected = (a.double() @ b.double() * 2).half()
    torch.testing.assert_close(replayed(call, [a, b]), expected, rtol=2e-3, atol=2e-3)


def cached(x, cache, at):
    cache.index_copy_(1, at, F.mish(x[:, :2]))
    return F.scaled_dot_product_attention(x, cache, cache), F.embedding(at, cache[0])


def pooled(x, cache, at):
    normed = F.group_norm(F.interpolate(x[None], scale_factor=2.0, mode="bilinear"), 2)
    return F.max_pool2d(F.elu(normed), 3, 2), x.argmax(1), x[..., ::3].var(0)


def losses(x, cache, at):
    return F.cross_entropy(x[0, :2], at), F.smooth_l1_loss(F.softplus(x), cache.mul_(0.5).sin())


@pytest.mark.parametrize("function", [cached, pooled, losses])
def test_operators_without_a_product_nearby(function, log):
    torch.compiler.reset()
    torch.manual_seed(0)
    (x, cache), at = torch.randn(2, 4, 200, 64).cuda(), torch.tensor([9, 4]).cuda()
    call = torch.compile(function, backend=autosched.torch.backend, options={"log": log})
    with pytest.warns(autosched.AutoschedWarning, match="^The log") as said:
        results = call(x, mine := cache.clone(), at), mine
    torch.testing.assert_close(results, (function(x, cache, at), cache), rtol=1e-3, atol=1e-3)
    assert not [each.message for each in said if "failed" in str(each.message)]
