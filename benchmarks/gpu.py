"""Tune the suite, check each kernel against float64, and time it beside PyTorch.

python -m benchmarks.gpu [WORKLOAD ...]
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

import autosched
from autosched.workloads import NAMED
from benchmarks import searches
from benchmarks.peers import PEERS, peer_inputs
from benchmarks.tables import ROOT, read_table, write_table
from benchmarks.timing import check, make_arguments, time_in_turns

TIMES = ("ours, µs", "PyTorch, µs", "ratio", "torch.compile, µs", "its tuning, s")
SEARCH = (
    "intrinsic",
    "tuning, s",
    "cores",
    "trials",
    "correct",
    "first trial, s",
    "peak memory, GB",
)


def log_of(folder: Path, name: str, variant: str = "") -> Path:
    gpu = torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0].lower()
    return folder / f"{gpu}{variant}-{name}.jsonl"


def search_cells(search: searches.Search) -> list[str]:
    return [
        search.intrinsic and f"`{search.intrinsic}`",
        f"{search.seconds:.1f}",
        str(search.cores),
        str(search.trials),
        f"{search.correct:.1%}",
        f"{search.first_trial:.1f}",
        f"{search.peak_gigabytes:.2f}",
    ]


def checked_call(name: str, log: Path) -> tuple[autosched.Kernel, list[torch.Tensor]]:
    """The log's winner, and arguments on which it has given the right result."""
    kernel = autosched.build(NAMED[name](), "cuda", log=log)
    *inputs, out = arguments = make_arguments(NAMED[name]())
    kernel(*arguments)
    check(PEERS[name], peer_inputs(name, inputs), out)
    return kernel, arguments


def compare(name: str, log: Path, with_compile: bool) -> list[str]:
    kernel, arguments = checked_call(name, log)
    theirs = peer_inputs(name, arguments[:-1])
    calls = [partial(kernel, *arguments), partial(PEERS[name], *theirs)]
    started = time.monotonic()
    if with_compile:
        torch.compiler.reset()
        # Without graphs, whose copies of the inputs would count against it.
        compiled = torch.compile(PEERS[name], mode="max-autotune-no-cudagraphs", dynamic=False)
        compiled(*theirs)
        calls.append(partial(compiled, *theirs))
    seconds = time.monotonic() - started
    ours, peer, *others = time_in_turns(*calls)
    second_peer = [f"{others[0]:.1f}", f"{seconds:.0f}"] if others else ["", ""]
    return [f"{ours:.1f}", f"{peer:.1f}", f"**{peer / ours:.2f}×**", *second_peer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    searches.add_options(parser)
    parser.add_argument("--logs", type=Path, default=ROOT / "tuning_logs")
    parser.add_argument("--mma", action="store_true", help="search without wgmma")
    parser.add_argument("--keep-logs", action="store_true", help="time the logged winners again")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(PEERS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.compiler.config.force_disable_caches = True

    table, intrinsics = ("mma", ["nvidia.mma", "nvidia.wmma"]) if options.mma else ("gpu", None)
    logs = {name: log_of(options.logs, name, "_mma" * options.mma) for name in options.workloads}
    cells = {name: row[len(TIMES) :] for name, row in read_table(table).items()}
    if not options.keep_logs:
        jobs = {log: NAMED[name]() for name, log in logs.items()}
        done = searches.tune_all(jobs, options, intrinsics=intrinsics)
        cells |= {name: search_cells(done[log]) for name, log in logs.items()}
    for name, log in logs.items():
        row = compare(name, log, not options.no_compile) + cells[name]
        write_table(table, ("workload", *TIMES, *SEARCH), {name: row})
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
