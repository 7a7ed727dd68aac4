"""The CPUs' matrix instructions: run where this processor or qemu can, and compiled anywhere."""

import re

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.target import Target

import autosched
from autosched import workloads
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.lowering import compile_variant
from autosched.lowering.tiles.shuffles import Bound, regroup
from autosched.runtime.kernel import Kernel
from benchmarks.cpu.checks import check_intrinsic_here, check_product, product
from tests.support import programs, sized
from tests.support.qemu import needs_qemu, under_qemu

XEON = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "sapphirerapids"})
ARM = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1"})
X86_PRODUCTS = select(["x86.amx", "x86.vnni", "x86.avx512bf16", "x86.avx2.int16"])
ARM_PRODUCTS = select(["arm"])


def named(intrinsic):
    return intrinsic.name


def assembly(kernel, folder):
    (folder / "kernel.ll").write_text(kernel.source)
    load = tvm.get_global_func("ffi.Module.load_from_file.ll")
    return load(str(folder / "kernel.ll"), "ll").inspect_source("asm")


@pytest.mark.parametrize("intrinsic", X86_PRODUCTS, ids=named)
def test_x86_products_match_numpy(intrinsic):
    if missing := intrinsic.requires - describe("cpu").features:
        pytest.skip(f"this processor lacks {', '.join(sorted(missing))}")
    check_intrinsic_here(intrinsic)


@pytest.mark.parametrize("intrinsic", X86_PRODUCTS, ids=named)
def test_x86_products_compile_to_their_instruction(intrinsic, tmp_path):
    func = product((64, 64, 128), intrinsic.a.dtype, intrinsic.b.dtype, "nt")
    (schedule,) = autosched.sample(func, XEON, 1, intrinsics=[intrinsic])
    assert re.search(intrinsic.mnemonic, assembly(autosched.compile(schedule, XEON), tmp_path))


@needs_qemu
@pytest.mark.parametrize("intrinsic", ARM_PRODUCTS, ids=named)
def test_arm_products_match_numpy_under_qemu(intrinsic, tmp_path):
    seed = ARM_PRODUCTS.index(intrinsic)
    layout, constants = ["nn", "nt", "tn", "tt"][seed % 4], ["B"] * (seed % 3 == 0)
    func = product((37, 50, 600), intrinsic.a.dtype, intrinsic.b.dtype, layout)
    (schedule,) = autosched.sample(func, ARM, 1, seed, intrinsics=[intrinsic], constants=constants)
    kernel = autosched.compile(schedule, ARM)
    assert intrinsic.mnemonic in assembly(kernel, tmp_path)
    check_product(under_qemu(kernel), func, layout)


@needs_qemu
def test_a_convolution_matches_numpy_under_qemu():
    example = programs.conv2d(1, 6, 12, 10, dtype="int8")
    kernel = autosched.compile(
        autosched.sample(example.func, ARM, 1, intrinsics=["arm.i8mm"])[0], ARM
    )
    assert "smmla" in kernel.source
    example.check(under_qemu(kernel))


@pytest.mark.parametrize(
    ("processor", "dtype", "instruction"),
    [
        ("sapphirerapids", "bfloat16", "tdpbf16ps"),
        ("sapphirerapids", "int8", "tdpbssd"),
        ("cascadelake", "int8", "vpdpbusd"),
        ("haswell", "uint8", "pmadd.wd"),
    ],
)
def test_a_processor_gets_its_fastest_instruction(processor, dtype, instruction):
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": processor})
    (schedule,) = autosched.sample(workloads.matmul(64, 64, 64, dtype), target, 1)
    assert instruction in autosched.compile(schedule, target).source


def test_the_first_pick_for_amx_uses_all_tiles_and_packs_with_vectors(tmp_path):
    func = workloads.matmul(2048, 2048, 2048, "bfloat16")
    with pytest.warns(autosched.AutoschedWarning):
        code = assembly(autosched.build(func, XEON, log=tmp_path / "log.jsonl"), tmp_path)
    assert set(re.findall(r"%tmm(\d)", code)) == set("01234567")
    assert all(each in code for each in ("ldtilecfg", "tilerelease", "syscall", "vpermt2w"))


@pytest.mark.parametrize(
    "name", ["nn_ragged", "tt_batched", "transposed_result", "conv", "gathered_rows"]
)
def test_operands_packed_by_all_threads_match_numpy(name):
    example = programs.EXAMPLES[name]
    tiles = {"group_rows": 1, "group_columns": 1, "repeat_columns": 1}
    (schedule,) = autosched.sample(example.func, "cpu", 1, pack_b=True, **tiles)
    kernel = autosched.compile(schedule, "cpu")
    assert kernel._binary.workspace_bytes > 0
    example.check(kernel)


def test_a_transposition_takes_n_log_n_shuffles():
    rows = [Bound(tvm.ir.Var("row", "uint32x16"), list(range(n, 256, 16))) for n in range(16)]
    bindings = []
    offsets = sorted(list(each.offsets) for each in regroup(rows, bindings))
    assert offsets == np.arange(256).reshape(16, 16).tolist()
    assert len(bindings) == 16 * 4


@pytest.mark.parametrize(("dtype", "layout"), [("int8", "nn"), ("int8", "tt"), ("float32", "nt")])
def test_packed_operands_serve_symbolic_sizes(dtype, layout):
    func = workloads.batch_matmul(*map(te.var, "bmnk"), dtype, layout)
    answer = programs.matmul(1, 1, 1, dtype, layout).answer
    example = sized.sized(func, answer, b=[2, 1, 3], m=[40, 1, 75], n=[48, 5, 130], k=[72, 3, 301])
    tiles = {"group_rows": 1, "group_columns": 1, "repeat_columns": 2}
    steps = example.steps("cpu", pack_a=True, pack_b=True, **tiles)
    kernel = Kernel(compile_variant(example.func, steps, example.at, describe("cpu"), SHIPPED))
    for sizes in (example.at, *example.others):
        example.check(kernel, sizes)


@pytest.mark.parametrize(
    "func",
    [
        workloads.conv2d(1, 9, 9, 3, 16, 5, 2, 2, "bfloat16"),
        workloads.quantized_linear(9, 40, 128, dtype="bfloat16"),
        workloads.matmul(40, 48, 100, "float8_e4m3fn", "nt"),
    ],
    ids=["gathered", "computed", "widened"],
)
def test_any_bfloat16_operand_can_be_packed_for_amx(func):
    assert "tdpbf16ps" in autosched.compile(autosched.sample(func, XEON, 1)[0], XEON).source
