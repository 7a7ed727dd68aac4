"""Making arguments for a kernel, checking its result, and timing it beside others."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import tirx

from autosched.measure.turns import gpu_turn

Call = Callable[[], object]
DEVICE = "cuda"
ROUNDS, RUNS = 7, 30
_HEAD_START = 5_000_000
"""Cycles that the GPU waits before a round, so that a slow launch on the host does not count."""
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.int32: 0}


def log_of(folder: Path, name: str) -> Path:
    gpu = torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0].lower()
    return folder / f"{gpu}-{name}.jsonl"


def make_arguments(func: tirx.PrimFunc, outputs: int = 1) -> list[torch.Tensor]:
    """Random inputs, and poisoned outputs last."""
    tensors = []
    for param in func.params:
        shape, dtype = [int(extent) for extent in param.shape], getattr(torch, str(param.dtype))
        if dtype.is_floating_point:
            tensors.append(torch.randn(shape, device=DEVICE).to(dtype))
        else:
            info = torch.iinfo(dtype)
            tensors.append(torch.randint(info.min, info.max, shape, dtype=dtype, device=DEVICE))
    for out in tensors[-outputs:]:
        out.fill_(float("nan") if out.is_floating_point() else -1)
    return tensors


def check(
    peer: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], out: torch.Tensor
) -> None:
    """Against the peer in float64."""
    expected = peer(*(each.double() for each in inputs)).double()
    tolerance = TOLERANCES[out.dtype]
    floor = min(tolerance, 1e-3 if inputs[0].itemsize == 1 else 1e-4) * expected.abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=floor)


def copy_of_as_many_bytes(arguments: list[torch.Tensor]) -> Call:
    """A device copy that reads and writes, in all, as much as the arguments hold."""
    source = torch.randn(sum(each.nbytes for each in arguments) // 8, device=DEVICE)
    return partial(torch.empty_like(source).copy_, source)


def captured(call: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Also the result, which each replay writes again."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), tvm_ffi.use_raw_stream(tvm.cuda(0), stream.cuda_stream):
        for _ in range(3):
            call()
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            return graph, call()


def in_its_turn(timer: Callable[..., Any]) -> Callable[..., Any]:
    """The timer, with no search measuring beside it."""

    def timed(*arguments, **options):
        with gpu_turn():
            return timer(*arguments, **options)

    return timed


def time_in_turns(*calls: Call, runs: int = RUNS) -> list[float]:
    """The median microseconds of each, with the L2 cache flushed before every launch."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device=DEVICE)

    @in_its_turn
    def one_round(call: Call) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        torch.cuda._sleep(_HEAD_START)
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) * 1000

    rounds = [[one_round(call) for call in calls] for _ in range(ROUNDS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
