"""Sorts and scatters beside eager PyTorch, untuned unless a time limit is given.

python -m benchmarks.studies.indexed [--time-limit SECONDS] [NAME...]
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from tvm import te, tirx, topi
from tvm.script import tirx as T

import autosched
from benchmarks.studies.arguments import names_and_time_limit
from benchmarks.timing import DEVICE, time_in_turns

RUNS = 3


class Case(NamedTuple):
    func: tirx.PrimFunc
    peer: Callable[..., torch.Tensor]
    """Gives the last argument, from the others."""
    bins: int = 0
    """Of a scatter, whose indices are the argument before its result."""


def top_k(shape: tuple[int, ...], k: int, dtype: str = "float32", axis: int = -1) -> Case:
    """With k = 0, a sort."""
    x = te.placeholder(shape, dtype)
    values, indices = topi.topk(x, k, axis)
    peer = partial(torch.topk, k=k) if k else partial(torch.sort, descending=True, stable=True)
    return Case(te.create_prim_func([x, indices, values]), lambda x, _: peer(x, dim=axis).values)


def add_rows(m: int, n: int, rows: int, dtype: str = "float32") -> Case:
    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((m, n), dtype), Ids: T.Buffer((m,), "int32"), Y: T.Buffer((rows, n), dtype)
    ):
        for i, j in T.grid(rows, n):
            with T.sblock("Zero"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = T.Cast(dtype, 0)
        with T.sblock("Add"):
            for i, j in T.grid(m, n):
                Y[Ids[i], j] += X[i, j]

    return Case(func, lambda x, ids: x.new_zeros(rows, n).index_add_(0, ids, x), rows)


def histogram(m: int, bins: int) -> Case:
    @T.prim_func(s_tir=True)
    def func(Ids: T.Buffer((m,), "int32"), Y: T.Buffer((bins,), "int32")):
        with T.sblock("Count"):
            for i in range(bins):
                Y[i] = 0
            for i in range(m):
                Y[Ids[i]] += 1

    return Case(func, lambda ids: torch.histc(ids, bins, 0, bins), bins)


def add_elements(m: int, n: int) -> Case:
    x, terms, ids = (te.placeholder((m, n), each) for each in ("float32", "float32", "int64"))
    func = te.create_prim_func([x, terms, ids, topi.scatter_elements(x, ids, terms, 1, "add")])
    return Case(func, lambda x, terms, ids: x.scatter_add(1, ids, terms), n)


CASES: dict[str, Callable[[], Case]] = {
    "top_k": partial(top_k, (64, 32768), 16),
    "vocabulary": partial(top_k, (32, 128256), 50, "bfloat16"),
    "router": partial(top_k, (16384, 64), 8),
    "one_row": partial(top_k, (1 << 24,), 100),
    "large_k": partial(top_k, (64, 65536), 1024),
    "down_columns": partial(top_k, (8192, 512), 4, axis=0),
    "sort_short": partial(top_k, (32768, 128), 0),
    "sort_rows": partial(top_k, (2048, 4096), 0),
    "sort_long": partial(top_k, (1 << 22,), 0),
    "embedding": partial(add_rows, 16384, 1024, 8192),
    "embedding_bfloat16": partial(add_rows, 8192, 4096, 32000, "bfloat16"),
    "graph": partial(add_rows, 1 << 20, 64, 100_000),
    "weighted_histogram": partial(add_rows, 1 << 22, 1, 1000),
    "histogram": partial(histogram, 1 << 24, 256),
    "elements": partial(add_elements, 1024, 4096),
}


def built(case: Case, time_limit: float | None) -> dict[str, autosched.Kernel]:
    kernels, sums_floats = {}, case.bins and "float" in str(case.func.params[-1].dtype)
    for deterministic in (True, False) if sums_floats else (True,):
        with tempfile.TemporaryDirectory() as log, warnings.catch_warnings(action="ignore"):
            options = {"log": log, "deterministic": deterministic}
            if time_limit:
                autosched.tune(case.func, "cuda", time_limit=time_limit, **options)
            label = "ours" if deterministic else "deterministic=False"
            kernels[label] = autosched.build(case.func, "cuda", **options)
    return kernels


def race(name: str, case: Case, kernels: dict[str, autosched.Kernel]) -> None:
    """A scatter runs again with nine in ten of its updates going to one row."""
    *inputs, out = (
        torch.randn(list(map(int, x.shape)), device=DEVICE).to(getattr(torch, str(x.dtype)))
        for x in case.func.params
    )
    for skew in (0, 0.9) if case.bins else (0,):
        if case.bins:
            inputs[-1].random_(case.bins)[torch.rand(inputs[-1].shape, device=DEVICE) < skew] = 3
        expected = case.peer(*(x.double() if x.is_floating_point() else x for x in inputs)).double()
        error = (
            4 * torch.finfo(out.dtype).eps ** 0.8 if case.bins and out.is_floating_point() else 0
        )
        for kernel in kernels.values():
            kernel(*inputs, out.fill_(-1))
            assert (out.double() - expected).norm() <= error * expected.norm(), name
        calls = (partial(each, *inputs, out) for each in kernels.values())
        theirs, *ours = time_in_turns(partial(case.peer, *inputs), *calls, runs=RUNS)
        cells = (f"{x} {t:.1f} µs, {theirs / t:.2f}×" for x, t in zip(kernels, ours, strict=True))
        print(f"{name + ', skewed' * bool(skew):28}PyTorch {theirs:.1f} µs; {'; '.join(cells)}")


def main() -> None:
    options = names_and_time_limit(__doc__, CASES)
    for name in options.names:
        race(name, case := CASES[name](), built(case, options.time_limit))


if __name__ == "__main__":
    main()
