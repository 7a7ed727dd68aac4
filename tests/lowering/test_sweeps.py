"""Maps, stencils and reductions, emulated and compiled without a GPU."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.script import tirx as T

import autosched
from autosched import workloads
from tests.support import programs, streaming
from tests.support.emulator import emulate

H100 = "nvidia/nvidia-h100"


def check(example, **pins):
    """Returns the kernel's source."""
    (schedule,) = autosched.sample(example.func, H100, 1, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays))
    return autosched.compile(schedule, H100).source


def kernels_in(source):
    return len(set(re.findall(r"main_kernel\w*", source)))


@pytest.mark.parametrize("name", streaming.STREAMING)
def test_sampled_schedules_match_numpy_as_kernels_and_as_plain_loops(name):
    example = streaming.STREAMING[name]
    for schedule in autosched.sample(example.func, H100, 3):
        example.check(lambda *arrays, schedule=schedule: emulate(schedule, arrays))
    example.check(programs.without_threads(schedule))
    assert "_sweep" in schedule.mod.script() and autosched.compile(schedule, H100).source


@pytest.mark.parametrize(
    ("example", "stages"),
    [
        (streaming.softmax(3, 512), 3),
        (streaming.layer_norm(3, 512), 5),
        (streaming.log_sum_exp((3, 512), 1), 3),
    ],
)
def test_a_chain_over_a_row_is_one_kernel_that_loads_its_input_once(example, stages):
    source = check(example, fused=stages, width=4, across=64, cluster=1, passes=2, patch_0=1)
    assert kernels_in(source) == 1 and len(re.findall(r"= \*\(float4\*\)\(X_ptr", source)) == 1
    assert "X_ptr[" not in source


@pytest.mark.parametrize(
    ("pins", "expected", "kernels"),
    [
        ({"across": 32, "cluster": 1, "split_k": 1, "passes": 2}, "__shfl_xor", 1),
        ({"across": 128, "cluster": 1, "split_k": 1}, "__syncthreads", 1),
        ({"across": 512, "cluster": 1, "split_k": 1}, "__syncthreads", 1),
        ({"across": 64, "cluster": 4, "split_k": 1}, "ld.shared::cluster", 1),
        ({"across": 32, "split_k": 8}, "_parts", 2),
    ],
)
@pytest.mark.parametrize(
    "example",
    [
        streaming.first_argmin(3001),
        streaming.unary((3001,), topi.sum, sum),
        streaming.argmax_with_ties((2, 3001), True),
    ],
)
def test_totals_meet_across_lanes_warps_clusters_and_blocks(example, pins, expected, kernels):
    source = check(
        example, width=1, fused=[1, 2] if len(example.func.params[0].shape) == 1 else 2, **pins
    )
    assert expected in source and kernels_in(source) == kernels and "atomic" not in source


def test_a_chain_may_span_a_cluster_or_walk_its_row_again():
    example = streaming.STREAMING["in_place_then_scaled"]
    for pins in ({"across": 32, "cluster": 2}, {"across": 8, "cluster": 1, "passes": 2}):
        assert kernels_in(check(example, fused=3, width=4, **pins)) == 1


def test_a_reduction_whose_order_matters_is_never_shared():
    func = streaming.STREAMING["in_order"].func
    assert all('across": 1,' in each.mod.script() for each in autosched.sample(func, H100, 20))


@pytest.mark.parametrize("shape", [(72, 40), (37, 67)])
@pytest.mark.parametrize("in_shared", [False, True])
def test_a_transpose_turns_in_registers_or_in_shared_memory(shape, in_shared):
    source = check(streaming.transpose(*shape), turn_in_shared=in_shared, patch_0=8, patch_1=2)
    assert ("__shared__" in source) == in_shared


@pytest.mark.parametrize("to_last", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [(2, 2), (3, 2), (3, 1), (3, 3)])
def test_a_window_that_changes_the_layout_takes_a_tile(taps, stride, to_last):
    example = streaming.turned_pool((1, 20, 7, 27), taps, stride, to_last)
    pins = {"fused": 2, "width": taps * taps, "patch_0": 2, "threads": 32}
    assert check(example, teams_down=2, **pins) != check(example, teams_down=4, **pins)


