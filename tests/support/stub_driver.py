"""What TVM's CUDA runtime and an exported library each ask of a stand-in for the driver.

python -m tests.support.stub_driver FOLDER prints it as JSON. It needs a process of its own, in
which it takes the real driver's place.
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
import tvm_ffi
from cuda.bindings import driver
from tvm import te

import autosched
from autosched import workloads
from autosched.lowering.host.sequence import Slice, Temporary, join_launches
from autosched.runtime.binary import Parameter
from autosched.runtime.device_code import read_device_code
from autosched.runtime.library import write_library
from autosched.runtime.toolchain import NATIVE, include_options
from autosched.runtime.views import view_at
from autosched.tir.symbolic import evaluate
from tests.support import exported, programs
from tests.support.checking import compiled
from tests.support.sized import H100
from tests.support.stub_gpus import OK, StubGpu, plug_in

DEVICE, STREAM = tvm.cuda(1), 7
_TVMS = Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"
_WIDTHS = {"w": 8, "i": 4, "f": 4, "m": 128}
_RENAMED = "cuMemFree_v2", "cuStreamGetCaptureInfo_v3"


class Stub:
    def __init__(self, folder):
        texts = [_TVMS.read_bytes(), *(each.read_bytes() for each in NATIVE.glob("*.c"))]
        names = {x.decode() for text in texts for x in re.findall(rb"\bcu(?:da)?[A-Z]\w+", text)}
        rest = (f"__attribute__((weak)) int {x}() {{ return 0; }}" for x in {*names, *_RENAMED})
        (folder / "rest.c").write_text("\n".join(rest))
        (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
        source, options = Path(__file__).with_suffix(".c"), include_options(for_gpu=True)
        command = ["cc", "-shared", "-fPIC", "-Wl,--version-script=versions", *options]
        for name in ("libcuda.so.1", "libcudart.so.13"):
            named = [f"-Wl,-soname,{name}", "-o", name]
            subprocess.run([*command, source, "rest.c", *named], cwd=folder, check=True)
            # Both then use the variables of the first.
            library = ctypes.CDLL(folder / name, ctypes.RTLD_GLOBAL)
            self.library = getattr(self, "library", library)
        ctypes.CDLL(_TVMS)
        self.letters, self.launches = {}, []
        pointers = ctypes.POINTER(ctypes.c_void_p)
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, pointers)
        self._callback = kind(self._launched)
        self["on_launch"] = ctypes.cast(self._callback, ctypes.c_void_p).value

    def __getitem__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value

    def _launched(self, address, name, parameters):
        config = driver.CUlaunchConfig(_ptr=address)
        sides = (ctypes.c_uint * 7).from_address(address)
        first, count = (x.from_address(address + n).value for x, n in _ATTRIBUTES)
        attributes = [list((ctypes.c_uint * 5).from_address(first + 72 * n)) for n in range(count)]
        widths = [_WIDTHS[x] for x in self.letters[name.decode()] if x in _WIDTHS]
        values = [ctypes.string_at(parameters[n], width) for n, width in enumerate(widths)]
        self.launches.append({
            "name": name.decode(),
            "sides": list(sides),
            "stream": int(config.hStream),
            "attributes": [[each[0], *each[2:]] for each in attributes],
            "parameters": [int.from_bytes(each, "little") for each in values],
        })  # fmt: skip

    def learn(self, binary):
        for each in (binary, *(row for _, row in binary.rows)):
            kernels = read_device_code(each.device_code)[1] if each.device_code else ()
            self.letters |= {kernel.name: kernel.arguments for kernel in kernels}

    def trace(self, function, parameters, sizes=None):
        """Of a call on the second GPU, while the first is current."""
        given = [
            (0.3 if "float" in each.dtype else -5)
            if each.is_scalar
            else view_at(
                n << 32, [evaluate(x, sizes or {}) for x in each.shape], each.dtype, DEVICE
            )
            for n, each in enumerate(parameters, 1)
        ]
        self.launches, self["current_device"] = [], 0
        try:
            with tvm_ffi.use_raw_stream(DEVICE, STREAM):
                function(*given)
        except RuntimeError as error:
            return {"error": str(error)}
        return {"launches": self.launches, "current": self["current_device"]}


_ATTRIBUTES = (ctypes.c_void_p, 40), (ctypes.c_uint, 48)


def kernels():
    for kind in ("static", "workspace", "dispatching"):
        yield kind, exported.kernel_for(kind, H100)
    pins = {"intrinsics": ["nvidia.wgmma.shared"], "cluster": 2}
    (schedule,) = autosched.sample(programs.matmul(512, 512, 64).func, H100, 1, **pins)
    yield "cluster", autosched.compile(schedule, H100)
    gradient = workloads.attention_backward(1, 1, 64, 64, 16)
    (schedule,) = autosched.sample(gradient, H100, 1, deterministic=False, fusion="merged_atomic")
    yield "reduce_add", autosched.compile(schedule, H100)
    x, scalars = (
        te.placeholder((256,)),
        [te.var(y, y) for y in ("float32", "float64", "int32", "int64")],
    )
    total = te.compute((256,), lambda i: sum((each.astype("float32") for each in scalars), x[i]))
    yield "scalars", compiled(te.create_prim_func([x, *scalars, total]), H100)


def whole_function(binary):
    """Out = (A @ constants) @ constants."""
    (_, b, out), shape = binary.parameters, (128, 128)
    a = Parameter("A", shape, "float16", False)
    weights, middle = Slice(None, 256, b.shape, "float16"), Temporary(0, out.bytes)
    launches = [
        (binary, [Slice(x, 0, shape, "float16"), weights, Slice(y, 0, shape, "float16")])
        for x, y in ((a, middle), (middle, out))
    ]
    return join_launches([a, out], launches, bytes([1]) * (256 + b.bytes), binary.hardware)


def main(folder):
    stub, found, patch = Stub(folder), {}, pytest.MonkeyPatch()
    plug_in(patch, StubGpu(), StubGpu())
    patch.setattr(driver, "cuCtxGetCurrent", lambda: (OK, stub["current_device"]))
    patch.setattr(driver, "cuCtxSetCurrent", lambda x: stub.__setitem__("current_device", x))
    made = dict(kernels())
    pins = {"intrinsics": ["nvidia.mma"], "split_k": 1, "pack_a": False, "pack_b": False}
    (schedule,) = autosched.sample(programs.matmul(128, 128, 128).func, H100, 1, **pins)
    whole = whole_function(square := autosched.compile(schedule, H100)._binary)
    units = {name: kernel._unit() for name, kernel in made.items()}
    write_library(units | {"whole": whole}, path := folder / "kernels.so")
    library, parameters = tvm_ffi.load_module(path), made["static"]._binary.parameters
    stub["version"] = 12080
    found["old driver"] = stub.trace(library["static"], parameters)
    stub["version"], stub["load_status"] = 13000, int(driver.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU)
    found["other GPU"] = stub.trace(library["static"], parameters)
    stub["load_status"] = 0
    for name, kernel in made.items():
        stub.learn(binary := kernel._binary)
        found[name] = [
            [stub.trace(way, binary.parameters, {"m": rows}) for rows in (200, 141, 3)]
            for way in (kernel, library[name])
        ]
    stub.learn(square)
    found["whole"] = [stub.trace(library["whole"], whole.binary.parameters) for _ in range(2)]
    print(json.dumps(found | {"uploaded": stub["uploaded"]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
