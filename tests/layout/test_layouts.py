from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.intrinsics.catalog import SHIPPED
from autosched.intrinsics.reading import conflicts, place_tile, plan_reading
from autosched.layout import Layout, Spread, Swizzle, TileMemory, bank_conflicts
from autosched.tir import dtypes


@st.composite
def layouts(draw):
    moves = [(1 << bit, 0) for bit in range(draw(st.integers(0, 4)))]
    moves += [(0, 1 << bit) for bit in range(draw(st.integers(0, 4)))]
    moves, cut = draw(st.permutations(moves)), draw(st.integers(0, len(moves)))
    return Layout(tuple(moves[:cut]), tuple(moves[cut:]))


@given(layouts())
@settings(max_examples=40)
def test_holder_inverts_a_layout(layout):
    for lane, value in product(range(layout.lanes), range(layout.values)):
        assert layout.holder(layout(lane, value)) == (lane, value)
    assert Layout.of(layout.lanes, layout.values, layout) == layout


def test_a_formula_that_is_no_layout_is_refused():
    with pytest.raises(ValueError, match="value 0 of lane 3"):
        Layout.of(4, 1, lambda lane, value: (min(lane, 2), 0))


def test_an_intrinsic_whose_layout_misses_its_tile_is_refused():
    mma = SHIPPED["nvidia.mma.float16"]
    with pytest.raises(ValueError, match=r"a.fragment must cover \(16, 16\)"):
        replace(mma, a=mma.b)


def test_composition_gives_the_addresses_that_the_ptx_manual_asks_of_ldmatrix():
    mma = SHIPPED["nvidia.mma.float16"]
    a, b, turned_b = (
        plan_reading(operand, transposed, 2, 16)
        for operand, transposed in ((mma.a, False), (mma.b, False), (mma.b, True))
    )
    assert ".trans" in turned_b.load.name and ".trans" not in a.load.name + b.load.name
    for lane in range(32):
        assert a.access(lane) == (lane % 16, lane // 16 * 8)
        assert b.access(lane) == (lane % 8 + lane // 16 * 8, lane // 8 % 2 * 8)
        assert turned_b.access(lane) == (lane % 16, lane // 16 * 8)


def test_bytes_cannot_be_transposed_by_ldmatrix():
    assert plan_reading(SHIPPED["nvidia.mma.int8"].b, True, 2, 16).load is None


@pytest.mark.parametrize(("stride", "expected"), [(1, 1), (2, 2), (8, 8), (32, 32), (33, 1)])
def test_conflicts_of_a_strided_access_to_words(stride, expected):
    down_a_column = Layout.of(32, 1, lambda lane, value: (lane, 0))
    assert bank_conflicts(down_a_column, TileMemory(32, 1, 4, 1, stride - 1)) == expected


def test_lanes_that_read_one_word_do_not_conflict():
    assert bank_conflicts(Layout.of(32, 1, lambda *_: (0, 0)), TileMemory(1, 32, 4, 32)) == 1


@pytest.mark.parametrize("columns", [32, 64, 96, 128])
@pytest.mark.parametrize(
    ("dtype", "role", "transposed"),
    [*product(["float16", "bfloat16"], "ab", [False, True]), *product(["int8"], "ab", [False])],
)
def test_the_derived_swizzle_frees_both_sides_of_conflicts(dtype, role, transposed, columns):
    operand = getattr(SHIPPED[f"nvidia.mma.{dtype}"], role)
    reading = plan_reading(operand, transposed, 4, 16)
    copy = Spread(64, columns, 16 // dtypes.size(dtype), threads=128)
    memory = place_tile(operand, reading, copy)
    unswizzled = conflicts(operand, reading, copy, replace(memory, swizzle=Swizzle()))
    assert unswizzled[0] == memory.panel * memory.element_bytes // 16 > 1
    assert conflicts(operand, reading, copy, memory) == (1, 1)
    offsets = {memory.offset(row, column) for row in range(64) for column in range(columns)}
    assert offsets == set(range(64 * columns))


@pytest.mark.parametrize(
    "name", ["nvidia.fma.float32", "nvidia.mma.float64", "nvidia.mma.8x8x4.float64"]
)
@pytest.mark.parametrize(("role", "transposed"), list(product("ab", [False, True])))
def test_plain_loads_of_wide_floats_are_free_of_conflicts(name, role, transposed):
    operand = getattr(SHIPPED[name], role)
    size, reading = dtypes.size(operand.dtype), plan_reading(operand, transposed, 2, 16)
    copy = Spread(*(64, 128 // size)[:: -1 if transposed else 1], 16 // size, threads=128)
    assert conflicts(operand, reading, copy, place_tile(operand, reading, copy)) == (1, 1)


@pytest.mark.parametrize("threads", [32, 96, 256])
def test_a_turning_copy_reads_whole_sectors_and_writes_without_conflicts(threads):
    operand, copy = SHIPPED["nvidia.fma.float32"].b, Spread(32, 96, 1, threads, stacked=8)
    reading = plan_reading(operand, True, 3, 16)
    assert conflicts(operand, reading, copy, place_tile(operand, reading, copy)) == (1, 1)
    taken = [copy.position(thread, n) for n in range(copy.passes) for thread in range(threads)]
    assert taken[:8] == [(row, 0) for row in range(8)]
    assert sorted(at for at in taken if at[0] < 32) == list(product(range(32), range(96)))
