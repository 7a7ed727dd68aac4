"""Counted work, against counts that NumPy makes from each mask."""

import numpy as np
import pytest
from tvm import te, tirx

from autosched import workloads
from autosched.analysis import Program, accept
from autosched.analysis.work import count_work
from tests.support import jagged


def work_of(func, inputs=None):
    return count_work(Program(accept(func)), inputs)


def test_a_dense_product_counts_every_term_and_byte():
    sizes = 2 * (30 * 50 + 50 * 40 + 30 * 40)
    assert work_of(workloads.matmul(30, 40, 50)) == (2 * 30 * 40 * 50, sizes, False)


@pytest.mark.parametrize("tokens", [96, 2048])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, 40), (False, 8)]
)
def test_attention_counts_the_pairs_that_it_sees(tokens, causal, window):
    back = np.subtract.outer(*[np.arange(tokens)] * 2)
    pairs = ((back >= 0 if causal else back == back) & (abs(back) <= (window or tokens))).sum()
    sizes, mask = (2, 3, tokens, tokens, 32), {"causal": causal, "window": window}
    work = work_of(workloads.attention(*sizes, **mask))
    assert work == (pytest.approx(2 * 2 * 6 * 32 * pairs, rel=0.02), 4 * 6 * tokens * 32 * 2, False)
    backward = work_of(workloads.attention_backward(*sizes, **mask))
    assert backward.flops == pytest.approx(2 * 6 * 32 * (5 * pairs + tokens), rel=0.02)


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("experts", 221 * 64 * 80),
        ("experts_by_range", 221 * 64 * 80),
        ("gated_experts", 2 * 221 * 64 * 80),
        ("jagged_columns", 221 * 72 * 80),
        ("weight_gradient", 221 * 72 * 64),
        ("zeroed_padding", 221 * 64 * 80),
        ("triangular_result", 200 * 201 // 2 * 80),
        ("triangular_operand", 200 * 201 // 2 * 64),
    ],
)
def test_a_product_counts_the_terms_that_its_conditions_leave(name, terms):
    case = jagged.JAGGED[name]()
    integers = next(n for n, x in enumerate(case.func.params) if "int" in str(x.dtype))
    work = work_of(case.func, {integers: np.array(case.integers)})
    assert (work.flops, work.is_bound) == (2 * terms, False)
    blind = work_of(case.func)
    assert blind.is_bound == (blind.flops > work.flops) == ("triangular" not in name)


def test_a_cache_counts_the_tokens_that_are_read():
    func, lengths = workloads.paged_attention(3, 8, 256, 64, kv_heads=2), np.array([16, 100, 256])
    work, small = work_of(func, {4: lengths}), 2 * 3 * 8 * 64 * 2
    assert work.flops == 2 * 2 * 8 * 64 * lengths.sum()
    assert work.bytes == pytest.approx(2 * lengths.sum() * 2 * 64 * 2 + small, rel=0.01)


def test_a_lookup_counts_the_rows_that_it_takes():
    table, ids = te.placeholder((10_000, 64)), te.placeholder((8,), "int32")
    rows = te.compute((8, 64), lambda i, j: table[ids[i], j])
    assert work_of(te.create_prim_func([table, ids, rows])) == (0, 2 * 8 * 64 * 4 + 32, False)


def test_a_choice_by_a_floats_value_is_no_mask():
    x, k = te.placeholder((16, 16)), te.reduce_axis((0, 16))
    relu = te.compute(x.shape, lambda i, j: tirx.if_then_else(x[i, j] > 0, x[i, j], 0.0))
    out = te.compute(x.shape, lambda i, j: te.sum(relu[i, k] * x[k, j], axis=k))
    assert work_of(te.create_prim_func([x, out])) == (2 * 16**3, 2 * 16 * 16 * 4, False)
