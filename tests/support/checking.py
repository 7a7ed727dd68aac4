"""What a search does to one kernel, without its workers."""

from tvm import s_tir

import autosched
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.measure.cpu_bench import CpuBench
from autosched.measure.cuda_bench import CudaBench
from autosched.measure.cuda_device import CudaDevice
from autosched.reference import Given, Host, Leeway, Reference


def compiled(func, target="cpu"):
    return autosched.compile(autosched.sample(func, target, 1)[0], target)


def unscheduled(func, target="cpu"):
    return autosched.compile(s_tir.Schedule(s_tir.renew_defs(accept(func))), target)


def bench_for(func, target="cpu", inputs=(), cases=None):
    given = Given({n: each for n, each in enumerate(inputs) if each is not None})
    device = CudaDevice(describe(target)) if target == "cuda" else Host()
    leeway = Leeway(flushes_bfloat16=target == "cpu", quick=target != "cpu")
    cases = cases or Reference(accept(func), device, 0, leeway, given).cases()
    kind = CudaBench if target == "cuda" else CpuBench
    return kind(cases, [param.name for param in func.params], describe(target))


def fault_in(kernel, func, target="cpu", inputs=()):
    return bench_for(func, target, inputs).check(kernel)
