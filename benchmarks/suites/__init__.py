"""Every GPU workload that is timed beside its peers, by the table of the docs that it is in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from benchmarks import helion_peers
from benchmarks.suites import attention, contractions, fused, memory_bound, named, sparse
from benchmarks.suites.case import Case


class Suite(NamedTuple):
    cases: Mapping[str, Case]
    columns: tuple[str, ...]
    """Of `benchmarks.columns`."""
    time_limit: float
    logged_as: str | None = None
    """What follows the GPU's name in those of its logs, if they are kept."""


_TIMES = "ours, µs", "PyTorch, µs", "ratio"
_COMPILED = "torch.compile, µs", "its tuning, s"
_SEARCH = "intrinsic", "tuning, s", "cores", "trials", "correct", "first trial, s"
_COPY = "of a copy's bandwidth"
_WITHOUT_WGMMA = {
    name: replace(named.CASES[name], options={"intrinsics": ["nvidia.mma", "nvidia.wmma"]})
    for name in ("gemm_4k", "mlp_up", "gemm_1k", "ragged", "bmm", "int8", "bias_gelu", "conv3x3")
}
_ROWS = {name: named.CASES[name] for name in ("softmax", "rmsnorm")}
_OF_HELION = {name: (named.CASES | attention.CASES)[name] for name in helion_peers.EXAMPLES}

SUITES = {
    "gpu": Suite(
        named.CASES, (*_TIMES, *_COMPILED, "intrinsic", "cores", "trials", "first trial, s"), 60, ""
    ),
    "mma": Suite(_WITHOUT_WGMMA, (*_TIMES, *_SEARCH), 60, "_mma"),
    "random": Suite(contractions.CASES, ("computes", *_TIMES), 30),
    "bandwidth": Suite(_ROWS, ("ours, µs", "copy, µs", _COPY, "ratio", "over dlight"), 60, ""),
    "kinds": Suite(memory_bound.CASES, ("largest input", *_TIMES, _COPY, "kernels"), 14),
    "attention": Suite(
        attention.CASES, (*_TIMES, "useful TFLOP/s", "workspace, bytes", *_SEARCH), 50, ""
    ),
    "fused": Suite(fused.CASES, (*_TIMES, "kernels", "workspace, bytes", *_SEARCH), 30),
    "sparse": Suite(sparse.CASES, ("computes", *_TIMES, "over dense", *_SEARCH), 30),
    "compilers": Suite(
        _OF_HELION | fused.CASES,
        (*_TIMES, "tuning, s", *_COMPILED, "Helion, µs", "Helion's tuning, s"),
        60,
    ),
}
