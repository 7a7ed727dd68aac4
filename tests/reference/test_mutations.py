"""The check passes no wrong kernel: right ones are spoilt, and the survivors counted."""

import ctypes

import pytest
from tvm import s_tir

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.intrinsics import Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import dtypes
from tests.support import chains, checking, programs, streaming
from tests.support.mutants import misreadings, mutants_of

pytestmark = pytest.mark.slow


EXAMPLES = programs.EXAMPLES | streaming.STREAMING | chains.CHAINS
SPOILT = ["gelu", "conv", "int8_nt", "softmax", "layer_norm", "log_sum_exp", "depthwise", "causal"]
SURVIVORS = {"causal": ["Max: 1, edge 2 of Max"]}
"""It shifts one softmax by its neighbour's maximum, which cancels unless it overflows."""


@pytest.mark.parametrize("name", SPOILT)
def test_mutants_of_a_function_are_caught(name):
    func = accept(EXAMPLES[name].func)
    bench, mutants = checking.bench_for(func), mutants_of(func)

    def passes(func):
        return bench.check(autosched.compile(s_tir.Schedule(func), "cpu")) is None

    assert passes(func) and len(mutants) >= 8
    assert [what for what, mutant in mutants.items() if passes(mutant)] == SURVIVORS.get(name, [])


def test_stale_workspace_hides_no_fault_when_the_pool_has_several_blocks():
    func = accept(EXAMPLES["depthwise"].func)
    right, wrong = (
        autosched.compile(s_tir.Schedule(x), "cpu")
        for x in (func, mutants_of(func)["loop 1 ends early"])
    )
    bench, pool, size = checking.bench_for(func), ctypes.CDLL(None), right._binary.workspace_bytes
    assert bench.check(right) is None
    pool.TVMBackendAllocWorkspace.restype = ctypes.c_void_p
    blocks = [pool.TVMBackendAllocWorkspace(1, 0, ctypes.c_uint64(size), 1, 8) for _ in range(4)]
    for block in blocks:
        ctypes.memset(block, 0, size)
        pool.TVMBackendFreeWorkspace(1, 0, ctypes.c_void_p(block))
    assert bench.check(wrong) is not None


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "bfloat16", "float32"])
def test_no_intrinsic_that_misreads_some_values_survives(dtype):
    wide = "float32" if dtypes.is_float(dtype) else "int32"
    func = workloads.matmul(32, 32, 64, dtype)
    bench = checking.bench_for(func)

    def passes(read):
        def emit(c, a, b):
            first = read(a[0]).astype(wide) * b[0].astype(wide)
            return c.store(c[0] + first + a[1].astype(wide) * b[1].astype(wide))

        pair = Operand(dtype, Layout.of(1, 2, lambda _, v: (0, v)))
        one = Operand(wide, Layout.of(1, 1, lambda *_: (0, 0)))
        mine = [Intrinsic("mine", (1, 1, 2), pair, pair, one, emit, frozenset({"cpu"}), rate=2)]
        (schedule,) = autosched.sample(func, "cpu", 1, intrinsics=mine)
        return bench.check(autosched.compile(schedule, "cpu", intrinsics=mine)) is None

    assert passes(lambda x: x)
    assert [what for what, spoil in misreadings(dtype).items() if passes(spoil)] == []
