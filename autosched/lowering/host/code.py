"""The host's code as LLVM IR, which every process compiles again as it loads a kernel."""

import re
from typing import Any

import tvm
from tvm.tirx.build import codegen_build

from autosched.hardware import Hardware
from autosched.lowering.host.divisions import may_mask_an_address, with_divisions_fenced
from autosched.lowering.nests import full_target

_DEBUG_INFORMATION = re.compile(r"^ +#dbg_.*\n|^!llvm\.dbg\.cu .*\n|,? !dbg !\d+", re.MULTILINE)
"""No debugger reads it, and it takes up to half the time of loading."""


def host_code_of(host: tvm.IRModule, entry: str, hardware: Hardware) -> tuple[Any, str]:
    """TVM's module, and its text. A GPU's host only checks arguments and launches. The checks are
    left unoptimised, which saves LLVM 10 ms for each argument."""
    target = full_target(hardware).host
    if hardware.is_gpu:
        target = tvm.target.Target({**target.export(), "opt-level": 1})
    module = codegen_build(host, target)
    code = module.inspect_source("ll")
    if not hardware.is_gpu and may_mask_an_address(code):
        fenced = {
            name: x.with_body(with_divisions_fenced(x.body)) for name, x in host.functions_items()
        }
        module = codegen_build(tvm.IRModule(fenced, attrs=host.attrs), target)
        code = module.inspect_source("ll")
    code = _DEBUG_INFORMATION.sub("", code)
    if hardware.is_gpu:
        heading = rf"^(define .*@__tvm_ffi_{entry}\(.* #\d+)"
        code = re.sub(heading, r"\1 noinline optnone", code, count=1, flags=re.MULTILINE)
    return module, code
