"""Index arithmetic with symbolic sizes, against Python's own."""

from itertools import product
from random import Random
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.tir.symbolic import Indices, ModelDomain, ModelSize, Size, evaluate, read_size


class Axis(NamedTuple):
    var: Var
    extent: Any


N, M = Size.named("n"), Size.named("m")
DOMAIN = ModelDomain({name: ModelSize(Var(name, "int64"), 1, None, 5) for name in "nm"})
UNITS = 2, 3, 4, N, M, 2 * N, N * M, N + 1, (M + 1) // 2


def test_a_reshape_is_undone():
    i, j = axes = Axis(Var("i", "int32"), M), Axis(Var("j", "int32"), N + 1)
    with DOMAIN.assumed():
        known, flat = Indices(axes), i.var * (N + 1) + j.var
        assert known.spell(known.read(flat // (N + 1))).same_as(i.var)
        assert known.spell(known.read(flat % (N + 1))).same_as(j.var)
        assert known.decide(flat < M * (N + 1)) and known.decide(flat < M * N) is None


def test_simplified_indices_keep_their_values():
    rng = Random(0)
    for _ in range(60):
        axes = [Axis(Var(name, "int32"), rng.choice(UNITS)) for name in "ij"]
        with DOMAIN.assumed():
            index = axes[0].var * rng.choice([axes[1].extent, *UNITS]) + axes[1].var
            for _ in range(3):
                unit = rng.choice([axes[1].extent, *UNITS])
                index = rng.choice([index // unit, index % unit, index * unit - 1, index + unit])
            known, test = Indices(axes), tirx.LT(index, index * 0 + rng.choice(UNITS))
            simple, holds = known.spell(known.read(index)), known.decide(test)
        for sizes in ({"n": 1, "m": 1}, {"n": 2, "m": 3}, {"n": 3, "m": 1}):
            for at in product(*(range(evaluate(axis.extent, sizes)) for axis in axes)):
                values = {DOMAIN.variables[name]: value for name, value in sizes.items()}
                values |= {axis.var: value for axis, value in zip(axes, at, strict=True)}
                assert read_size(simple, values) == (value := read_size(index, values))
                assert holds in (None, value < read_size(test.b, values))


def test_halving_has_one_spelling():
    assert ((N - 1) // 2 + 1 - 1) // 2 + 1 == (N + 3) // 4
    assert (N * M * 6 + M * 6) // (2 * N + 2) == 3 * M
