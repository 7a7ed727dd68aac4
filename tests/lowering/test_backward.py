"""The backward passes among the workloads, and masks as training code spells them."""

import numpy as np
import pytest
from scipy import special
from tvm import te, tirx, topi

from tests.lowering.test_chains import H100, TILE, schedule_of
from tests.support.backward import BACKWARD
from tests.support.chains import between_products
from tests.support.emulator import counted_wgmmas, emulate
from tests.support.programs import HALF


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_pass_is_the_slope_of_its_forward_pass(name):
    example = BACKWARD[name]()
    schedule = example.schedule(H100, split_k=1, on_demand=False)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert {each.name for each in schedule.mod["main"].body.block.alloc_buffers} <= {"Delta"}


@pytest.mark.slow
def test_a_window_that_says_what_is_hidden_skips_tiles(monkeypatch):
    """As `masked_fill` does."""

    def weights(scores):
        def shown(i, j):
            return tirx.Select(tirx.any(j > i, i - j > 20), -np.inf, scores[i, j])

        return topi.nn.softmax(te.compute(scores.shape, shown)).astype(HALF), None

    def answer(scores):
        back = np.arange(256)[:, None] - np.arange(256)
        return special.softmax(np.where((back < 0) | (back > 20), -np.inf, scores), -1)

    example, issued = between_products(256, 256, weights, answer), counted_wgmmas(monkeypatch)
    schedule = schedule_of(example.func, **TILE, overlap=False)
    example.check(lambda *arrays: emulate(schedule, arrays))
    warps, each_tile, tiles = 4, 3 + 4, 7
    assert len(issued) == warps * each_tile * tiles
