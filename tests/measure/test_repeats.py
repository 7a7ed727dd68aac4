from itertools import count

import numpy as np
import pytest

from autosched.analysis import accept
from autosched.hardware import describe
from autosched.measure.services import Cases, Job, Runner, Timing
from autosched.reference import Given
from autosched.tir.relaxations import RELAXED, STRICT
from tests.support import scatters
from tests.support.checking import compiled


class Shuffling:
    """A right kernel that takes its updates in another order on every call."""

    def __init__(self, kernel):
        self._kernel, self._binary, self._seeds = kernel, kernel._binary, count()

    def __call__(self, x, ids, y):
        order = np.random.default_rng(next(self._seeds)).permutation(ids.shape[0])
        self._kernel(np.from_dlpack(x)[order], np.from_dlpack(ids)[order], y)


@pytest.mark.parametrize("allowed", [STRICT, RELAXED])
@pytest.mark.slow
def test_a_kernel_whose_bits_vary_needs_the_option(allowed):
    func = accept(scatters.embedding_gradient(400, 8, 10).func)
    job = Job(func, describe("cpu"), {}, 0, allowed)
    runner = Runner(Cases(None, job, Given()), job)
    runner._kernels = [Shuffling(compiled(func))]
    outcome = runner.measure(best=1)
    if allowed.nondeterministic:
        assert isinstance(outcome, Timing)
    else:
        assert "differs from run to run, which needs deterministic=False" in outcome
