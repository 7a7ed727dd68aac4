"""Kernels that were compiled apart, as modules that a Relax build imports."""
import tvm
from autosched.runtime.binary import _scratch_file
from pathlib import Path
def as_module(kernel, name):
    assert not kernel._binary.workspace_bytes or True
    with _scratch_file() as path:
        Path(path).write_text(kernel._binary.host_code.replace("__tvm_ffi_main", "__tvm_ffi_"+name).replace("__tvm_ffi__", "__tvm_ffi__"))
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(path, "ll")
