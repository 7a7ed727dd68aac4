"""Paged and wide attention, thin products, and kernels that start early."""

import pytest
import tvm
from tvm import te

import autosched
from tests.support import programs
from tests.support.normed import NORMED
from tests.support.serving import IN_CLUSTERS, SERVING, Paged

pytestmark = pytest.mark.gpu

LARGER = {
    "uneven": Paged([1, 2000, 777, 0, 1024] * 8, 16, 2048, 128, kv_heads=4),
    "many_latent": Paged([700, 64, 1] * 50, 16, 704, 576, kv_heads=1, page=64, latent=512),
}


@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
@pytest.mark.parametrize("name", SERVING | LARGER)
def test_sampled_schedules_match_float64(name, family):
    example = (SERVING | LARGER)[name]
    (schedule,) = autosched.sample(example.func, "cuda", 1, intrinsics=[family])
    example.check(programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0)))


def check_repeatedly(example, **pins):
    """Also that the bits repeat."""
    (schedule,) = autosched.sample(example.func, "cuda", 1, **pins)
    run = programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0))
    example.check(run)
    results = set()
    for _ in range(5):
        run(*(arrays := example.arguments()))
        results.add(arrays[-1].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", ["few_rows", "three_parts", "ragged_depth", "gated", "integers"])
def test_a_cluster_adds_up_its_parts(name):
    example, family, pins = IN_CLUSTERS[name]
    check_repeatedly(example, intrinsics=[family], **{"cluster_k": True, "steps": 1} | pins)


@pytest.mark.parametrize(
    "name", ["one_row", "layer_norm", "gated_in_a_cluster", "joined", "swept_and_gated"]
)
def test_a_product_computes_the_norm_before_it(name):
    example, pins = NORMED[name]
    check_repeatedly(example, **pins)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    "pins",
    [
        {"split_k": 4, "cluster_k": False},
        {"intrinsics": ["nvidia.wgmma"], "split_k": 4, "cluster_k": True},
        {"intrinsics": ["nvidia.wgmma"], "split_k": 1},
    ],
)
def test_each_kernel_sees_what_the_one_before_it_wrote(pins, captured):
    """Each product permutes the columns, with weights that the kernel before has just written."""
    torch, size = pytest.importorskip("torch"), 1024
    func = autosched.workloads.matmul(16, size, size, layout="nt")
    product = autosched.compile(autosched.sample(func, "cuda", 1, **pins)[0], "cuda")
    old = te.placeholder((size, size), "float16")
    func = te.create_prim_func([old, te.compute(old.shape, lambda i, j: old[(i + 1) % size, j])])
    roll = autosched.compile(autosched.sample(func, "cuda", 1)[0], "cuda")
    rows, weights = (torch.empty(2, n, size).half().cuda() for n in (16, size))
    start, identity = torch.randn(16, size).half().cuda(), torch.eye(size).half().cuda()

    def run():
        rows[0], weights[0] = start, identity
        for n in range(60):
            roll(weights[n % 2], weights[1 - n % 2])
            product(rows[n % 2], weights[1 - n % 2], rows[1 - n % 2])
            if n % 5 == 0:
                rows[1 - n % 2].neg_()

    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    for _ in range(5):
        graph.replay() if captured else run()
        assert torch.equal(rows[0], start.roll(-sum(range(61)), 1))
