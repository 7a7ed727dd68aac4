"""Paged caches, shared keys and wide heads, emulated and compiled without a GPU."""

from random import Random

import pytest
from tvm import te

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from autosched.intrinsics.catalog import select
from autosched.logs import read_log
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.lowering.test_chains import H100, MMA, TILE, WGMMA, check, schedule_of
from tests.support import programs
from tests.support.emulator import counted_wgmmas, emulate, emulator_of
from tests.support.logged import ROOT
from tests.support.serving import BY_THREADS, PAGED, SERVING, WIDE, Paged

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", PAGED | BY_THREADS)
def test_pages_come_in_bulk_if_their_rows_are_a_box(name):
    kernel = check(SERVING[name], **TILE, tma=True, store="direct")
    assert ("int pages" in kernel.source) == (name in PAGED)


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_slow_copying_warp_keeps_up_with_sequences_of_one_tile(on_demand):
    pins = {"tma": True, "persistent": True, "on_demand": on_demand}
    check(Paged([1, 130, 0, 64, 2], 4, 256, 64, kv_heads=1), cores=1, **TILE, **pins)


@pytest.mark.parametrize("name", ["heads_first", "pages_of_1", "narrow_latent", "heads_of_320"])
def test_warps_that_copy_for_themselves_do_the_same(name):
    check(SERVING[name], MMA, cores=132, keys=16, split_k=2)


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("latent", {"keys": 64, "overlap": False, "tma": True, "persistent": False}),
        ("latent", {"keys": 32, "overlap": True, "split_k": 2, "persistent": True}),
        ("narrow_latent", {"keys": 32, "overlap": True}),
        ("heads_of_320", {"keys": 32, "cores": 1, "persistent": True, "store": "tma", "tma": True}),
        ("heads_of_512", {"keys": 32, "tma": False}),
        ("deep_keys", {"keys": 32, "group_rows": 2}),
    ],
)
def test_wide_heads_are_fused(name, pins):
    kernel = check(WIDE[name], **{"split_k": 1, "on_demand": False} | pins)
    assert ("main_kernel_1" in kernel.source) == ("split_k" in pins)


@pytest.mark.parametrize("name", ["several_queries", "narrow_latent", "heads_of_320"])
def test_the_tiling_is_right_as_plain_loops_and_in_the_tile_ir(name):
    schedule = schedule_of(SERVING[name].func, keys=32)
    SERVING[name].check(programs.without_threads(schedule))
    SERVING[name].check(lambda *arrays: interpret(schedule, arrays))


@pytest.mark.parametrize(("shares", "blocks"), [(True, 2), (False, 8)])
def test_heads_share_the_tiles_below_each_length(shares, blocks, monkeypatch):
    example, issued = Paged([65, 10], 8, 256, 16, kv_heads=2), counted_wgmmas(monkeypatch)
    schedule = schedule_of(example.func, WGMMA, **TILE, share_keys=shares)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert issued.count("64") == 4 * blocks * (2 + 1)  # Each warp issues a tile's scores once.


def test_a_latent_cache_is_loaded_once():
    script = schedule_of(WIDE["latent"].func).mod.script()
    assert script.count("= T.if_then_else(v_key < Lengths") == 1


def test_long_sequences_are_split_even_if_every_core_has_work():
    assert autosched.sample(workloads.paged_attention(64, 8, 8192, 128), H100, 1, split_k=4)
    with pytest.raises(autosched.ScheduleError):
        autosched.sample(workloads.attention(64, 8, 1, 8192, 128), H100, 1, split_k=4)


def test_one_schedule_serves_any_batch_and_any_number_of_pages():
    options = {"kv_heads": 2, "pages": te.var("pages")}
    func = accept(
        workloads.paged_attention(te.var("b"), 4, 160, 32, "float16", **options), symbolic=True
    )
    at, pins = {"b": 4, "pages": 64}, TILE | {"tma": True, "store": "direct"}
    space = make_space(specialise(func, at), describe(H100), None, select([WGMMA]), pins)
    _, run = emulator_of(func, space.sample(Random(0)).steps, at)
    PAGED["pages_of_16"].check(lambda *arrays: run({"b": 3, "pages": 30}, arrays))


@pytest.mark.parametrize("number", range(2))
def test_a_stored_record_gives_a_right_kernel(number):
    stored = read_log(ROOT / "tests" / "logs" / "format_1" / "serving.jsonl")
    record = stored.records[number]
    schedule = apply_steps(accept(stored.workloads[record.workload].function()), record.trial.steps)
    example = [
        Paged([50], 4, 64, 288, kv_heads=1, latent=272),
        programs.matmul(2, 256, 512, "float16", "nt"),
    ][number]
    example.check(lambda *arrays: emulate(schedule, arrays))
