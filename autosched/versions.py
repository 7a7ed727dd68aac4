"""The versions of this package and of what it stands on."""

import tvm
import tvm_ffi

VERSION = "0.1.0"
_WORKING_FFI = "0.1.14.post1"


def check_ffi(ffi_version: str = tvm_ffi.__version__) -> None:
    if ffi_version != _WORKING_FFI:
        raise ImportError(
            f"apache-tvm-ffi {ffi_version} is installed, with which TVM {tvm.__version__} crashes "
            f"when it serialises IR. Run: pip install apache-tvm-ffi=={_WORKING_FFI}"
        )


def timed_with() -> dict[str, str]:
    return {"autosched": VERSION, "tvm": tvm.__version__}
