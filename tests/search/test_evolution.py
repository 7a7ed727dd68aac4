"""The search on a made-up device, whose times the roofline knows nothing about."""

from functools import partial
from math import log2
from random import Random

import pytest
from scipy.stats import spearmanr
from tvm import topi

from autosched import workloads
from autosched.analysis import accept
from autosched.cost_model import BoostedModel, Prior
from autosched.cost_model.features import kernels_of
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.search import Evolution
from autosched.search.setup import make_search, make_space
from benchmarks.functions.convolutions import Convolution
from tests.support import programs, streaming
from tests.support.pinning import space_of

H100 = "nvidia/nvidia-h100"
SPACE = space_of(workloads.matmul(1024, 1024, 1024), "nvidia/nvidia-a100")
IDEAL = {"0.repeat_rows": 2, "0.repeat_columns": 3, "0.group_rows": 4, "0.steps": 2, "0.stages": 5}


def latency(trace):
    return 1 + sum(abs(log2(trace.decisions[name] / ideal)) for name, ideal in IDEAL.items())


def search(seed, batches, space=SPACE, measure=latency):
    evolution, measured = Evolution(space, BoostedModel(space, Prior(), seed), seed), []
    for _ in range(batches):
        traces = evolution.propose(12)
        evolution.observe(traces, [measure(trace) for trace in traces])
        measured += traces
    return measured


@pytest.mark.slow
def test_it_finds_what_random_sampling_does_not_and_repeats_nothing():
    runs, rng = [search(seed, batches=10) for seed in range(4)], Random(0)
    assert all(len({trace.key for trace in measured}) == 120 for measured in runs)
    bests = [min(map(latency, measured)) for measured in runs]
    assert min(bests) == 1 and max(bests) < min(latency(SPACE.sample(rng)) for _ in range(120))


def test_the_same_seed_and_measurements_give_the_same_proposals():
    first, again, other = ([trace.key for trace in search(seed, 3)] for seed in (1, 1, 2))
    assert first == again != other


def test_a_small_space_is_used_up():
    space = space_of(programs.prefix_sums().func, "cpu")
    assert len(search(0, 3, space, lambda trace: 1.0)) == 1


def test_the_model_ranks_candidates_that_it_has_not_seen():
    rng, model = Random(0), BoostedModel(SPACE, Prior(), seed=0)
    known, unseen = ([SPACE.sample(rng) for _ in range(200)] for _ in range(2))
    speeds = [-latency(trace) for trace in unseen]
    before = spearmanr(model.scores(unseen), speeds).statistic
    model.update(known, [latency(trace) for trace in known])
    assert spearmanr(model.scores(unseen), speeds).statistic > 0.7 > before


def test_bank_conflicts_are_a_feature():
    def seen(dtype):
        space, rng = (
            space_of(workloads.matmul(512, 512, 512, dtype), "nvidia/nvidia-a100"),
            Random(0),
        )
        kernels = (kernels_of(space.sample(rng), space)[0] for _ in range(60))
        return {kernel.features["bank_conflicts"] for kernel in kernels}

    assert seen("float16") == {1} and max(seen("int8")) > 1


def test_a_batch_varies_the_kernel_that_takes_the_time():
    """The copy of the weights has many schedules that are all but equal."""
    func = Convolution((4, 512, 127, 127), 96, transposed=True, last="xy").func()
    space = make_space(accept(func), describe(H100), None, select(None), {"fusion": "packed"})
    products = [
        frozenset(x for x in trace.decisions.items() if x[0].startswith(f"{handle}."))
        for trace in make_search(space, 0).propose(8)
        for handle, usage in trace.usages.items()
        if "tile_rows" in usage.notes
    ]
    assert len(set(products)) == len(products) == 8


@pytest.mark.parametrize("length", [7568, 7569, 7570])
def test_lanes_along_a_row_share_their_lines_whatever_its_length(length):
    func = streaming.unary((2048, length), partial(topi.sum, axis=1), None, "float16").func
    pins = {"width": 1, "patch_0": 1, "across": 128}
    space = make_space(accept(func), describe(H100), None, (), pins)
    (kernel,) = kernels_of(space.sample(Random(0)), space)
    assert kernel.features["loaded_lines"] == 1
