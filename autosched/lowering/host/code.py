"""The host's code as LLVM IR, which every process compiles again as it loads a kernel."""

import re
from collections.abc import Callable
from typing import Any

import tvm
from tvm.tirx.build import codegen_build

from autosched.hardware import Hardware
from autosched.lowering.host import fences
from autosched.lowering.nests import full_target
from autosched.tir import ir

_DEBUG_INFORMATION = re.compile(r"^ +#dbg_.*\n|^!llvm\.dbg\.cu .*\n|,? !dbg !\d+", re.MULTILINE)
"""No debugger reads it, and it takes up to half the time of loading."""


def host_code_of(host: tvm.IRModule, entry: str, hardware: Hardware) -> tuple[Any, str]:
    """TVM's module, and its text. A GPU's host only checks arguments and launches. The checks are
    left unoptimised, which saves LLVM 10 ms for each argument."""
    target = full_target(hardware).host
    if hardware.is_gpu:
        target = tvm.target.Target({**target.export(), "opt-level": 1})
    else:
        host = _rewritten(host, fences.with_wraps_fenced)
    module = codegen_build(host, target)
    code = module.inspect_source("ll")
    if not hardware.is_gpu and fences.may_mask_an_address(code):
        module = codegen_build(_rewritten(host, fences.with_divisions_fenced), target)
        code = module.inspect_source("ll")
    code = _DEBUG_INFORMATION.sub("", code)
    if hardware.is_gpu:
        heading = rf"^(define .*@__tvm_ffi_{entry}\(.* #\d+)"
        code = re.sub(heading, r"\1 noinline optnone", code, count=1, flags=re.MULTILINE)
    return module, code


def _rewritten(host: tvm.IRModule, change: Callable[[ir.Stmt], ir.Stmt]) -> tvm.IRModule:
    functions = {name: x.with_body(change(x.body)) for name, x in host.functions_items()}
    return tvm.IRModule(functions, attrs=host.attrs)
