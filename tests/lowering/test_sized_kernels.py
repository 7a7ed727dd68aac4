"""GPU kernels that read their sizes at run time, emulated and compiled without a GPU."""

import pytest
from tvm import te

from autosched import workloads
from autosched.analysis import accept
from autosched.building.fallback import compile_general
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED
from autosched.logs import best_first, read_log
from autosched.lowering import compile_variant
from tests.support import logged, sized
from tests.support.emulator import emulator_of
from tests.support.sized import CHAINS, CONTRACTIONS, H100, SWEEPS

WGMMA = {"intrinsics": "nvidia.wgmma.shared", "cores": 2, "steps": 4}
TILE = {"repeat_rows": 1, "repeat_columns": 4, "group_rows": 1, "group_columns": 1}
THIN = TILE | {"repeat_columns": 2, "cores": 16, "swap": True, "split_k": 2, "cluster_k": False}


def check(example, steps, target=H100):
    coverage, run = emulator_of(example.func, steps, example.at, target)
    for sizes in example.others:
        assert coverage.holds(sizes)
        example.check(lambda *arrays, sizes=sizes: run(sizes, arrays), sizes)


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("linear", TILE | {"cluster": 2, "band": 4, "ping_pong": True, "store": "tma"}),
        ("all sizes", TILE | {"cluster": 2, "band": 1, "persistent": False, "store": "tma"}),
        ("all sizes", TILE | {"cores": 32, "split_k": 2, "tma": True}),
        ("decode", THIN | {"store": "tma"}),
        ("decode", THIN | {"cluster_k": True}),
        ("one row", THIN | {"split_k": 1, "repeat_columns": 1, "store": "staged"}),
        ("batch", {"tma": True}),
        ("tokens", {"tma": True}),
        ("conv", {}),
    ],
)
def test_blocks_with_roles(name, pins):
    check(CONTRACTIONS[name], CONTRACTIONS[name].steps(H100, **WGMMA | pins))


@pytest.mark.parametrize("name", ["transposed", "odd", "int8"])
def test_cooperative_blocks(name):
    check(CONTRACTIONS[name], CONTRACTIONS[name].steps(H100, 1, "nvidia.mma", cores=16))


@pytest.mark.parametrize("name", ["softmax", "one norm", "differences", "transpose", "row sums"])
def test_sweeps(name):
    check(SWEEPS[name], SWEEPS[name].steps(H100, 0 if name == "row sums" else 1))


@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
def test_chains(family):
    check(CHAINS["decoding"], CHAINS["decoding"].steps(H100, 0, family, cores=2))


@pytest.mark.parametrize("example", [CONTRACTIONS["transposed"], SWEEPS["softmax"]])
def test_the_plain_kernel(example):
    others = [dict.fromkeys(example.at, size) for size in (1, 13)]
    check(example._replace(others=others), None)


def test_a_row_in_registers_limits_the_sizes():
    coverage, _ = emulator_of(
        (example := SWEEPS["softmax"]).func, example.steps(H100, 1), example.at
    )
    assert coverage.holds({"m": 10**6, "n": 256})
    assert not any(coverage.holds({"m": 1, "n": n}) for n in (255, 4096))


@pytest.mark.parametrize(("name", "n", "rows"), [("gemm_4k", 4096, 4096), ("decode", 14336, 16)])
def test_a_winner_serves_every_number_of_rows(name, n, rows):
    func = accept(workloads.matmul(te.var("m", "int64"), n, 4096, layout="nt"), symbolic=True)
    records = read_log(logged.ROOT / "tuning_logs" / f"h100-{name}.jsonl").records
    steps = best_first(records)[0].trial.steps
    binary = compile_variant(func, steps, {"m": rows}, describe(H100), SHIPPED)
    assert all(binary.serves({"m": m}) for m in (*range(1, 300), 100_000))
    assert not binary.serves({"m": 2**31 // n + 1}) and "tma_load" in binary.source


def test_the_general_kernel_has_matrix_cores_for_any_alignment():
    binary = compile_general(sized.CONTRACTIONS["transposed"].func, describe(H100), SHIPPED)
    assert "mma" in binary.chosen({"m": 3, "k": 4097}).source
    assert binary.serves({"m": 2**33, "k": 0})
