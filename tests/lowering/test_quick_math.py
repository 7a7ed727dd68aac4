"""`quick_math` keeps its bounds, has no branches, and is used only where results are rounded."""

import re

import numpy as np
import pytest
from tvm import te, tirx, topi

import autosched
from autosched.lowering.cuda.nvrtc import compile_cuda
from tests.support import quick
from tests.support.emulator import emulate
from tests.support.quick import H100


def emulated(schedule, arrays):
    assert re.search(r"approx|\bfma\(", autosched.compile(schedule, H100).source)
    with np.errstate(all="ignore"):
        emulate(schedule, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", quick.FUNCTIONS)
def test_a_function_is_within_its_bound_everywhere(name):
    quick.check_function(name, emulated, 64)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_an_epilogue_reduces_any_angle_without_a_branch(name):
    quick.check_function(name, emulated, 64, in_epilogue=True)


def test_a_quotient_is_rounded_correctly_unless_it_is_tiny():
    quick.check_division(emulated, 64)


def mapped(function, dtype, more=None):
    x = te.placeholder((64, 256), "float16")
    y = te.compute(x.shape, lambda *at: function(x[at].astype("float32")))
    results = (topi.cast(y, each) for each in (dtype, more) if each)
    return te.create_prim_func([x, *results])


@pytest.mark.parametrize(
    ("dtype", "more", "pins", "is_quick"),
    [
        ("bfloat16", None, {}, True),
        ("float16", None, {"quick_math": False}, False),
        ("float32", None, {}, False),
        ("int8", None, {}, False),
        ("float16", "float32", {}, False),
    ],
)
def test_only_results_of_16_bits_or_fewer_get_it(dtype, more, pins, is_quick):
    (schedule,) = autosched.sample(mapped(te.exp, dtype, more), H100, 1, **pins)
    assert ("ex2.approx" in autosched.compile(schedule, H100).source) == is_quick


@pytest.mark.parametrize("choice", [tirx.Select, tirx.if_then_else])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_choice_by_the_data_takes_no_branch(choice, dtype):
    func = mapped(lambda x: choice(x > 0, x, te.exp(x) - 1), dtype)
    (schedule,) = autosched.sample(func, H100, 1, patch_0=8, threads=64, dependent_launch=False)
    assert not re.search(
        r"\bbra\b", compile_cuda(autosched.compile(schedule, H100).source, "sm_90").ptx
    )
    x = np.random.default_rng(0).normal(size=(64, 256)).astype("float16")
    emulate(schedule, [x, got := np.zeros(x.shape, dtype)])
    np.testing.assert_allclose(got, np.where(x > 0, x, np.expm1(x.astype("float64"))), 1e-3, 1e-6)
