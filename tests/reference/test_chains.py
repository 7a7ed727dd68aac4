"""Chains with large intermediates: their bounds, their slices and their inputs."""

import operator

import numpy as np
import pytest
from tvm import te

from autosched import ArgumentError
from autosched.analysis import accept
from autosched.hardware import cpu, describe
from autosched.lowering.host.entry import parameters_of
from autosched.measure.room import check_room
from autosched.reference import Given, Host, Leeway, make_cases
from autosched.reference.evaluation import Evaluator
from autosched.reference.slices import runs_of
from autosched.tir import ir
from autosched.workloads import NAMED, attention, hstu_attention
from tests.reference.fused_models import jagged_attention, online_attention

pytestmark = pytest.mark.slow


VARIANTS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 100},
    "softcap": {"softcap": 50.0},
    "bias": {"bias": True},
    "padded": {"padded": True},
    "grouped bshd": {"kv_heads": 1, "layout": "bshd", "causal": True},
    "large logits": {"scale": 4.0, "causal": True},
    "large capped logits": {"scale": 4.0, "softcap": 30.0},
}
LONGEST = 192
OFFSETS, TARGETS = np.int32([5, 105, 105, 297, 298, 448, 508]), np.int32([3, 0, 20, 1, 7, 2])


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(Host, "slice_elements", 1 << 14)


def cases_of(func, **inputs):
    given = {n: inputs[p.name] for n, p in enumerate(func.params) if p.name in inputs}
    return make_cases(accept(func), 0, given=Given(given))


def first_case(func, **inputs):
    return cases_of(func, **inputs)[0]


def bounds_in(case):
    return case.bounds[len(case.arguments) - 1]


def passes(case, out):
    return bounds_in(case).first_miss(out) is None


def jagged_case(offsets=OFFSETS):
    return first_case(hstu_attention(6, 520, LONGEST, 2, 32), Offsets=offsets, Targets=TARGETS)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bounds_admit_an_online_softmax_and_catch_its_faults(variant, dtype):
    options = VARIANTS[variant]
    func = attention(3, 2, 200, 256, 32, dtype, **options)
    case, *others = cases_of(func, Lengths=np.int32([0, 256, 150]))
    assert case.checked == 1
    with np.errstate(all="ignore"):
        assert all(passes(x, online_attention(x.arguments, **options)) for x in (case, *others))
    masks = options.keys() & {"causal", "padded"}
    for fault in ["dropped tile", "missed rescale", *["mask off by one"] * bool(masks)]:
        assert not passes(case, online_attention(case.arguments, fault, **options)), fault


def test_fully_masked_rows_are_held_to_the_mean_of_the_values():
    case = first_case(attention(1, 1, 8, 256, 32, padded=True), Lengths=np.int32([0]))
    mean = case.arguments[2].astype("float64").mean(2, keepdims=True)
    for end in bounds_in(case):
        assert np.abs(end - mean).max() < 1e-3


def test_hstu_bounds_admit_a_fused_kernel_and_catch_its_faults():
    case = jagged_case()
    right = jagged_attention(case.arguments, LONGEST)
    assert passes(case, right)
    for fault in ("dropped tile", "mask off by one"):
        assert not passes(case, jagged_attention(case.arguments, LONGEST, fault)), fault
    for row in (4, 508):
        stray = right.copy()
        stray[row, 1, 3] *= 1.02
        assert not passes(case, stray)


@pytest.mark.parametrize(
    "make",
    [
        lambda: first_case(attention(2, 4, 150, 256, 16, kv_heads=2, layout="bshd", window=9)),
        lambda: first_case(attention(1, 1, 300, 256, 16, padded=True)),
        lambda: first_case(attention(9, 5, 64, 64, 8, causal=True)),
        jagged_case,
    ],
)
def test_slices_add_up_to_the_whole(make, request):
    whole = make()
    request.getfixturevalue("small_slices")
    for ours, theirs in zip(bounds_in(make()), bounds_in(whole), strict=True):
        np.testing.assert_array_equal(ours.astype("float32"), theirs.astype("float32"))


