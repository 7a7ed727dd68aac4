"""Timing one case, and the cells that a table can have about it."""

from collections.abc import Callable, Collection
from functools import partial
from unittest.mock import patch

import torch
import tvm
from torch._inductor.runtime.benchmarking import benchmarker
from tvm.s_tir import dlight

import autosched
from autosched.hardware import describe
from benchmarks.searches import Search
from benchmarks.suites.case import Arguments, Case
from benchmarks.timing import Call, copy_of_as_many_bytes, in_its_turn, time_in_turns


class Race:
    """A checked kernel, timed in turns with its peers and with whatever else the columns need."""

    def __init__(
        self,
        case: Case,
        kernel: autosched.Kernel,
        columns: Collection[str],
        helion: Callable[[Arguments], Call | None] | None = None,
    ) -> None:
        self.case, self.kernel, self.arguments = case, kernel, case.checked(kernel)
        # Inductor's searches take turns on the GPU as ours do.
        with patch.object(benchmarker, "benchmark_gpu", in_its_turn(benchmarker.benchmark_gpu)):
            peers, others = case.peers(self.arguments), {}
            if "torch.compile, µs" in columns:
                others["compiled"] = _compiled(next(iter(peers.values())))
        if "Helion, µs" in columns and helion and (call := helion(self.arguments)):
            others["Helion"] = call
        if "of a copy's bandwidth" in columns:
            others["copy"] = copy_of_as_many_bytes(self.arguments)
        if "over dlight" in columns:
            case.checked(theirs := _with_dlight(case))
            others["dlight"] = partial(theirs, *self.arguments)
        calls = partial(kernel, *self.arguments), *peers.values(), *others.values()
        self.ours, *times = time_in_turns(*calls)
        self.peers = dict(zip(peers, times, strict=False))
        self.others = dict(zip(others, times[len(peers) :], strict=True))
        compilers = [self.others[name] for name in ("compiled", "Helion") if name in others]
        self.ratio = min([*self.peers.values(), *compilers]) / self.ours


def _compiled(peer: partial) -> Call:
    """Without graphs, whose copies of the inputs would count against it."""
    torch.compiler.reset()
    compiled = torch.compile(peer.func, mode="max-autotune-no-cudagraphs", dynamic=False)
    compiled(*peer.args)
    return partial(compiled, *peer.args)


def _with_dlight(case: Case) -> Callable[..., None]:
    gpu, target = dlight.gpu, describe("cuda").target
    rules = gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    with target:
        module = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": case.func()}))
    return tvm.tirx.build(module, target=target)["main"]


def _peer_times(race: Race) -> str:
    return ", ".join(f"{name} {x:.1f}" for name, x in race.peers.items()).removeprefix("PyTorch ")


def _largest_input(race: Race) -> str:
    largest = max(race.arguments[:-1], key=torch.numel)
    return f"{'×'.join(map(str, largest.shape))}, {str(largest.dtype).removeprefix('torch.')}"


OF_A_RACE: dict[str, Callable[[Race], str]] = {
    "computes": lambda x: x.case.about,
    "largest input": _largest_input,
    "ours, µs": lambda x: f"{x.ours:.1f}",
    "PyTorch, µs": _peer_times,
    "ratio": lambda x: f"**{x.ratio:.2f}×**",
    "torch.compile, µs": lambda x: f"{x.others['compiled']:.1f}",
    "Helion, µs": lambda x: f"{x.others['Helion']:.1f}" if "Helion" in x.others else "",
    "copy, µs": lambda x: f"{x.others['copy']:.1f}",
    "of a copy's bandwidth": lambda x: f"{x.others['copy'] / x.ours:.0%}",
    "over dlight": lambda x: f"{x.others['dlight'] / x.ours:.2f}×",
    "over dense": lambda x: f"{x.peers['dense'] / x.ours:.2f}×",
    "useful TFLOP/s": lambda x: f"{x.case.useful_flops(x.arguments) / x.ours / 1e6:.0f}",
    "kernels": lambda x: str(x.kernel.source.count("__global__") // 2),
    "workspace, bytes": lambda x: f"{x.kernel._binary.workspace_bytes:,}",
}
OF_A_SEARCH: dict[str, Callable[[Search], str]] = {
    "intrinsic": lambda x: x.intrinsic and f"`{x.intrinsic}`",
    "tuning, s": lambda x: f"{x.seconds:.1f}",
    "cores": lambda x: str(x.cores),
    "trials": lambda x: str(x.trials),
    "correct": lambda x: f"{x.correct:.1%}",
    "first trial, s": lambda x: f"{x.first_trial:.1f}",
}