@pytest.mark.parametrize("pins", [{"width": 1, "across": 2}, {"width": 9, "patch_1": 8}])
def test_such_a_window_may_be_pinned_to_what_the_search_leaves_out(pins):
    assert check(streaming.turned_pool((1, 8, 5, 33), 3, 2), fused=2, **pins)


def test_neighbouring_outputs_of_a_stencil_share_their_loads():
    source = check(streaming.depthwise(8, 16), width=9, patch_0=8, patch_1=2, patch_2=4)
    words = (4 + 2) * (2 + 2) * 8 // 2
    assert f"uint X_held_ptr[{words}]" in source and "X_ptr[" not in source


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16", "uint16"])
@pytest.mark.parametrize("length", [24, 27])
def test_halves_of_words_keep_their_values_and_their_padding(dtype, length):
    def shifted(x):
        beyond = tvm.tirx.const(7, dtype)
        return te.compute(
            (length + 16,),
            lambda i: tvm.tirx.if_then_else(
                tvm.tirx.all(i >= 8, i < length + 8), x[i - 8], beyond
            ).astype("float32"),
        )

    example = streaming.unary((length,), shifted, lambda x: np.pad(x, 8, constant_values=7), dtype)
    assert "uint X_held_ptr" in check(example, patch_0=8)


def test_an_odd_length_still_moves_sixteen_bytes_at_a_time():
    example = streaming.unary((7, 143), lambda x: x + x, lambda x: x + x, "float16")
    assert "*(uint4*)(X_ptr" in check(example, patch_0=8)


def test_the_emulator_notices_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(
        "autosched.lowering.sweeps.row_group.block_barrier", lambda: autosched.tir.ir.sequence([])
    )
    with pytest.raises(AssertionError):
        check(streaming.softmax(3, 512), fused=3, across=128, cluster=1)


@pytest.mark.parametrize("name", ["new", "max", "float", "a.b c", "thread", "2x"])
def test_any_name_of_a_buffer_compiles(name):
    x = te.placeholder((8, 64), name=name)
    k = te.reduce_axis((0, 64))
    top = te.compute((8,), lambda i: te.max(x[i, k], axis=k), name)
    func = te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] - top[i], name)])
    for schedule in autosched.sample(func, H100, 2):
        assert autosched.compile(schedule, H100).source


@pytest.mark.parametrize(
    "func", [workloads.softmax(2**16 + 1, 2**15), streaming.transpose(2**16, 2**15 + 8).func]
)
def test_offsets_past_32_bits_are_counted_in_64(func):
    (schedule,) = autosched.sample(func, H100, 1)
    offsets = re.findall(r"X_ptr(?: \+ |\[)(.*)", autosched.compile(schedule, H100).source)
    assert offsets and all("int64_t" in offset for offset in offsets)


def test_a_block_of_many_stores_is_one_kernel():
    script = (
        "@T.prim_func(s_tir=True)\n"
        f"def main({', '.join(f'X{n}: T.Buffer((40,))' for n in range(21))}):\n"
        "  for i in range(40):\n"
        "    with T.sblock('all'):\n"
        "      v = T.axis.spatial(40, i)\n"
    )
    script += "".join(f"      X{n + 1}[v] = X{n}[v] + 1\n" for n in range(20))
    (schedule,) = autosched.sample(tvm.script.from_source(script, {"T": T}), H100, 1)
    arrays = [np.arange(40, dtype="float32") for _ in range(21)]
    programs.without_threads(schedule)(*arrays)
    np.testing.assert_array_equal(arrays, np.arange(40) + np.arange(21)[:, None])
    assert kernels_in(autosched.compile(schedule, H100).source) == 1


@pytest.mark.parametrize(
    ("shape", "axis", "pins"),
    [
        ((2, 2100), 1, {"across": 1024, "patch_0": 2}),
        ((300, 12), 0, {"across": 64, "threads": 256, "patch_0": 1}),
        ((300, 40), 0, {"across": 32, "threads": 512, "patch_0": 1}),
    ],
)
def test_every_lane_gets_the_totals_of_many_warps(shape, axis, pins):
    def answer(x):
        return x - x.max(axis, keepdims=True)

    example = streaming.unary(shape, lambda x: x - topi.max(x, axis, keepdims=True), answer)
    assert kernels_in(check(example, fused=2, width=1, cluster=1, **pins)) == 1
