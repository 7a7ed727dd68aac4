"""Products whose conditions empty some tiles, emulated and compiled without a GPU."""

from dataclasses import replace
from random import Random

import pytest

import autosched
from autosched.analysis import Program, accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.support import jagged
from tests.support.emulator import counted_wgmmas, emulate
from tests.support.jagged import JAGGED

H100, WGMMA, MMA = "nvidia/nvidia-h100", "nvidia.wgmma.shared", "nvidia.mma"
TILE = {"repeat_rows": 1, "repeat_columns": 4, "group_rows": 1, "group_columns": 1, "split_k": 1}
BULK = {"copy_a": "tma", "copy_b": "tma", "steps": 2, "swap": False} | TILE
"""Tiles of 64×32×32, whose iterations are two instructions of four warps."""


def check(example, family=WGMMA, cores=2, **pins):
    """With few cores, each block takes several tiles."""
    func, hardware = accept(example.func), replace(describe(H100), cores=cores)
    space = make_space(func, hardware, None, select([family]), pins)
    schedule = apply_steps(func, space.sample(Random(0)).steps)
    example.check(lambda *arrays: emulate(schedule, arrays))
    return schedule


@pytest.mark.parametrize(
    ("name", "pins", "iterations"),
    [
        ("experts", {"ping_pong": True, "store": "tma"}, (3 + 1 + 1) * 2 * 3),
        ("biased_experts", {"cluster": 2, "store": "tma"}, (3 + 1 + 1) * 2 * 3),
        ("experts_by_range", {"band": 2}, (3 + 1 + 2) * 2 * 3),
        ("gated_experts", {"fusion": "products"}, (3 + 1 + 1) * 2 * 3 * 2),
        ("jagged_columns", {"cluster": 2, "store": "staged"}, 2 * (5 + 1 + 2) * 3),
        ("padded_batch", {"store": "direct"}, (3 + 1 + 3) * 2 * 3),
        ("triangular_result", {"store": "tma", "cluster": 1}, (2 + 4 + 6 + 7) * 3),
        ("weight_gradient", {"ping_pong": True}, 2 * 2 * (5 + 1 + 2)),
        ("triangular_operand", {"pack_a": False}, 2 * (7 + 5 + 3 + 1)),
        ("zeroed_padding", {}, (3 + 1 + 1) * 2 * 3),
    ],
)
def test_only_what_counts_is_multiplied(name, pins, iterations, monkeypatch):
    issued = counted_wgmmas(monkeypatch)
    schedule = check(JAGGED[name](), **BULK, **pins)
    # The padding of a dense K of 80 spares its last instruction.
    is_cut = name in ("weight_gradient", "triangular_operand", "zeroed_padding")
    assert len(issued) == 4 * (iterations * 2 if is_cut else iterations // 3 * 5)
    assert not schedule.mod["main"].body.block.alloc_buffers


@pytest.mark.parametrize("name", ["experts", "triangular_result", "weight_gradient"])
def test_warps_that_all_copy_skip_too(name):
    check(JAGGED[name](), MMA, repeat_rows=2, repeat_columns=4, group_rows=2, group_columns=1)


@pytest.mark.parametrize("lengths", [[0, 0], [0] * 33 + [70, 0, 1] + [0] * 30 + [2]])
def test_batches_may_be_empty_and_outnumber_the_lanes(lengths):
    check(jagged.experts(lengths, n=32, k=32), **TILE)


def test_a_loaded_mask_is_read_only_for_rows_that_exist():
    check(jagged.masked_rows(), **BULK, store="tma")


def test_parts_of_a_split_reduction_skip_the_same_tiles():
    check(jagged.experts(k=128), cores=132, **BULK | {"split_k": 2}, store="tma")


@pytest.mark.parametrize("name", ["experts", "triangular_result"])
def test_on_a_cpu(name):
    example = JAGGED[name]()
    example.check(autosched.compile(autosched.sample(example.func, "cpu", 1)[0], "cpu"))


def test_an_untuned_kernel_is_fused_and_on_the_matrix_cores(tmp_path):
    with pytest.warns(autosched.AutoschedWarning):
        source = autosched.build(
            jagged.experts([512] * 8, 1024, 1024).func, H100, log=tmp_path
        ).source
    assert "wgmma.mma_async" in source and "main_kernel_1" not in source


def test_stores_that_may_collide_stay_as_written():
    assert Program(accept(jagged.experts().func)).stages[-1].guarded
    assert not Program(accept(jagged.overlapping_rows())).stages[-1].guarded
