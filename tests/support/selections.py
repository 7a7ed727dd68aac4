"""TOPI's sorts, each with its answer from Python's own stable sort."""

from typing import NamedTuple

import numpy as np
from tvm import te, tirx, topi

from autosched.tir import dtypes

_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]


class Selection(NamedTuple):
    shape: tuple
    dtype: str = "float32"
    k: int = 0
    """0 for a sort."""
    gives: str = "both"
    axis: int = -1
    ascending: bool = False
    index: str = "int32"
    staged: bool = False
    """Whether it has an elementwise stage before it, and one after its last result."""

    @property
    def func(self):
        source = x = te.placeholder(self.shape, self.dtype, "X")
        if self.staged:
            source = te.compute(x.shape, lambda *i: x[i] * tirx.const(2, self.dtype), "Doubled")
        if self.k or self.gives == "both":
            results = topi.topk(source, self.k, self.axis, self.gives, self.ascending, self.index)
        elif self.gives == "values":
            results = topi.sort(source, self.axis, self.ascending)
        else:
            results = topi.argsort(source, None, self.axis, self.ascending, self.index)
        *others, last = results if self.gives == "both" else [results]
        if self.staged:
            given, one = last, tirx.const(1, str(last.dtype))
            last = te.compute(last.shape, lambda *i: given[i] + one, "Next")
        return te.create_prim_func([x, *others, last])

    def values(self, seed=0):
        """With many ties, both zeros, and each dtype's ends."""
        rng, kind = np.random.default_rng(seed), dtypes.as_numpy(self.dtype)
        if dtypes.is_float(self.dtype):
            usual = (30 * rng.standard_normal(self.shape)).round() / 4
            odd = rng.choice(_SPECIAL, self.shape)
        else:
            usual = rng.integers(-50, 50, self.shape).astype(kind)
            odd = rng.choice(np.array(dtypes.limits(self.dtype), kind), self.shape)
        share = min(0.2, 4 / self.shape[self.axis])
        return np.where(rng.random(self.shape) < share, odd, usual).astype(kind)

    def expected(self, x):
        def order(row):
            keys = [(each != each, 0 if each != each else each) for each in row.tolist()]
            ranked = sorted(range(len(row)), key=keys.__getitem__, reverse=not self.ascending)
            return np.array(ranked[: self.k or None])

        x = x * x.dtype.type(2) if self.staged else x
        places = np.apply_along_axis(order, self.axis, x)
        results = [np.take_along_axis(x, places, self.axis)] * (self.gives != "indices")
        results += [places.astype(self.index)] * (self.gives != "values")
        return [*results[:-1], results[-1] + results[-1].dtype.type(1)] if self.staged else results

    def check(self, run, x=None):
        x = self.values() if x is None else x
        wanted = self.expected(x)
        run(x, *(results := [np.full_like(each, 77, order="C") for each in wanted]))
        for got, want in zip(results, wanted, strict=True):
            # Unless arithmetic makes NaNs of its own, even their signs must be right.
            kind = "float64" if self.staged else f"uint{8 * got.itemsize}"
            convert = np.ndarray.astype if self.staged else np.ndarray.view
            np.testing.assert_array_equal(convert(got, kind), convert(want, kind))


EXAMPLES = {
    "few_of_many": Selection((2, 1500), k=5),
    "one_of_many": Selection((1, 700), "bfloat16", k=1, ascending=True, index="int64"),
    "many_of_many": Selection((1, 600), "float64", k=250, gives="values"),
    "short_rows": Selection((70, 12), "float16", k=3, staged=True),
    "down_columns": Selection((2, 200, 3), "int32", k=20, axis=1, ascending=True),
    "sort": Selection((2, 330), gives="values", ascending=True, staged=True),
    "argsort": Selection((150, 2), "int64", gives="indices", axis=0, index="float32"),
    "bytes": Selection((300,), "int8"),
    "unsigned": Selection((3, 40), "uint32", k=39, gives="indices"),
    "float8": Selection((3, 70), "float8_e5m2", k=9),
    "truths": Selection((2, 33), "bool"),
    "single": Selection((5, 1), k=1),
}
