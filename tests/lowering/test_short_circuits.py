"""The first side of `and` and `or` guards the second, and a nested choice keeps its guard."""

import numpy as np
import pytest
from tvm import te, tirx, topi
from tvm.ir import Call

import autosched
from autosched.lowering.arithmetic import with_short_circuits
from autosched.tir import ir
from tests.support.emulator import emulate
from tests.support.fences import fenced
from tests.support.programs import Example

ROWS, COLUMNS, LONG = 8, 128, 700


def of_masked(result, answer):
    mask, x = (te.placeholder((ROWS, COLUMNS)) for _ in range(2))
    kept = te.compute(x.shape, lambda *i: tirx.if_then_else(mask[i] > 0, x[i], 0.0))
    func = te.create_prim_func([mask, x, result(mask, x, kept)])
    return Example(func, lambda mask, x: answer(np.where(mask > 0, x, 0), x))


def widened(choose):
    return of_masked(
        lambda mask, x, _: te.compute(
            (ROWS, LONG), lambda i, j: choose(j < COLUMNS, mask[i, j] > 0, x[i, j])
        ),
        lambda kept, _: np.pad(kept, [(0, 0), (0, LONG - COLUMNS)]),
    )


def _divided():
    a, b = (te.placeholder((ROWS, COLUMNS), "int32") for _ in range(2))
    out = te.compute(a.shape, lambda *i: tirx.And(b[i] % 2 > 0, a[i] // (b[i] % 2) > 0))
    func = te.create_prim_func([a, b, topi.cast(out, "int32")])
    return Example(func, lambda a, b: (b % 2 > 0) & (a > 0))


GUARDED = {
    "and": widened(lambda inside, seen, x: tirx.if_then_else(tirx.And(inside, seen), x, 0.0)),
    "or": widened(
        lambda inside, seen, x: tirx.if_then_else(tirx.Or(tirx.Not(inside), tirx.Not(seen)), 0.0, x)
    ),
    "padding": of_masked(
        lambda _, x, kept: topi.nn.pad(kept, [0, 0], [40, 300]),
        lambda kept, _: np.pad(kept, [(0, 40), (0, 300)]),
    ),
    "sums_of_padding": of_masked(
        lambda _, x, kept: topi.sum(topi.nn.pad(kept, [0, 0], [40, 300]), 1),
        lambda kept, _: np.pad(kept.sum(1), (0, 40)),
    ),
    "product_of_padding": of_masked(
        lambda _, x, kept: topi.nn.dense(topi.nn.pad(kept, [0, 0], [40, 0]), x),
        lambda kept, x: np.pad(kept @ x.T, [(0, 40), (0, 0)]),
    ),
    "division": _divided(),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_cpu_evaluates_nothing_that_a_guard_rules_out(name):
    example = GUARDED[name]
    for schedule in autosched.sample(example.func, "cpu", 4):
        kernel = autosched.compile(schedule, "cpu")
        example.check(lambda a, b, out, kernel=kernel: kernel(fenced(a), fenced(b), out))


@pytest.mark.parametrize("target", ["nvidia/nvidia-h100", "gfx942"])
@pytest.mark.parametrize("name", [name for name in GUARDED if name != "division"])
def test_a_gpu_loads_nothing_that_a_guard_rules_out(name, target):
    (schedule,) = autosched.sample(GUARDED[name].func, target, 1)
    GUARDED[name].check(lambda *arrays: emulate(schedule, arrays, target))
    assert autosched.compile(schedule, target).source


@pytest.mark.parametrize("rows", [1003, te.var("rows")], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("shorter", "branches"), [(0, False), (3, True)])
def test_only_a_mask_that_needs_its_guard_takes_a_branch(rows, shorter, branches):
    one, other = te.placeholder((rows, 1003)), te.placeholder((rows, 1003 - shorter))
    out = te.compute(one.shape, lambda *i: tirx.And(one[i] > 0, other[i] > 0))
    nest = te.create_prim_func([one, other, out]).body
    assert (not ir.find(with_short_circuits(nest, nest), tirx.And)) == branches


@pytest.mark.parametrize("is_and", [True, False], ids=["and", "or"])
def test_a_long_chain_of_guards_puts_no_choice_in_a_condition(is_and):
    """Each such choice would multiply the time to compile."""
    x, taps = te.placeholder((ROWS, COLUMNS)), range(12)

    def run(i, j):
        guards = [j + n < COLUMNS if is_and else j + n >= COLUMNS for n in taps]
        tests = [each for n in taps for each in (guards[n], x[i, j + n] > 0)]
        return (tirx.all if is_and else tirx.any)(*tests).astype("int32")

    func = te.create_prim_func([x, te.compute(x.shape, run)])
    choices = ir.find(with_short_circuits(func.body), Call)
    assert choices and not ir.find([each.args[0] for each in choices], Call)

    seen = np.random.default_rng(0).random((ROWS, COLUMNS)) < (0.9 if is_and else 0.1)
    padded = np.pad(seen, [(0, 0), (0, len(taps))], constant_values=not is_and)
    windows = [padded[:, n : n + COLUMNS] for n in taps]
    out = np.empty(seen.shape, "int32")
    autosched.compile(*autosched.sample(func, "cpu", 1), "cpu")(fenced(seen.astype("float32")), out)
    np.testing.assert_array_equal(out, (np.all if is_and else np.any)(windows, 0))
