import pytest
import tvm

import autosched
from tests.support import crossings, programs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", crossings.EXAMPLES)
def test_sampled_schedules_match_float64(name):
    func, expected = crossings.EXAMPLES[name](60_000)
    for schedule in autosched.sample(func, "cuda", 3, cross=True):
        kernel = autosched.compile(schedule, "cuda")
        crossings.check(func, expected, programs.on_tvm_tensors(kernel, tvm.cuda(0)))
