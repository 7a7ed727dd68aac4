"""Driving TVM's code generator for AMD without ROCm's device library and linker."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from autosched.errors import ScheduleError
from autosched.hardware.noise import without_rocm_warnings
from autosched.lowering.amdgcn.floats import check_functions
from autosched.lowering.amdgcn.pressure import frugal, kept_rolled
from autosched.lowering.amdgcn.respelling import respell
from autosched.tir import ir, shields

_CALLBACKS = {
    "tvm_callback_rocm_bitcode_path": lambda: [str(Path(__file__).with_name("waves.ll"))],
    "tvm_callback_rocm_link": lambda unlinked: bytearray(unlinked),
}
_TAKEN_FOR_GLOBAL = re.compile(r"addrspacecast \(?ptr addrspace\([35]\) .* to ptr addrspace\(1\)")
_callbacks_lock = threading.Lock()


def compile_amdgcn(device: tvm.IRModule, target: tvm.target.Target) -> str:
    """The assembly of a module's kernels, whose metadata gives their registers and LDS."""
    transform = tirx.transform
    passes = [
        transform.BF16StorageLegalize(),
        transform.FP8StorageLegalize(),
        transform.LowerIntrin(),
    ]
    with without_rocm_warnings(), _without_rocm():
        device = _each_body(device, lambda body: shields.shield_floats(kept_rolled(respell(body))))
        device = _each_body(transform.UnrollLoop()(device), shields.unshield)
        device = tvm.transform.Sequential(passes)(device)
        for func in device.functions.values():
            check_functions(func.body)
        assembly = _assemble(device, target)
        if spills(assembly):
            assembly = min(assembly, _assemble(_each_body(device, frugal), target), key=spills)
    return assembly


def spills(assembly: str) -> int:
    """Registers that did not fit."""
    return sum(map(int, re.findall(r"gpr_spill_count: +(\d+)", assembly)))


def _each_body(device: tvm.IRModule, change: Callable[[ir.Stmt], ir.Stmt]) -> tvm.IRModule:
    return tvm.IRModule({name: x.with_body(change(x.body)) for name, x in device.functions.items()})


def _assemble(device: tvm.IRModule, target: tvm.target.Target) -> str:
    module = codegen_build(device, target)
    if _TAKEN_FOR_GLOBAL.search(module.inspect_source("llvm")):
        raise ScheduleError(
            "The kernel takes a pointer into LDS or registers, which TVM's code generator for AMD "
            "would use as one into global memory."
        )
    return str(module.inspect_source("asm"))


@contextmanager
def _without_rocm() -> Iterator[None]:
    with _callbacks_lock:
        before = {name: tvm.get_global_func(name) for name in _CALLBACKS}
        try:
            for name, callback in _CALLBACKS.items():
                tvm_ffi.register_global_func(name, callback, override=True)
            yield
        finally:
            for name, callback in before.items():
                tvm_ffi.register_global_func(name, callback, override=True)
