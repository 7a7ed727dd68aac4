"""wgmma, TMA and warp specialisation, emulated and compiled without a GPU."""

from dataclasses import replace
from itertools import product
from random import Random

import pytest
from tvm import te
from tvm.target import Target

import autosched
from autosched import workloads
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.support import programs, tf32
from tests.support.emulator import emulate

H100 = "nvidia/nvidia-h100"
SHARED, REGISTERS = "nvidia.wgmma.shared", "nvidia.wgmma.registers"
TILE = {"repeat_rows": 1, "repeat_columns": 4, "group_rows": 1, "group_columns": 1}


def schedule_of(func, family=SHARED, cores=2, **pins):
    """With few cores, small functions already need persistent blocks."""
    hardware = replace(describe(H100), cores=cores)
    space = make_space(func, hardware, None, select([family]), pins)
    return apply_steps(func, space.sample(Random(0)).steps)


def check(example, *arguments, **pins):
    """Returns the kernel's source."""
    schedule = schedule_of(example.func, *arguments, **pins)
    if "tf32" in schedule.mod.script():
        example = example._replace(floors=[tf32.FLOOR])
    example.check(lambda *arrays: emulate(schedule, arrays))
    return autosched.compile(schedule, H100).source


@pytest.mark.parametrize("name", [each for each in programs.CONTRACTIONS if each != "float64"])
def test_sampled_schedules_match_numpy(name):
    tiled = [each.name for each in select(["nvidia.wgmma"])]  # A thin product may also be a sweep.
    assert "wgmma.mma_async" in check(programs.CONTRACTIONS[name], "nvidia.wgmma", intrinsic=tiled)


@pytest.mark.parametrize(
    ("layout", "family"), list(product(["nn", "nt", "tn", "tt"], [SHARED, REGISTERS]))
)
@pytest.mark.parametrize("steps", [1, 2, 8])
def test_both_majors_at_every_swizzle(layout, family, steps):
    example = programs.matmul(72, 40, 136, "float16", layout)
    source = check(example, family, steps=steps, copy_a="tma", copy_b="tma", **TILE)
    assert "cp.async.cg" not in source


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({"ping_pong": True, "store": "tma", "stages": 2}, "tma_store"),
        ({"ping_pong": True, "store": "staged", "tma": False}, "cp_async_signal"),
        ({"cluster": 2, "band": 1, "persistent": True, "store": "direct"}, "multicast"),
        ({"cluster": 2, "band": 4, "ping_pong": True, "copy_a": "cp.async"}, "multicast"),
        ({"cluster": 2, "persistent": False, "store": "tma", "store_slots": 3}, "multicast"),
    ],
)
def test_roles_and_clusters(pins, expected):
    assert expected in check(programs.linear_gelu(200, 128, 200), steps=4, **TILE, **pins)


@pytest.mark.parametrize("family", [SHARED, "nvidia.mma"])
@pytest.mark.parametrize(
    "example",
    [programs.linear_gelu(20, 24, 200), programs.conv2d(2, 5, 48, 24), programs.accumulate()],
)
def test_a_split_reduction_keeps_its_epilogue(example, family):
    source = check(example, family, cores=132, steps=1, split_k=[2, 3], cluster_k=False)
    assert "main_kernel_1" in source and "atomic" not in source


@pytest.mark.parametrize(
    "example",
    [programs.matmul(67, 45, 83, "float16", "tn"), programs.matmul(48, 80, 96, "int8", "tn")],
)
@pytest.mark.parametrize("packed", [False, True])
def test_awkward_operands_go_through_registers_or_are_packed(example, packed):
    pins = {"pack_a": packed, "pack_b": packed, "swap": False, "tma": True}
    pins |= {"copy_a": "tma"} if packed else {}
    assert ("tma_load" in check(example, **pins)) == packed


@pytest.mark.parametrize("family", [SHARED, "nvidia.mma"])
@pytest.mark.parametrize(("width", "load"), [(8, "Q_coming"), (32, "*(int4*)(Q_ptr")])
def test_packed_weights_are_decoded_on_the_way_in(family, width, load):
    example = programs.int4_weights(9, 72, 320)
    source = check(example, family, swap=True, steps=4, split_k=1, vector_a=width, late_a=False)
    assert load in source and "main_kernel_1" not in source


