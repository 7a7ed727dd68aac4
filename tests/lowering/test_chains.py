"""Fused chains of two contractions, emulated and compiled without a GPU."""

import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from tvm import s_tir, te, tirx

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from autosched.intrinsics.catalog import select
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from autosched.tir import ir
from autosched.tir.relaxations import STRICT
from tests.support import chains, programs
from tests.support.emulator import counted_wgmmas, emulate

H100, WGMMA, MMA = "nvidia/nvidia-h100", "nvidia.wgmma", "nvidia.mma"
TILE = {"repeat_rows": 1, "group_rows": 1, "keys": 64, "split_k": 1}


def schedule_of(func, family=WGMMA, cores=2, allowed=STRICT, **pins):
    """With few cores, small functions already need persistent blocks."""
    hardware, pins = replace(describe(H100), cores=cores), {"fusion": "none"} | pins
    space = make_space(accept(func), hardware, None, select([family]), pins, allowed)
    return apply_steps(space.func, space.sample(Random(0)).steps)


def check(example, *arguments, **pins):
    schedule = schedule_of(example.func, *arguments, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays))
    return autosched.compile(schedule, H100)


@pytest.mark.parametrize("name", chains.CHAINS)
def test_a_chain_is_fused_and_matches_float64(name):
    family = MMA if list(chains.CHAINS).index(name) % 3 == 0 else WGMMA
    kernel = check(chains.CHAINS[name], family, split_k=1, persistent=False)
    assert len(set(re.findall(r"main_kernel\w*", kernel.source))) == 1
    assert kernel._binary.workspace_bytes == 0


@pytest.mark.parametrize(
    ("name", "pins", "expected"),
    [
        (
            "causal",
            {"overlap": True, "ping_pong": True, "group_rows": 2, "store": "tma"},
            "tma_store",
        ),
        (
            "causal",
            {"overlap": False, "tma": False, "persistent": True, "on_demand": False},
            "cp_async",
        ),
        ("hstu", {"overlap": True, "on_demand": True, "tma": True, "store": "tma"}, "atomicAdd"),
        ("hstu", {"overlap": True, "ping_pong": True, "group_rows": 3, "keys": 32}, "wgmma"),
        ("sigmoid_attention", {"quick_math": False, "store": "staged"}, "expf"),
    ],
)
def test_each_way_of_running_a_block(name, pins, expected):
    source = check(chains.CHAINS[name], **TILE | pins).source
    assert expected in source and ("approx" in source) <= pins.get("quick_math", True)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("padded_with_an_empty_batch", WGMMA),
        ("late_softmax", MMA),
        ("two_layers", MMA),
        ("blind_rows_hidden", WGMMA),
    ],
)
def test_keys_can_be_split_among_blocks(name, family):
    assert (
        "main_kernel_1" in check(chains.CHAINS[name], family, cores=132, keys=16, split_k=3).source
    )


@pytest.mark.parametrize(
    ("example", "tiles"),
    [
        (chains.attention(1, 1, 256, 256, 16, causal=True), 1 + 2 + 3 + 4),
        (chains.attention(1, 1, 256, 256, 16, causal=True, window=10), 1 + 2 + 2 + 2),
        (chains.attention(2, 1, 64, 256, 16, lengths=[65, 0]), 2 + 4),
        (chains.hstu([130, 0], [4, 0], 256, size=16), 2 * (1 + 2 + 3)),
    ],
)
def test_tiles_that_a_mask_empties_are_skipped(example, tiles, monkeypatch):
    issued = counted_wgmmas(monkeypatch)
    check(example, **TILE)
    assert issued.count("64") == 4 * tiles  # Each warp issues the first product of a tile once.


@pytest.mark.parametrize("family", [WGMMA, MMA])
@pytest.mark.parametrize(
    ("name", "paired"), [("causal_bias", 1), ("gated_by_inputs", 2), ("bias_softcap", 0)]
)
def test_biases_come_in_pairs_where_their_rows_are_aligned(name, paired, family):
    source = check(chains.CHAINS[name], family, **TILE, quick_math=True).source
    assert len(set(re.findall(r"uint (\w+_pairs)", source))) == paired


def test_a_nan_in_one_sequence_stays_out_of_the_others():
    example = chains.hstu([70, 30], [1, 1], 128)
    schedule, arrays = schedule_of(example.func, **TILE, tma=True), example.arguments()
    for operand in arrays[:3]:
        operand[70:] = np.nan
    example.check(lambda *given: emulate(schedule, given), arrays)
    assert np.isfinite(arrays[-1][:70]).all()


@pytest.mark.parametrize("name", chains.CHAINS)
def test_the_tiling_is_right_as_plain_loops_and_in_the_tile_ir(name):
    example, number = chains.CHAINS[name], list(chains.CHAINS).index(name)
    pins = {"keys": 16, "split_k": [3, 2, 1] if number % 2 else 1}
    schedule = schedule_of(example.func, MMA if number % 3 else WGMMA, cores=132, **pins)
    example.check(programs.without_threads(schedule))
    example.check(lambda *arrays: interpret(schedule, arrays))


def test_a_tiling_without_its_correction_is_wrong_as_plain_loops():
    def uncorrected(block):
        is_correction = block.name_hint.endswith("_correction")
        one = is_correction and tirx.BufferStore(block.body.buffer, 1.0, block.body.indices)
        return ir.with_fields(block, body=one) if is_correction else block

    example = chains.CHAINS["causal"]
    func = schedule_of(example.func, MMA, keys=16, split_k=1).mod["main"]
    spoilt = s_tir.Schedule(func.with_body(ir.rewrite(func.body, s_tir.SBlock, uncorrected)))
    with pytest.raises(AssertionError):
        example.check(programs.without_threads(spoilt))


@pytest.mark.parametrize("name", ["causal", "hstu"])
def test_a_plug_in_whose_rows_a_log_cannot_tell_is_tiled_anew(name):
    renamed = [replace(each, name=f"mine.{n}") for n, each in enumerate(select([WGMMA]))]
    example, hardware = chains.CHAINS[name], replace(describe(H100), cores=2)
    space = make_space(accept(example.func), hardware, None, renamed, TILE)
    schedule = apply_steps(space.func, space.sample(Random(0)).steps)
    example.check(programs.without_threads(schedule))
    example.check(lambda *arrays: emulate(schedule, arrays, intrinsics=renamed))


def test_no_memory_grows_with_the_square_of_the_length():
    for schedule in autosched.sample(
        workloads.attention(1, 8, 16384, 16384, 64, causal=True), H100, 20
    ):
        assert sum(map(ir.bytes_of, schedule.mod["main"].body.block.alloc_buffers)) < 16384**2


def test_what_cannot_be_made_online_is_left_unfused_and_right():
    def centred(scores):
        j = te.reduce_axis((0, 48))
        total = te.compute((20,), lambda i: te.sum(scores[i, j], axis=j))
        return te.compute(
            scores.shape, lambda i, n: (scores[i, n] - total[i] / 48).astype("float16")
        ), None

    example = chains.between_products(20, 48, centred, lambda s: s - s.mean(1)[:, None])
    assert check(example, MMA)._binary.workspace_bytes >= 20 * 48 * 2
