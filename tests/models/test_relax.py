"""Relax modules, tuned and built on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import autosched
from autosched.hardware.nvidia import has_gpu
from autosched.intrinsics.catalog import SHIPPED
from autosched.relax import api, kernels

pytestmark = pytest.mark.slow


untuned = pytest.mark.filterwarnings("ignore::autosched.AutoschedWarning")


@I.ir_module
class Layers:
    @R.function
    def main(x: R.Tensor((8, 272), "float32"), w: R.Tensor((272, 272), "float32")):
        # Too wide to be a chain.
        with R.dataflow():
            y = R.nn.relu(R.matmul(R.nn.relu(R.matmul(x, w)), w))
            z = R.nn.softmax(y)
            R.output(z)
        return z


@I.ir_module
class Mixed:
    @T.prim_func(s_tir=True)
    def double(A: T.Buffer((4, 6), "float32"), B: T.Buffer((4, 6), "float32")):
        for i, j in T.grid(4, 6):
            with T.sblock("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, vj] * T.float32(2)

    @R.function
    def main(
        pair: R.Tuple(R.Tensor((4, 6), "float32"), R.Tensor((6,), "float32")),
        wanted: R.Tensor((), "bool"),
        rest: R.Tensor(("n",), "float32"),
    ):
        x = R.add(pair[0], pair[1])
        doubled = R.call_tir(Mixed.double, (x,), R.Tensor((4, 6), "float32"))
        halves = R.split(R.sort(doubled), 2, axis=1)
        if wanted:  # noqa: SIM108
            y = R.exp(halves[0])
        else:
            y = R.negative(halves[1])
        return (y, R.argmax(x, axis=1), R.reshape(x, (24,)), R.abs(rest), halves)


def run(executable, *arrays):
    def tensor(x):
        return tuple(map(tensor, x)) if isinstance(x, tuple) else tvm.runtime.tensor(x)

    return relax.VirtualMachine(executable, tvm.cpu())["main"](*map(tensor, arrays))


def check_layers(executable):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") / 8 for shape in ((8, 272), (272, 272)))
    weights = np.exp(((x @ w).clip(0) @ w).clip(0))
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(run(executable, x, w).numpy(), expected, rtol=1e-4)


def test_tuned_kernels_are_linked_into_an_ordinary_build(log, tmp_path):
    before = Layers.script()
    found = autosched.relax.tune(Layers, "cpu", time_limit=4, log=log)
    assert [(x.name.rpartition("_")[0], x.calls) for x in found] == [
        ("matmul_relu", 2),
        ("softmax", 1),
    ]
    assert all(each.result.latency > 0 for each in found)

    logged, apply_log = log.read_bytes(), autosched.relax.ApplyLog("cpu", log)
    executable = tvm.compile(apply_log(Layers), "llvm")
    assert [each.tuned for each in apply_log.kernels] == [True, True] and not apply_log.left
    assert log.read_bytes() == logged and Layers.script() == before
    check_layers(executable)
    executable.export_library(str(library := tmp_path / "model.so"))
    check_layers(tvm.runtime.load_module(str(library)))


def test_kernels_without_a_record_are_reported_and_built_in_workers(log, monkeypatch):
    monkeypatch.setattr(kernels, "is_worth_workers", lambda _: True)
    apply_log = autosched.relax.ApplyLog("cpu", log)
    with pytest.warns(autosched.AutoschedWarning, match="2 of the model's 2 kernels") as caught:
        check_layers(tvm.compile(apply_log(Layers), "llvm"))
    assert len(caught) == 1 and not any(each.tuned for each in apply_log.kernels)


def test_a_model_is_tuned_and_built_with_the_users_own_intrinsic(log, monkeypatch):
    monkeypatch.setattr(kernels, "is_worth_workers", lambda _: True)
    mine = [replace(SHIPPED["cpu.vector.float32"], name="test.mine")]
    autosched.relax.tune(Layers, "cpu", trials=2, log=log, intrinsics=mine)
    with pytest.raises(autosched.ScheduleError, match=r"matmul_relu.*test\.mine"):
        tvm.transform.Sequential([autosched.relax.ApplyLog("cpu", log)])(Layers)
    linked = autosched.relax.ApplyLog("cpu", log, intrinsics=mine)(Layers)
    check_layers(tvm.compile(linked, "llvm"))


@untuned
def test_what_cannot_be_fused_still_runs(log):
    apply_log = autosched.relax.ApplyLog("cpu", log)
    executable = tvm.compile(apply_log(Mixed), "llvm")
    assert not apply_log.left
    a, b = np.random.default_rng(0).standard_normal((2, 4, 6), "float32")
    x = a + b[0]
    low, high = np.split(np.sort(2 * x), 2, 1)
    for wanted in (True, False):
        *results, halves = run(executable, (a, b[0]), np.array(wanted), b[1])
        expected = np.exp(low) if wanted else -high, x.argmax(1), x.ravel(), abs(b[1]), low, high
        for result, array in zip((*results, *halves), expected, strict=True):
            np.testing.assert_allclose(result.numpy(), array, rtol=1e-6)


@pytest.mark.skipif(has_gpu(), reason="it needs a machine with no GPU")
def test_a_named_gpu_is_not_advised_to_one_who_named_it(log):
    with pytest.raises(autosched.TargetError, match="ApplyLog needs one even for a named target"):
        autosched.relax.ApplyLog("nvidia/nvidia-h100", log).transform_module(Layers, None)


@untuned
def test_hopper_kernels_go_through_tvms_cuda_pipeline_and_into_its_graphs(log, monkeypatch):
    def without_cubin(kernel):
        assert "wgmma" in kernel.source and f"{kernel._binary.entry}_kernel" in kernel.source
        return replace(kernel._binary, device_code=b"").module(for_export=True)

    # Only the device's own module needs a driver.
    monkeypatch.setattr(api, "prepare", lambda hardware: None)
    monkeypatch.setattr(api, "as_module", without_cubin)
    x, w = (relax.Var(name, relax.TensorType((2048, 2048), "float16")) for name in "xw")
    builder, target = relax.BlockBuilder(), tvm.target.Target("nvidia/nvidia-h100")
    with builder.function("main", [x, w], {"num_input": 1}):
        for _ in range(4):
            x = builder.emit(relax.op.nn.gelu(relax.op.matmul(x, w)))
        builder.emit_func_output(x)
    linked = autosched.relax.ApplyLog(target, log)(builder.get())
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        executable = tvm.compile(linked, target)
    assert "cuda_graph.run_or_capture" in executable.as_text()
    assert executable.as_text().count("call  matmul_gelu") == 4


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        ("model.onnx", "not a str"),
        (tvm.IRModule({"main": autosched.workloads.softmax(4, 4)}), "use autosched.tune"),
        (tvm.IRModule({"main": relax.Function([v := Mixed["main"].params[2]], v)}), "no kernel"),
    ],
)
def test_what_is_no_model_is_refused(mod, message, log):
    with pytest.raises(autosched.WorkloadError, match=message):
        autosched.relax.tune(mod, "cpu", log=log)
    assert not log.exists()


@untuned
@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 0), ("int32", -(2**31)), ("float32", -np.inf)]
)
def test_the_argmax_of_the_lowest_value_is_the_first(dtype, value, log):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((2, 6), dtype))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.argmax(x, 1)))
    built = tvm.compile(autosched.relax.ApplyLog("cpu", log)(builder.get()), "llvm")
    given = np.full((2, 6), value, dtype)
    given[1, 4] = 1
    assert run(built, given).numpy().tolist() == [0, 4]
