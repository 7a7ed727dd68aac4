"""Masks, padding and clamped, reflected or wrapped indices on a CPU, at fixed or symbolic sizes."""

from itertools import product
from random import Random

import numpy as np
import pytest
from tvm import te, tirx, topi
from tvm.ir import Call

import autosched
from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.lowering import compile_variant
from autosched.lowering.sweeps import vectors
from autosched.runtime.kernel import Kernel
from autosched.search.setup import make_space
from autosched.tir import ir
from tests.support.fences import fenced

CPU, AT = describe("cpu"), {"m": 21, "n": 150}
BENDS = {
    "clamp": (lambda j, n: tirx.min(tirx.max(j, 0), n - 1), lambda j, n: np.clip(j, 0, n - 1)),
    "wrap": (lambda j, n: j % n,) * 2,
    "flipped_wrap": (lambda j, n: (n - 1 - j) % n,) * 2,
    "raised_wrap": (lambda j, n: (j + 2 * n) % n,) * 2,
    "half_turn": (lambda j, n: (j + n // 2) % n,) * 2,
    "truncated_wrap": (lambda j, n: tirx.truncmod(j + n, n), lambda j, n: j % n),
    "c_wrap": (lambda j, n: tirx.truncmod(tirx.truncmod(j, n) + n, n), lambda j, n: j % n),
    "reflect": (
        lambda j, n: n - 1 - tirx.abs(n - 1 - tirx.abs(j)),
        lambda j, n: n - 1 - abs(n - 1 - abs(j)),
    ),
    "halve": (lambda j, n: tirx.max(j, 0) // 2, lambda j, n: np.maximum(j, 0) // 2),
    "pad": (lambda j, n: j, lambda j, n: np.where((j >= 0) & (j < n), j, n)),
}


def window(bend, taps, sums=False, masked=False):
    """The sum of an input's elements at some offsets, or the sum of that along each row."""
    index, in_numpy = BENDS[bend]
    m, n = te.var("m"), te.var("n")
    x, mask = te.placeholder((m, n)), te.placeholder((m, n))

    def tap(i, j):
        inside = tirx.all(i >= 0, i < m, j >= 0, j < n) if bend == "pad" else True
        return tirx.if_then_else(inside, x[index(i, m), index(j, n)], 0.0)

    def element(i, j):
        total = sum(tap(i + down, j + across) for down, across in taps)
        return tirx.if_then_else(mask[i, j] > 0, total, 0.0) if masked else total

    def answer(x, mask):
        (i, j), (m, n), padded = np.indices(x.shape), x.shape, np.pad(x, (0, 1))
        total = sum(padded[in_numpy(i + down, m), in_numpy(j + across, n)] for down, across in taps)
        total = total * (mask > 0) if masked else total
        return total.sum(1) if sums else total

    out = te.compute((m, n), element)
    func = te.create_prim_func([x, mask, topi.sum(out, 1) if sums else out])
    return accept(func, symbolic=True), answer


def kernel_of(func, is_symbolic, seed=0, at=AT, **pins):
    fixed = specialise(func, at)
    if not is_symbolic:
        return autosched.compile(*autosched.sample(fixed, "cpu", 1, seed, **pins), "cpu")
    steps = make_space(fixed, CPU, None, select(None), pins).sample(Random(seed)).steps
    return Kernel(compile_variant(func, steps, at, CPU, SHIPPED))


def check(kernel, func, answer, sizes):
    *given, result = map(ir.shape_of, specialise(func, sizes).params)
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-9, 9, shape).astype("float32") for shape in given]
    for at_the_end in (True, False):
        arrays = [fenced(x, at_the_end) for x in (*inputs, np.full(result, np.nan, "float32"))]
        kernel(*arrays)
        np.testing.assert_array_equal(arrays[-1], answer(*inputs), str(sizes))


def check_a_random_window(bend, seed):
    random = Random(f"{bend}{seed}")
    reach = 2 if bend in ("reflect", "halve", "truncated_wrap") else 40
    taps = [(random.randint(-2, 2), random.randint(-reach, reach)) for _ in range(2)]
    func, answer = window(bend, taps, random.random() < 0.3, random.random() < 0.3)
    check(kernel_of(func, False, seed), func, answer, AT)
    kernel, least = kernel_of(func, True, seed), 3 if reach == 2 else 1
    for m, n in product([least, 5, 21], [least, 15, 16, 39, 64, 150, 259]):
        check(kernel, func, answer, {"m": m, "n": n})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("bend", BENDS)
def test_a_window_is_right_and_stays_in_memory_at_every_size(bend, seed):
    check_a_random_window(bend, seed)


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("bend", [name for name in BENDS if name != "halve"])
def test_the_inner_patches_neither_branch_nor_gather(bend, is_symbolic, monkeypatch):
    passes, spelt = vectors._Patch._passes, []
    monkeypatch.setattr(
        vectors._Patch, "_passes", lambda patch, x: spelt.append(x) or passes(patch, x)
    )
    func, answer = window(bend, [(-1, 2), (1, -2)], masked=True)
    check(kernel_of(func, is_symbolic, patch_0=8, patch_1=2), func, answer, AT)
    values = [store.value for formula in spelt[0] for store in formula.stores]
    columns = [x.indices[-1] for x in ir.loads(values)]
    columns = [x for x in columns if any(var.name == "row" for var in ir.variables(x))]
    assert columns
    assert not any(map(ir.is_choice, ir.find(values, Call)))
    assert not ir.find(columns, (tirx.Min, tirx.Max, tirx.FloorMod, tirx.Mod, tirx.Select))


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("shorter", [0, 9])
def test_an_epilogue_that_chooses_among_inputs_stays_in_memory(shorter, is_symbolic):
    m, n = te.var("m"), te.var("n")
    a, b = te.placeholder((m, 16)), te.placeholder((16, n))
    one, other = te.placeholder((m, n - shorter)), te.placeholder((m, n))
    sums = topi.matmul(a, b)

    def chosen(i, j):
        return tirx.if_then_else(tirx.And(j < n - shorter, sums[i, j] > 0), one[i, j], other[i, j])

    def answer(a, b, one, other):
        is_first = (np.arange(b.shape[1]) < one.shape[1]) & (a @ b > 0)
        return np.where(is_first, np.pad(one, [(0, 0), (0, shorter)]), other)

    func = accept(
        te.create_prim_func([a, b, one, other, te.compute((m, n), chosen)]), symbolic=True
    )
    kernel = kernel_of(func, is_symbolic, swap=False)
    for sizes in [AT, {"m": 1, "n": 10}, {"m": 30, "n": 64}][: 1 + 2 * is_symbolic]:
        check(kernel, func, answer, sizes)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_masked_load_finds_its_row_though_the_first_lane_is_off(dtype):
    m, n = te.var("m", dtype), te.var("n", dtype)
    x, mask = te.placeholder((m, n)), te.placeholder((m, n))
    out = te.compute(
        (m, n),
        lambda i, j: tirx.if_then_else(mask[i, j] > 0, x[tirx.max(m + 16 - i, 0) % m, j], 0.0),
    )

    def answer(x, mask):
        return np.where(mask > 0, x[(16 - np.arange(len(x))) % len(x)], 0)

    func, sizes = accept(te.create_prim_func([x, mask, out]), symbolic=True), {"m": 5, "n": 192}
    check(kernel_of(func, True, at=sizes, patch_0=48, patch_1=1), func, answer, sizes)


def test_a_patch_that_fits_the_least_size_leaves_every_size_served():
    m, n = te.var("m"), te.var("n")
    x = te.placeholder((m, n, 3))
    out = te.compute(x.shape, lambda i, j, k: x[tirx.min(i + 1, m - 1), j, k] + x[i, j, k])
    func = accept(te.create_prim_func([x, out]), symbolic=True)
    kernel = kernel_of(func, True, patch_0=2, patch_1=1)
    for sizes in (AT, {"m": 1, "n": 1}, {"m": 7, "n": 65}):
        check(kernel, func, lambda x: np.concatenate([x[1:], x[-1:]]) + x, sizes)
