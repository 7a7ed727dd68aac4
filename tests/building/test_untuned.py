"""What an untuned build picks, and what it does if the assembler refuses that or spills."""

from dataclasses import replace

import pytest
from tvm import te
from tvm.script import tirx as T

import autosched
from autosched import workloads
from autosched.building import untuned
from autosched.cost_model.features import kernels_of
from autosched.hardware import describe
from autosched.relax.effort import efforts
from autosched.search.setup import default_trace
from tests.support.pinning import space_of
from tests.support.sized import H100

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The log")]


def test_it_falls_back_on_instructions_that_may_spill(log, monkeypatch):
    def refusing(func, steps, *rest):
        if "wgmma" in str(steps):
            raise autosched.ScheduleError("serialized")
        return compiled(func, steps, *rest)

    compiled = untuned.static_binary
    monkeypatch.setattr(untuned, "static_binary", refusing)
    source = autosched.build(workloads.matmul(4096, 4096, 4096), H100, log=log).source
    assert "mma.sync" in source


@pytest.mark.parametrize(("spills", "taken"), [([900, 500, 0], 2), ([900, 300, 700, 400, 800], 1)])
def test_it_passes_over_kernels_that_spill(spills, taken, log, monkeypatch):
    def spilling(*given):
        made.append(replace(compiled(*given), spilled=spills[len(made)]))
        return made[-1]

    compiled, made = untuned.static_binary, []
    monkeypatch.setattr(untuned, "static_binary", spilling)
    source = autosched.build(workloads.softmax(512, 512), H100, log=log).source
    assert [each.source for each in made].index(source) == taken and len(made) == len(spills)


@pytest.mark.parametrize("batch", [8, 32, 256])
def test_a_row_of_a_large_cache_is_written_by_whole_warps(batch):
    @T.prim_func(s_tir=True)
    def update(
        New: T.Buffer((batch, 8, 128), "float16"),
        At: T.Buffer((1,), "int32"),
        Cache: T.Buffer((batch, 8, 4096, 128), "float16"),
    ):
        for b, h, d in T.grid(batch, 8, 128):
            with T.sblock("put"):
                vb, vh, vd = T.axis.remap("SSS", [b, h, d])
                Cache[vb, vh, At[0], vd] = New[vb, vh, vd]

    space = space_of(update, H100)
    (kernel,) = kernels_of(default_trace(space), space)
    assert kernel.features["threads"] >= 32 and kernel.features["bytes"] < 5000 * batch


def test_a_models_search_goes_to_the_kernels_that_take_its_time():
    large, small = workloads.matmul(4096, 4096, 4096), workloads.softmax(512, 512)
    hardware, kernels = describe(H100), {"large": (large, 1), "small": (small, 1)}
    assert efforts(kernels | {"large": (large, 4)}, hardware) == {"large": 1, "small": 0.2}
    assert efforts(kernels | {"small": (small, 100)}, hardware) == {"large": 1, "small": 1}
    assert set(efforts(dict.fromkeys(range(60), (large, 1)), hardware).values()) == {0.2}


@pytest.mark.parametrize("shape", [(100352, 256, 64), (25088, 512, 128), (65536, 128, 32)])
def test_a_shallow_product_with_a_residual_keeps_its_sums_in_registers(shape):
    rows, columns, depth = shape
    a, b = (te.placeholder((n, depth), "bfloat16") for n in (rows, columns))
    gain, bias = (te.placeholder((columns,)) for _ in range(2))
    rest, k = te.placeholder((rows, columns), "bfloat16"), te.reduce_axis((0, depth))
    product = te.compute(
        rest.shape, lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)
    )
    out = te.compute(
        rest.shape,
        lambda i, j: te.max(product[i, j] * gain[j] + bias[j] + rest[i, j], 0).astype("bfloat16"),
    )
    trace = default_trace(space_of(te.create_prim_func([a, b, gain, bias, rest, out]), H100))
    assert "wmma" not in str(trace.decisions)
