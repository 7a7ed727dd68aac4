"""Whole functions in libraries, and libraries in PyTorch."""

import runpy
import shutil
import subprocess
import sys

import pytest
import tvm_ffi

torch = pytest.importorskip("torch")

import autosched  # noqa: E402
from autosched.torch import build  # noqa: E402
from tests.models import networks  # noqa: E402
from tests.support.logged import ROOT  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning"),
]


@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_module_takes_its_weights_along(dtype, frozen, log, tmp_path):
    layers = torch.nn.Linear(300, 300), torch.nn.Softmax(0), torch.nn.Linear(300, 300)
    model = networks.randomised(torch.nn.Sequential(*layers), dtype)
    fast = build(model, torch.ones(100, 300, dtype=dtype), log=log, frozen=frozen)
    fast.export(path := tmp_path / "model.so")
    main, x = tvm_ffi.load_module(path)["main"], torch.randn(100, 300).to(dtype)
    main(x, result := torch.empty_like(x))
    networks.assert_close(result, model, [x])
    with pytest.raises(ValueError, match="input"):
        main(x[:50], result)


def test_a_function_takes_its_tensors_in_order_and_then_its_results(log, tmp_path):
    def function(x, pair, scale, *, shift):
        y = (x[4:] @ pair[0] * scale).softmax(0)
        return {"first": y @ pair[1] + shift, "second": y}

    torch.manual_seed(0)
    x, *pair, shift = (torch.randn(shape) for shape in ((12, 16), (16, 24), (24, 8), (8,)))
    fast = build(function, x, pair, 0.5, kwargs={"shift": shift}, log=log)
    autosched.export({"layer": fast, "first": fast.kernels[0].kernel}, path := tmp_path / "all.so")
    expected = list(function(x, pair, 0.5, shift=shift).values())
    results = [torch.zeros_like(each) for each in expected]
    tvm_ffi.load_module(path)["layer"](x, *pair, shift, *results)
    torch.testing.assert_close(results, expected)


def test_an_argument_is_updated_in_place_but_no_other_tensor(log, tmp_path):
    def step(cache, x):
        cache[1:2] = x * 2
        return cache.sum(0)

    cache, x = torch.ones(4, 8), torch.ones(1, 8)
    build(step, cache, x, log=log).export(path := tmp_path / "step.so")
    tvm_ffi.load_module(path)["main"](cache, x, total := torch.empty(8))
    assert cache[:, 0].tolist() == [1, 2, 1, 1] and total.eq(5).all()
    with pytest.raises(autosched.WorkloadError, match="not among its arguments"):
        build(lambda x: step(cache, x), x, log=log).export(path)


def broken(x):
    y = x @ x
    torch._dynamo.graph_break()
    return y.add_(1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.linalg.svdvals(x @ x), "PyTorch runs .*svd"),
        (broken, "Dynamo breaks it"),
        (lambda x: (x @ x).t(), "result0 is not contiguous"),
        (lambda x: (x @ x, x), "result1 shares its memory with x"),
        (lambda x: (x @ x)[1:], "memory beside"),
    ],
)
def test_what_a_library_cannot_do_is_refused(function, cause, log, tmp_path):
    with pytest.raises(autosched.WorkloadError, match=cause):
        build(function, torch.ones(8, 8), log=log).export(tmp_path / "kernel.so")
    assert not (tmp_path / "kernel.so").exists()


def test_a_library_is_an_operator_where_autosched_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/deploy/export.py"))
    script = "import runpy, sys; sys.modules.update(autosched=None, tvm=None); "
    script += "runpy.run_path(sys.argv[1])"
    example = ROOT / "examples/deploy/torch_operator.py"
    subprocess.run([sys.executable, "-c", script, example], check=True)
