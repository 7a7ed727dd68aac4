"""tcgen05 and tensor memory, emulated and compiled without a GPU."""

from dataclasses import replace
from random import Random

import pytest

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.inspection.emulator import Fault
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from autosched.tir import ir
from tests.lowering.test_sized_kernels import check as check_sizes
from tests.support import chains, fused, jagged, programs
from tests.support.emulator import emulate
from tests.support.sized import CONTRACTIONS

B200, FAMILY = "nvidia/nvidia-b200", "nvidia.tcgen05"
SHARED, PAIR, REGISTERS = (f"{FAMILY}.{each}" for each in ("shared", "pair", "registers"))
TILE = {"repeat_rows": 1, "repeat_columns": 2, "group_rows": 1, "group_columns": 1, "split_k": 1}
SLOW = pytest.mark.slow


def schedule_of(func, family, cores=2, **pins):
    """With few cores, small functions already need persistent blocks."""
    space = make_space(
        accept(func), replace(describe(B200), cores=cores), None, select([family]), pins
    )
    return apply_steps(space.func, space.sample(Random(0)).steps)


def check(example, family=SHARED, **pins):
    schedule = schedule_of(example.func, family, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays, B200))
    return schedule


def cubin_of(schedule):
    cubin = compile_cuda(autosched.compile(schedule, B200).source, "sm_100a")
    assert "tcgen05.mma" in cubin.ptx and cubin.spilled == 0
    return cubin


@SLOW
@pytest.mark.parametrize(
    "name",
    [x for x in programs.CONTRACTIONS if x not in ("float32", "float64", "one_row", "two_layers")],
)
def test_sampled_products_match_numpy(name):
    cubin_of(check(programs.CONTRACTIONS[name], FAMILY))


@pytest.mark.parametrize(
    ("family", "dtype", "layout", "pins", "expected"),
    [
        (SHARED, "float16", "nt", {"ping_pong": True, "store": "tma"}, "cta_group::1.kind::f16"),
        (SHARED, "int8", "tn", {"cluster": 2, "band": 1, "store": "staged"}, "multicast"),
        (PAIR, "float16", "nn", {"ping_pong": True, "tma": False}, "cta_group::2.kind::f16"),
        (PAIR, "float8_e4m3fn", "nt", {"persistent": False, "store": "tma"}, "kind::f8f6f4"),
        (REGISTERS, "bfloat16", "tt", {"group_rows": 2}, "tcgen05.st"),
    ],
)
def test_each_way_of_running_a_block(family, dtype, layout, pins, expected):
    example = programs.matmul(272, 64, 208, dtype, layout)
    assert expected in cubin_of(check(example, family, **TILE | {"steps": 2} | pins)).ptx


@SLOW
@pytest.mark.parametrize(
    ("name", "form"),
    [("gated", "products"), ("head_norm", "reductions"), ("cross_entropy", "split_64")],
)
def test_fused_products_match_numpy(name, form):
    cubin_of(check(fused.FUSED[name], fusion=form))


@SLOW
@pytest.mark.parametrize("name", jagged.JAGGED)
def test_jagged_products_match_numpy(name):
    check(jagged.JAGGED[name]())


@SLOW
@pytest.mark.parametrize("family", [SHARED, PAIR])
def test_one_kernel_serves_other_sizes(family):
    example = CONTRACTIONS["linear"]
    check_sizes(example, example.steps(B200, intrinsics=family, cores=4, **TILE), B200)


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=SLOW)])
def test_attention_hands_its_weights_over_in_tensor_memory(overlap):
    tile = {"repeat_rows": 1, "group_rows": 2, "keys": 32, "split_k": 1, "overlap": overlap}
    check(chains.attention(1, 1, 136, 72, 32, causal=True), FAMILY, **tile)


@SLOW
@pytest.mark.parametrize("name", chains.CHAINS)
def test_sampled_chains_match_float64(name):
    cubin_of(check(chains.CHAINS[name], FAMILY, fusion="none"))


@SLOW
@pytest.mark.parametrize("name", ["gemm_4k", "bias_gelu", "float8", "attention", "causal"])
def test_sampled_kernels_of_full_size_do_not_spill(name):
    for schedule in autosched.sample(workloads.NAMED[name](), B200, 3, intrinsics=FAMILY):
        cubin_of(schedule)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ({"free": lambda *_: ir.sequence([])}, "without freeing its tensor memory"),
        ({"commit": lambda *_: ir.sequence([])}, "deadlock"),
        ({"elect": lambda: ir.every([])}, "several lanes issue"),
    ],
)
def test_the_emulator_refuses_what_the_hardware_would(mistake, fault):
    right, example = SHIPPED[f"{SHARED}.float16"], programs.matmul(16, 16, 16)
    wrong = replace(right, memory=replace(right.memory, **mistake))
    with pytest.raises(Fault, match=fault):
        emulate(schedule_of(example.func, SHARED), example.arguments(), B200, [wrong])
