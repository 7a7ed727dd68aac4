"""Time logged winners beside a device copy, PyTorch and TVM's dlight, all in turns.

python -m benchmarks.bandwidth [WORKLOAD ...]
"""

import argparse
from functools import partial

import tvm
from tvm.s_tir import dlight

from autosched.hardware import describe
from autosched.workloads import NAMED
from benchmarks.gpu import checked_call, log_of
from benchmarks.peers import PEERS
from benchmarks.tables import ROOT, write_table
from benchmarks.timing import check, copy_of_as_many_bytes, time_in_turns

HEADER = ("workload", "ours, µs", "copy, µs", "of its bandwidth", "over PyTorch", "over dlight")


def with_dlight(name: str):
    gpu, target = dlight.gpu, describe("cuda").target
    rules = gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    with target:
        module = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": NAMED[name]()}))
    return tvm.tirx.build(module, target=target)["main"]


def measure(name: str) -> list[str]:
    kernel, arguments = checked_call(name, log_of(ROOT / "tuning_logs", name))
    *inputs, out = arguments
    theirs = partial(with_dlight(name), *arguments)
    out.zero_()
    theirs()
    check(PEERS[name], inputs, out)
    calls = (
        partial(kernel, *arguments),
        copy_of_as_many_bytes(arguments),
        partial(PEERS[name], *inputs),
    )
    ours, copy, *peers = time_in_turns(*calls, theirs)
    return [
        f"{ours:.1f}",
        f"{copy:.1f}",
        f"**{copy / ours:.0%}**",
        *(f"{x / ours:.2f}×" for x in peers),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["softmax", "rmsnorm"])
    write_table(
        "bandwidth", HEADER, {name: measure(name) for name in parser.parse_args().workloads}
    )


if __name__ == "__main__":
    main()
