"""Compiling and running in a worker process, which a bad instruction may end."""

import re
from typing import Any

from autosched.building.api import compile
from autosched.errors import AutoschedError, TargetError
from autosched.hardware import describe_local
from autosched.inspection.kit.probes import Probe
from autosched.inspection.kit.report import Verdict
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.measure.cpu_bench import CpuBench
from autosched.measure.cuda_bench import CudaBench
from autosched.measure.workers import RemoteError, Worker, WorkerDied, WorkerTimedOut, WorkerTree
from autosched.runtime.binary import load_llvm
from autosched.runtime.kernel import Kernel

_TIMEOUT = 120.0


class Isolated:
    def __init__(self) -> None:
        self._tree = WorkerTree()
        self._worker: Worker | None = None

    def check_assembly(self, probes: list[Probe]) -> Verdict:
        return self._ask("assembly", probes[0])

    def check_on_hardware(self, probes: list[Probe]) -> Verdict:
        hardware = probes[0].hardware
        try:
            describe_local(hardware.target)
        except TargetError:
            return "skipped", f"this machine cannot run kernels for {hardware.name}"
        return self._ask("run", probes)

    def close(self) -> None:
        self._tree.kill()
        self._tree.disconnect()
        if self._worker is not None:
            self._worker.disconnect()

    def _ask(self, method: str, argument: Any) -> Verdict:
        if self._worker is None or not self._worker.is_connected:
            self._worker = self._tree.fork()
            self._worker.hold(_Service)
        try:
            verdict: Verdict = self._worker.call(method, argument, timeout=_TIMEOUT)
        except (WorkerDied, WorkerTimedOut) as error:
            doing = "compiled" if method == "assembly" else "ran"
            ending = "crashed" if isinstance(error, WorkerDied) else "hung"
            verdict = "failed", f"the process that {doing} it {ending}"
        except (RemoteError, AutoschedError) as error:
            verdict = "failed", str(error)
        if verdict[0] == "failed":
            self._worker.kill()
        return verdict


class _Service:
    def __init__(self, _: None) -> None:
        pass

    def assembly(self, probe: Probe) -> Verdict:
        text, mnemonic = _assembly(_compiled(probe), probe), probe.intrinsic.mnemonic
        compiles = f"compiles for {probe.hardware.name}"
        if not mnemonic:
            return "skipped", f"{compiles}, but the record has no mnemonic to look for"
        # Only lines of instructions count: a name may also stand in a comment or a directive.
        lines = (re.split(r"//|(?:^|\s)[;#]\s", line)[0].strip() for line in text.splitlines())
        code = "\n".join(line for line in lines if not line.startswith("."))
        if not (found := re.search(mnemonic, code)):
            return "failed", f"{compiles}, but nothing in the assembly matches {mnemonic}"
        return "passed", f"{compiles}, to {found[0]}"

    def run(self, probes: list[Probe]) -> Verdict:
        hardware = describe_local(probes[0].hardware.target)
        for probe in probes:
            kind = CudaBench if hardware.is_gpu else CpuBench
            names = [each.name for each in probe.func.params]
            if wrong := kind(probe.cases(), names, hardware).check(_compiled(probe)):
                return "failed", f"in {probe.title}, {wrong}"
        return "passed", f"{len(probes)} kernels agree with the loop nest on {hardware.name}"


def _compiled(probe: Probe) -> Kernel:
    return compile(probe.schedule(), probe.hardware.target, intrinsics=[probe.intrinsic])


def _assembly(kernel: Kernel, probe: Probe) -> str:
    if probe.hardware.kind == "cuda":
        return compile_cuda(kernel.source, str(probe.hardware.target.attrs["arch"])).ptx
    if probe.hardware.is_gpu:
        return kernel.source
    return str(load_llvm(kernel.source).inspect_source("asm"))
