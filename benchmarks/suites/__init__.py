"""Every GPU workload that is timed beside its peers, by the table of the docs that it is in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from benchmarks.suites import attention, contractions, fused, memory_bound, named, sparse
from benchmarks.suites.case import Case


class Suite(NamedTuple):
    cases: Mapping[str, Case]
    columns: tuple[str, ...]
    """Of `benchmarks.columns`."""
    time_limit: float
    keeps_logs: bool = False
    """In `tuning_logs`."""


_TIMES = "ours, µs", "PyTorch, µs", "ratio"
_PEERS = "ours, µs", "PyTorch, µs", "torch.compile, µs", "Helion, µs", "ratio"
_TRIALS = "trials", "correct", "first trial, s"
_COPY = "of a copy's bandwidth"
_WITHOUT_WGMMA = {
    name: replace(named.CASES[name], options={"intrinsics": ["nvidia.mma", "nvidia.wmma"]})
    for name in ("gemm_4k", "mlp_up", "gemm_1k", "ragged", "bmm", "int8", "bias_gelu", "conv3x3")
}
_ROWS = {name: named.CASES[name] for name in ("softmax", "rmsnorm")}

SUITES = {
    "gpu": Suite(named.CASES, (*_PEERS, *_TRIALS), 20, True),
    "mma": Suite(_WITHOUT_WGMMA, (*_TIMES, "intrinsic", "trials"), 10),
    "random": Suite(
        contractions.CASES,
        ("computes", "ours, µs", "PyTorch, µs", "torch.compile, µs", "ratio"),
        10,
    ),
    "bandwidth": Suite(_ROWS, ("ours, µs", "copy, µs", _COPY, "over dlight"), 20, True),
    "kinds": Suite(memory_bound.CASES, ("largest input", *_PEERS, _COPY, "kernels"), 10),
    "attention": Suite(
        attention.CASES,
        ("ours, µs", "PyTorch, µs", "Helion, µs", "ratio", "useful TFLOP/s", *_TRIALS),
        30,
        True,
    ),
    "fused": Suite(
        fused.CASES,
        (*_TIMES, "kernels", "workspace, bytes", "intrinsic", "tuning, s", "cores", *_TRIALS),
        30,
    ),
    "sparse": Suite(sparse.CASES, ("computes", *_TIMES, "over dense", *_TRIALS), 20),
}
