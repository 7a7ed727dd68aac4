"""Relax functions with symbolic sizes."""

import numpy as np
import pytest
import tvm
from tvm import relax

import autosched
from autosched.logs import read_log

pytestmark = pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning")

WEIGHT = np.random.default_rng(0).standard_normal((8, 8), "float32")


def module(formula, shape=("n", "m", 8)):
    sizes = [tvm.ir.Var(each, "int64") if isinstance(each, str) else each for each in shape]
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(sizes, "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(builder.emit(formula(x, *sizes)))
        builder.emit_func_output(result)
    return builder.get()


def layer(x, n, m, width):
    rows = relax.op.reshape(x, [n * m, width])
    return relax.op.nn.relu(relax.op.matmul(rows, relax.const(WEIGHT)))


def run(mod, x):
    machine = relax.VirtualMachine(mod, tvm.cpu())
    return machine["main"](tvm.runtime.tensor(x)).numpy()


def test_the_ranges_reach_each_kernel():
    mod = module(layer)
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"m": 100})
    (kernel,) = autosched.relax.extract(mod, "cpu", shapes={"n": [1, 4]})
    assert kernel.shapes == {"n": [1, 4], "m": (1, 100)}
    with pytest.raises(autosched.ArgumentError, match=r"'k', but the module has none .* n, m"):
        autosched.relax.extract(mod, "cpu", shapes={"k": (1, 8)})


@pytest.mark.slow
def test_a_tuned_module_serves_every_size_also_once_it_is_exported(log, tmp_path):
    mod = module(lambda x, *sizes: relax.op.nn.softmax(relax.op.mean(layer(x, *sizes), 0)))
    autosched.relax.tune(mod, "cpu", trials=4, log=log, shapes={"n": (1, 8), "m": (1, 16)})
    assert {"n": 8, "m": 16} in [each.trial.sizes for each in read_log(log).records]
    apply_log = autosched.relax.ApplyLog("cpu", log, require_tuned=True)
    built = tvm.compile(apply_log(mod), "llvm")
    assert not apply_log.left and any(each.shapes for each in apply_log.kernels)
    built.export_library(path := str(tmp_path / "model.so"))
    for linked in (built, tvm.runtime.load_module(path)):
        for shape in ((1, 1, 8), (3, 5, 8), (20, 33, 8)):
            x = np.random.default_rng(1).standard_normal(shape, "float32")
            powers = np.exp((x.reshape(-1, 8) @ WEIGHT).clip(0).mean(0))
            np.testing.assert_allclose(run(linked, x), powers / powers.sum(), rtol=1e-4)


@pytest.mark.slow
def test_what_would_hold_only_for_some_sizes_is_left_to_tvm(log):
    """With one row, the rest is empty."""

    def formula(x, n, _):
        return relax.op.exp(relax.op.strided_slice(x * x, [0], [1], [n], assume_inbound=True))

    apply_log = autosched.relax.ApplyLog("cpu", log)
    built = tvm.compile(apply_log(module(formula, ("n", 8))), "llvm")
    assert set(apply_log.left) == {"strided_slice", "exp"} and len(apply_log.kernels) == 1
    for rows in (1, 3):
        np.testing.assert_allclose(run(built, WEIGHT[:rows]), np.exp(WEIGHT[1:rows] ** 2), 1e-5)
