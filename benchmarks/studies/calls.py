"""The host's time for one call of a small product on a GPU, beside torch.mm's.

python -m benchmarks.studies.calls
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from tvm import te, tirx

from autosched import workloads
from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.lowering import compile_function, compile_plain, compile_variant, link
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.search.setup import default_trace, make_space
from autosched.steps import Step, apply_steps
from benchmarks.timing import check, make_arguments

AT, N, K = {"m": 16}, 256, 1024
FAMILIES = {"nvidia.mma": "mma", "nvidia.wgmma": "wgmma with TMA"}
CALLS, ROUNDS = 100, 60
"""So few calls that the queue of launches never fills, and the host never waits."""


def steps_for(func: tirx.PrimFunc, family: str, parts: int) -> list[Step]:
    pins = {"split_k": parts, "cluster_k": False}
    pins |= {"tma": True, "store": "tma"} if "wgmma" in family else {}
    return default_trace(make_space(func, describe("cuda"), None, select(family), pins)).steps


def binaries() -> dict[str, Binary]:
    hardware = describe("cuda")
    func = accept(workloads.matmul(te.var("m"), N, K, layout="nt"), symbolic=True)
    static, plain = specialise(func, AT), compile_plain(func, hardware)
    made = {}
    for (family, copies), parts in product(FAMILIES.items(), (1, 2)):
        if not any(each.requires <= hardware.features for each in select(family)):
            continue
        label, steps = copies + ", split-K" * (parts > 1), steps_for(static, family, parts)
        scheduled = apply_steps(static, steps).mod["main"]
        variant = compile_variant(func, steps, AT, hardware, SHIPPED)
        # The row that holds comes last.
        table = [({"m": (m, m)}, 0) for m in range(AT["m"] + 255, AT["m"] - 1, -1)]
        made[f"{label}, static"] = compile_function(scheduled, hardware, SHIPPED)
        made[f"{label}, symbolic"] = variant
        made[f"{label}, dispatched over 256 rows"] = link([variant], table, plain)
    return made


def host_microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    a, b, out = make_arguments(workloads.matmul(AT["m"], N, K, layout="nt"))
    calls: dict[str, Callable[[], object]] = {
        "torch.mm": partial(torch.mm, a, b.T),
        "torch.mm, out=": partial(torch.mm, a, b.T, out=out),
    }
    for label, binary in binaries().items():
        out.fill_(float("nan"))
        calls[label] = partial(Kernel(binary), a, b, out)
        calls[label]()
        check(lambda a, b: a @ b.T, [a, b], out)
    rounds = [[host_microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    print(f"Host time a call, {AT['m']} x {N} x {K} in float16, on {torch.cuda.get_device_name()}")
    for label, taken in zip(calls, times, strict=True):
        print(f"{label:52}{taken:6.2f} µs {taken / times[0]:6.2f} of torch.mm")


if __name__ == "__main__":
    main()