def test_one_wrong_element_of_a_sliced_attention_is_found_wherever_it_lies(small_slices):
    func = attention(3, 2, 200, 256, 32, causal=True)
    assert len(Evaluator(accept(func), Leeway(), Host()).plan.cuts) == 3
    case, rng = first_case(func), np.random.default_rng(0)
    right = online_attention(case.arguments, causal=True)
    for position in rng.integers(right.size, size=200):
        spoilt = right.copy()
        spoilt.flat[position] += 0.02
        assert bounds_in(case).first_miss(spoilt) == position


def test_a_nan_in_the_inputs_spoils_only_its_own_row():
    q = np.ones((3, 2, 200, 32), "float16")
    q[1, 1, 7, 3] = np.nan
    case = first_case(attention(3, 2, 200, 256, 32), Q=q)
    assert passes(case, online_attention(case.arguments)) and case.checked == 1 - 1 / 1200


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([5, 105, 50, 200, 298, 448, 508], "Offsets does not ascend"),
        ([5, 105, 105, 297, 298, 448, 521], r"out of bounds at Q\[520"),
    ],
)
def test_bad_offsets_are_refused(offsets, message):
    with pytest.raises(ArgumentError, match=message):
        jagged_case(np.int32(offsets))


def test_generated_sequences_are_varied_and_fit():
    case = first_case(hstu_attention(24, 800, 64, 1, 8))
    lengths, targets = np.diff(case.arguments[3]), case.arguments[4]
    assert (lengths.min(), lengths.max()) == (0, 64)
    assert len(set(lengths)) > 10 and len(set(targets)) > 5
    assert np.mean(targets < lengths) > 0.5


def test_an_axis_that_a_stage_mixes_is_not_cut(small_slices):
    x, y = te.placeholder((200,), "float32", "X"), te.placeholder((300,), "float32", "Y")
    outer = te.compute((200, 300), lambda i, j: x[i] * y[j], "Outer")
    r = te.reduce_axis((0, 200), "r")
    out = te.compute((300,), lambda j: te.max(outer[199 - r, j], axis=r), "Out")
    case = first_case(te.create_prim_func([x, y, out]))
    assert evaluated_everywhere(case)
    assert passes(case, np.outer(*case.arguments[:2]).max(0))


def evaluated_everywhere(case):
    low, high = bounds_in(case)
    return (high - low).max() < 1e-4


def test_the_scores_of_the_hstu_benchmark_need_no_room(monkeypatch):
    monkeypatch.setattr(cpu, "available_memory", lambda: 4e9)
    func = accept(NAMED["hstu"]())
    assert sum(map(ir.bytes_of, func.body.block.alloc_buffers)) > 5e9
    check_room(func, parameters_of(func), describe("cpu"))


def test_chains_that_are_cut_apart_run_each_slice_once(small_slices):
    """The gradients that the backend makes of attention are three such chains."""
    x, y = (te.placeholder((2, 256), "float32") for _ in range(2))

    def chain(combine):
        pairs = te.compute((2, 256, 256), lambda b, i, j: combine(x[b, i], y[b, j]))
        j = te.reduce_axis((0, 256))
        return te.compute(x.shape, lambda b, i: te.max(pairs[b, i, j], j))

    ways = operator.add, operator.sub, operator.mul
    func = accept(te.create_prim_func([x, y, *map(chain, ways)]))
    plan = Evaluator(func, Leeway(), Host()).plan
    assert len(plan.cuts) == 6 and len(list(runs_of(plan.nests, plan.cuts))) == 6 * 8
    case = first_case(func)
    for n, way in enumerate(ways, 2):
        wanted = way(case.arguments[0][:, :, None], case.arguments[1][:, None]).max(-1)
        assert case.bounds[n].first_miss(wanted) is None
        assert case.bounds[n].first_miss(wanted + 0.01) is not None
