"""Tune the suite, check each kernel against float64, and time it beside PyTorch.

python -m benchmarks.gpu [WORKLOAD ...]
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import autosched
from autosched.workloads import NAMED
from benchmarks.peers import PEERS, peer_inputs
from benchmarks.tables import ROOT, write_table

ROUNDS, RUNS = 7, 30
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.int32: 0}
HEADER = (
    "workload", "ours, µs", "PyTorch, µs", "ratio", "intrinsic", "tuning, s",
    "trials", "correct", "first trial, s", "peak memory, GB",
)  # fmt: skip


def tune(name: str, log: Path, time_limit: float) -> list[str]:
    """From an empty log. Returns the table's cells about the search."""
    log.unlink(missing_ok=True)
    started = time.monotonic()
    result = autosched.tune(NAMED[name](), "cuda", time_limit=time_limit, log=log)
    seconds, trials = time.monotonic() - started, result.trials
    script = result.schedule.mod.script()
    intrinsic = script.partition('"autosched.intrinsic": "')[2].partition('"')[0]
    return [
        f"`{intrinsic}`",
        f"{seconds:.1f}",
        str(len(trials)),
        f"{sum(trial.status == 'ok' for trial in trials) / len(trials):.1%}",
        f"{min(trial.elapsed for trial in trials):.1f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}",
    ]


def make_arguments(name: str) -> list[torch.Tensor]:
    """Random inputs, and a poisoned output last."""
    tensors = []
    for param in NAMED[name]().params:
        shape, dtype = [int(extent) for extent in param.shape], getattr(torch, str(param.dtype))
        if dtype.is_floating_point:
            tensors.append(torch.randn(shape, device="cuda").to(dtype))
        else:
            info = torch.iinfo(dtype)
            tensors.append(torch.randint(info.min, info.max, shape, dtype=dtype, device="cuda"))
    tensors[-1].fill_(float("nan") if tensors[-1].is_floating_point() else -1)
    return tensors


def check(name: str, inputs: list[torch.Tensor], out: torch.Tensor) -> None:
    expected = PEERS[name](*(each.double() for each in peer_inputs(name, inputs)))
    tolerance = TOLERANCES[out.dtype]
    floor = min(tolerance, 1e-3 if name == "float8" else 1e-4) * expected.abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=floor)


def time_in_turns(*calls: Callable[[], object]) -> list[float]:
    """The median microseconds of each, with the L2 cache flushed before every launch."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def one_round(call: Callable[[], object]) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS)]
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) * 1000

    rounds = [[one_round(call) for call in calls] for _ in range(ROUNDS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def compare(name: str, log: Path) -> list[str]:
    kernel = autosched.build(NAMED[name](), "cuda", log=log)
    *inputs, out = make_arguments(name)
    kernel(*inputs, out)
    check(name, inputs, out)
    theirs = peer_inputs(name, inputs)
    ours, peer = time_in_turns(lambda: kernel(*inputs, out), lambda: PEERS[name](*theirs))
    return [f"{ours:.1f}", f"{peer:.1f}", f"**{peer / ours:.2f}×**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--time-limit", type=float, default=60)
    parser.add_argument("--logs", type=Path, default=ROOT / "tuning_logs")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(PEERS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False

    gpu = torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0].lower()
    logs = {name: options.logs / f"{gpu}-{name}.jsonl" for name in options.workloads}
    # All tuning comes first, so that the peak memory is the tuner's and not cuDNN's.
    searches = {}
    for name, log in logs.items():
        searches[name] = tune(name, log, options.time_limit)
        print(name, *searches[name], flush=True)
    write_table("gpu", HEADER, {name: compare(name, logs[name]) + searches[name] for name in logs})
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
