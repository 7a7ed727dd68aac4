"""Compiling CUDA source to a cubin, with exact arithmetic and without a GPU."""

import os
import re
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import tvm
from tvm.tirx.build import codegen_build

from autosched.errors import ScheduleError, TargetError

# TVM's preamble wants a few names from libcu++, which takes longer to parse than most kernels.
_HEADERS = {
    "cuda/std/cstdint": """#pragma once
namespace cuda { namespace std {
using int8_t = signed char; using uint8_t = unsigned char;
using int16_t = short; using uint16_t = unsigned short;
using int32_t = int; using uint32_t = unsigned int;
using int64_t = long long; using uint64_t = unsigned long long;
}}""",
    "cuda/std/type_traits": """#pragma once
namespace cuda { namespace std {
template <class, class> constexpr bool is_same_v = false;
template <class T> constexpr bool is_same_v<T, T> = true;
template <class, class> struct is_same;
template <class> struct is_integral; template <class> struct is_floating_point;
template <class> struct is_signed; template <class> struct is_unsigned;
template <bool, class> struct enable_if; template <bool, class, class> struct conditional;
}}""",
}
_TENSOR_MAP = "struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };\n"
_WAVE = """
static __noinline__ __attribute__((const)) float far_NAME(float x) { return NAME(x); }
static __forceinline__ float near_NAME(float x) {
  return fabsf(x) >= 105615.0f ? far_NAME(x) : NAME(x);
}
#define NAME near_NAME
"""
"""From there on, CUDA reduces the angle by a long loop, which it would copy to every call."""
_SERIALISED = "C751"
"""How ptxas's warnings begin when it makes asynchronous matrix instructions wait for each other."""
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.Lock()


class Cubin(NamedTuple):
    code: bytes
    registers: int
    """Of the kernel that uses most."""
    ptx: str
    spilled: int = 0
    """Bytes that its kernels store for want of registers."""


def cuda_module(kernels: tvm.IRModule, target: tvm.target.Target) -> Any:
    """With source only. Where it sees a GPU, TVM would compile it, with fast and inexact math."""
    with _environment_lock:
        before = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            return codegen_build(kernels, target)
        finally:
            if before is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = before


@cache
def require_compiler() -> tuple[Any, list[str]]:
    """NVRTC's bindings and the folders of CUDA's headers."""
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
        folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    except (ImportError, RuntimeError) as error:
        raise TargetError(
            "The CUDA compiler is missing. Install cuda-bindings and nvidia-cuda-nvrtc."
        ) from error
    if None in folders:
        raise TargetError(
            "CUDA's headers are missing. Install nvidia-cuda-runtime and nvidia-cuda-cccl."
        )
    return nvrtc, [str(folder) for folder in folders]


@lru_cache(maxsize=1)
def compile_cuda(source: str, arch: str) -> Cubin:
    nvrtc, folders = require_compiler()
    options = [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "--ptxas-options=-v"]
    options += ["--minimal", *(f"-I{folder}" for folder in folders)]
    # A kernel from the driver's cache comes without ptxas's log.
    options += ["--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))
    texts, names = ([each.encode() for each in part] for part in (_HEADERS.values(), _HEADERS))
    # TVM hides bfloat16 and float8 from older GPUs, on which CUDA's headers emulate them.
    source = _TENSOR_MAP + re.sub(r"(?<=\|\| \(__CUDA_ARCH__ >= )8[09]0", "750", source)
    waves = (name for name in ("sinf", "cosf", "tanf") if re.search(rf"\b{name}\(", source))
    source = "".join(_WAVE.replace("NAME", name) for name in waves) + source
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line or "fatal" in line]
            raise ScheduleError(f"NVRTC rejects the kernel: {(errors or [status.name])[0]}")
        if slowed := [
            line for line in log.splitlines() if _SERIALISED in line and "serial" in line
        ]:
            raise ScheduleError(slowed[0])
        code = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
        ptx = _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if not (registers := re.findall(r"Used (\d+) registers", log)):
        raise TargetError("NVRTC gave no report from ptxas, so its warnings cannot be checked.")
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Cubin(code, max(map(int, registers)), ptx.decode(errors="replace"), spilled)


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    content = bytearray(get_size(program)[1])
    get(program, content)
    return bytes(content)