@pytest.mark.parametrize(
    ("family", "pins"),
    [
        (REGISTERS, {"swap": True, "late_a": True, "copy_a": "tma"}),
        (REGISTERS, {"swap": True, "late_a": True, "copy_a": "cp.async"}),
        ("nvidia.mma", {"swap": False, "late_b": True, "prefetch": True}),
    ],
)
@pytest.mark.parametrize(
    "example",
    [
        programs.int4_weights(9, 72, 320),
        programs.int4_weights(16, 128, 512, "bfloat16"),
        programs.int4_weights_by_columns(),
        programs.computed_operand(),
    ],
)
def test_computed_weights_stay_packed_until_their_fragments_are_read(example, family, pins):
    assert "fma.rn" in check(example, family, **pins)


@pytest.mark.parametrize(("bits", "in_bytes"), [(2, False), (4, True), (8, True)])
def test_fields_that_keep_their_place_in_a_byte_are_not_shifted(bits, in_bytes):
    example = programs.int4_weights(9, 72, 256, bits=bits)
    source = check(example, REGISTERS, swap=True, late_a=True, steps=8)
    assert ("__byte_perm(" in source.split("__global__")[-1]) == in_bytes


def test_few_rows_can_become_columns():
    source = check(programs.matmul(5, 136, 64, "float16", "nt"), swap=True, steps=4)
    assert "m64n8k16" in source


def test_a_convolution_is_never_unfolded_in_memory():
    with pytest.raises(autosched.ScheduleError, match="fits"):
        autosched.sample(workloads.conv2d(8, 30, 30, 3, 64), H100, 1, pack_a=True)


@pytest.mark.parametrize("target", ["nvidia/nvidia-a100", {"kind": "cuda", "arch": "sm_89"}])
def test_other_gpus_never_see_hopper(target):
    for schedule in autosched.sample(workloads.matmul(512, 512, 512), Target(target), 3, tma=False):
        source = autosched.compile(schedule, Target(target)).source
        assert "mma.sync" in source and "wgmma" not in source and "mbarrier" not in source


def test_tf32_only_when_asked():
    def uses_tf32(**option):
        func = workloads.matmul(256, 256, 256, "float32", "nt")
        return {"tf32" in each.mod.script() for each in autosched.sample(func, H100, 10, **option)}

    assert (uses_tf32(), uses_tf32(tf32=True)) == ({False}, {True})


def test_a_forbidden_decision_is_never_taken():
    def scripts(**pins):
        return [
            s.mod.script()
            for s in autosched.sample(workloads.matmul(512, 512, 512), H100, 20, **pins)
        ]

    assert any('"tma"' in script for script in scripts())
    assert not any('"tma"' in script for script in scripts(tma=False))
    assert all('"autosched.cluster": 2' in script for script in scripts(cluster=2))


@pytest.mark.parametrize(
    ("pins", "error", "message"),
    [
        ({"tmaa": False}, autosched.ArgumentError, "tmaa is neither.*Did you mean tma"),
        ({"stages": 2.5}, autosched.ArgumentError, "stages=2.5"),
        ({"stages": 99}, autosched.ScheduleError, r"stages|fits"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused(pins, error, message):
    with pytest.raises(error, match=message):
        autosched.sample(workloads.matmul(256, 256, 256), H100, 1, **pins)


@pytest.mark.parametrize("store", ["direct", "staged", "tma"])
def test_a_residual_is_read_without_a_branch_in_tiles_that_overhang(store):
    # So few threads leave the registers for it.
    pins = TILE | {"store": store, "split_k": 1, "producers": 1, "resident": 1}
    source = check(programs.with_residual(72, 40, 64), **pins)
    loads = [line for line in source.splitlines() if "= *(" in line and "Skip_ptr" in line]
    assert loads and all(" ? " in line for line in loads)


@pytest.mark.parametrize("store", ["tma", "panels"])
def test_several_inputs_for_each_column_meet_their_own_sums(store):
    width = 128 if store == "tma" else 127
    a, b = (te.placeholder((n, 32), "float16") for n in (128, width))
    scale, shift = (te.placeholder((width,), "float32") for _ in range(2))
    k = te.reduce_axis((0, 32))
    sums = te.compute(
        (128, width), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)
    )
    y = te.compute(sums.shape, lambda i, j: (sums[i, j] * scale[j] + shift[j]).astype("float16"))
    example = programs.Example(
        te.create_prim_func([a, b, scale, shift, y]), lambda a, b, s, t: a @ b.T * s + t, 4
    )
    check(example, **TILE | {"repeat_rows": 2, "repeat_columns": 16, "store": store, "tma": True})
