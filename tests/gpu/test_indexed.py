from functools import partial

import numpy as np
import pytest

import autosched
from benchmarks.checks.programs import first_fault, on_device
from benchmarks.functions.scatters import generate_scatter
from tests.support import scatters, selections

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def sampled(func, count, **options):
    schedules = autosched.sample(func, "cuda", count, **options)
    return [partial(on_device, autosched.compile(each, "cuda")) for each in schedules]


@pytest.mark.parametrize("name", selections.EXAMPLES)
def test_sorts(name):
    for run in sampled((example := selections.EXAMPLES[name]).func, 3):
        example.check(run)


@pytest.mark.parametrize("name", scatters.EXAMPLES)
def test_scatters(name):
    for run in sampled((example := scatters.EXAMPLES[name]()).func, 4, deterministic=False):
        example.check(run, skew=0.7)


@pytest.mark.parametrize("seed", range(24))
def test_generated_scatters(seed):
    func = generate_scatter(seed, elements=30_000)
    assert first_fault(func, seed, *sampled(func, 1, seed=seed, deterministic=False)) is None


@pytest.mark.parametrize("method", ["sorted", "fixed_point"])
def test_a_sum_of_floats_has_the_same_bits_on_every_run(method):
    example = scatters.embedding_gradient(50_000, 8, 100)
    (run,), arrays = sampled(example.func, 1, method=method), example.arguments(0.5, whole=False)
    results = set()
    for _ in range(5):
        run(*arrays)
        results.add(arrays[-1].tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(arrays[-1], example.expected(arrays)[-1], atol=1e-2)


@pytest.mark.parametrize("run", [1, 4])
def test_atomics_do_not_flush_denormals(run):
    example = scatters.embedding_gradient(5000, 8, 100)
    (kernel,) = sampled(
        example.func, 1, deterministic=False, method="atomic", private=False, run=run
    )
    arrays = example.arguments()
    arrays[0] *= np.float32(2.0**-149)
    kernel(*arrays)
    np.testing.assert_array_equal(arrays[-1], example.expected(arrays)[-1])


def test_a_record_by_atomics_serves_only_those_who_allow_it(log):
    func = scatters.embedding_gradient(5000, 8, 100).func
    result = autosched.tune(func, "cuda", trials=2, log=log, deterministic=False, method="atomic")
    assert all(trial.nondeterministic for trial in result.trials) and not result.serial
    assert autosched.replay(func, "cuda", log=log) is None
    assert autosched.build(func, "cuda", log=log, deterministic=False).tuned
