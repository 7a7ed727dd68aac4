"""What `autosched tune` times its winner beside."""

import timeit
from contextlib import closing

import numpy as np
from tvm import tirx

from autosched.analysis import Program
from autosched.hardware import Hardware
from autosched.measure import LocalMeasurer
from autosched.measure.services import Job
from autosched.rules import Inline, Parallel, ThreadBinding
from autosched.search.setup import default_trace, make_space

_SECONDS = 0.2


def time_plain_loops(func: tirx.PrimFunc, hardware: Hardware) -> float | None:
    space = make_space(func, hardware, [Inline(), Parallel(), ThreadBinding()], ())
    with closing(LocalMeasurer(Job(func, hardware, {}, seed=0), builders=1)) as measurer:
        outcomes = measurer.compare([default_trace(space).steps], seconds=_SECONDS)
    return outcomes[0].latency if outcomes else None


def time_numpy(program: Program) -> float | None:
    """Of a product of the same sizes, if that is all the function is and NumPy has BLAS for it."""
    found = program.contraction(program.stages[0]) if len(program.stages) == 1 else None
    if found is None or not all(x.plain and x.compact for x in (found.a, found.b)):
        return None
    if {found.a.dtype, found.b.dtype, found.dtype} not in ({"float32"}, {"float64"}):
        return None
    rows, columns, depth = found.shape
    shapes = (rows, depth), (depth, columns), (rows, columns)
    a, b, out = (np.ones((found.batches, *shape), found.dtype) for shape in shapes)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        times.append(timeit.timeit(lambda: np.matmul(a, b, out), number=1))
    return float(np.median(times))
