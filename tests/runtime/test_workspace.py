"""A GPU kernel's native workspace, against a stand-in for the CUDA driver."""

import ctypes
import hashlib
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import tvm
import tvm_ffi

import autosched
from autosched.runtime import workspace
from autosched.runtime.binary import load_llvm
from autosched.runtime.toolchain import NATIVE
from autosched.runtime.views import view_at
from tests.support import programs

DRIVER = """
#include <cuda.h>
long allocated, freed, in_graph, pools, capturing, full, last_stream;
static CUcontext current;
CUresult cuCtxGetCurrent(CUcontext* context) { *context = current; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { *context = (void*)8; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return current ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) { *id = (long)stream; return 0; }
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* given) {
  CUmemPoolProps wanted = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                           .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1}};
  *pool = (void*)16;
  return __builtin_memcmp(given, &wanted, sizeof wanted) ? CUDA_ERROR_INVALID_VALUE : 0;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute which, void* value) {
  pools += which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && *(long*)value == -1;
  return 0;
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* at, size_t, CUmemoryPool pool, CUstream stream) {
  if (full || pool != (void*)16) return CUDA_ERROR_OUT_OF_MEMORY;
  *at = ++allocated << 32, last_stream = (long)stream;
  return 0;
}
CUresult cuMemAllocAsync(CUdeviceptr* at, size_t, CUstream) { *at = ++in_graph << 20; return 0; }
long lent;
static CUstreamCaptureMode mode;
static struct { CUhostFn destroy; void* given; } objects[8];
static long made;
CUresult cuStreamGetCaptureInfo(CUstream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode**, const CUgraphEdgeData**,
                                size_t*) {
  *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *id = capturing, *graph = (void*)capturing;
  return 0;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* given) {
  CUstreamCaptureMode old = mode;
  mode = *given, *given = old;
  return 0;
}
CUresult cuMemAlloc(CUdeviceptr* at, size_t) {
  if (full) return CUDA_ERROR_OUT_OF_MEMORY;
  *at = ++lent << 48;
  return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? 0 : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}
CUresult cuUserObjectCreate(CUuserObject*, void* given, CUhostFn destroy, unsigned, unsigned) {
  objects[made].destroy = destroy, objects[made++].given = given;
  return 0;
}
CUresult cuUserObjectRelease(CUuserObject, unsigned) { return 0; }
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned) { return 0; }
void destroy_graphs(void) {
  while (made) made--, objects[made].destroy(objects[made].given);
}
CUresult cuMemFreeAsync(CUdeviceptr, CUstream stream) {
  freed++, last_stream = (long)stream;
  return 0;
}
"""
DEVICE = tvm.cuda(1)
SLOTS, SLOT_BYTES = 16, 8 << 20


@pytest.fixture(scope="module")
def binary():
    schedule = autosched.sample(
        programs.matmul(16, 32, 512).func, "nvidia/nvidia-h100", 1, split_k=2, cluster_k=False
    )
    return autosched.compile(schedule[0], "nvidia/nvidia-h100")._binary


class Driver:
    def __init__(self, folder, binary):
        from cuda import pathfinder

        (folder / "driver.c").write_text(DRIVER)
        headers, path = pathfinder.find_nvidia_header_directory("cudart"), str(folder / "driver.so")
        command = ["cc", "-std=c2x", "-shared", "-fPIC", f"-I{headers}", "driver.c", "-o", path]
        subprocess.run(command, cwd=folder, check=True)
        self.library = ctypes.CDLL(path)
        self.module = load_llvm(workspace.workspace_code(binary.host_code, path))

    def __getitem__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value

    def take(self, stream, size=1024):
        with tvm_ffi.use_raw_stream(DEVICE, stream):
            return self.module[workspace.TAKE](DEVICE.index, size).value

    def borrow(self, stream, size=1024):
        memory = self.take(stream, size)
        with tvm_ffi.use_raw_stream(DEVICE, stream):
            self.module[workspace.GIVE_BACK](DEVICE.index, ctypes.c_void_p(memory))
        return memory


@pytest.fixture
def driver(tmp_path, binary):
    if shutil.which("cc") is None:
        pytest.skip("the stand-in needs a C compiler")
    return Driver(tmp_path, binary)


def test_the_allocators_ir_was_made_from_its_present_source():
    sources = b"".join((NATIVE / name).read_bytes() for name in ("driver.h", "workspace.c"))
    stamp = f"; sources: {hashlib.sha256(sources).hexdigest()[:16]}"
    assert stamp in (NATIVE / "workspace.ll").read_text(), f"Run {NATIVE / 'regenerate'}"


def test_a_stream_keeps_its_own_memory_from_call_to_call(driver):
    first = [driver.borrow(stream) for stream in (0, 7, 9)]
    assert [driver.borrow(stream) for stream in (0, 7, 9)] == first and len(set(first)) == 3
    assert (driver["allocated"], driver["freed"], driver["pools"]) == (3, 0, 1)


def test_calls_that_overlap_on_one_stream_share_nothing(driver):
    assert driver.take(7) != driver.borrow(7)


def test_large_requests_and_further_streams_go_back_to_the_pool(driver):
    driver.borrow(5, SLOT_BYTES + 1)
    assert (driver["freed"], driver["last_stream"]) == (1, 5)
    taken = {driver.borrow(stream) for stream in range(SLOTS + 3)}
    assert len(taken) == SLOTS + 3 and driver["freed"] == 4


def test_a_graph_gets_memory_of_its_own(driver):
    kept = driver.borrow(7)
    driver["capturing"] = 1
    first, beside = driver.borrow(7), driver.borrow(9)
    assert driver.borrow(7) == first and len({kept, first, beside, driver.borrow(7, 1 << 20)}) == 4
    driver["capturing"] = 2
    assert driver.take(7) not in (first, beside, driver.borrow(7))
    assert (driver["in_graph"], driver["freed"], driver["lent"]) == (0, 0, 5)


def test_a_graphs_memory_serves_another_once_it_is_gone(driver):
    driver["capturing"] = 1
    first = driver.borrow(7)
    driver.library.destroy_graphs()
    driver["capturing"] = 2
    assert driver.borrow(7) == first
    driver["capturing"] = 3
    assert driver.borrow(7) != first


def test_what_cannot_be_lent_becomes_nodes_of_the_graph(driver):
    driver["capturing"] = 1
    driver.borrow(7, SLOT_BYTES + 1)
    driver["full"] = 1
    driver.borrow(7)
    assert (driver["in_graph"], driver["freed"], driver["lent"]) == (2, 2, 0)


def test_failures_are_raised(driver, binary, tmp_path):
    driver["full"] = 1
    with pytest.raises(MemoryError, match="no room"):
        driver.take(7)
    driver["full"] = 0
    assert driver.borrow(7)
    without = load_llvm(workspace.workspace_code(binary.host_code, str(tmp_path / "missing.so")))
    with pytest.raises(RuntimeError, match="CUDA driver"):
        without[workspace.TAKE](0, 1024)


@pytest.mark.parametrize("exported", [False, True])
def test_the_host_code_launches_its_kernels_with_that_memory(
    driver, binary, exported, tmp_path, monkeypatch
):
    launches = []

    def launch(*arguments):
        launches.append({x.value for x in arguments if isinstance(x, ctypes.c_void_p)})

    names = {"main_kernel": "test_kernel", "__tvm_set_device": "__test_setdevice"}
    code = binary.host_code.replace("runtime.cuTensorMap", "testing.cuTensorMap")
    for name, stand_in in names.items():
        code = code.replace(name, stand_in)
    for name in ("test_kernel", "test_kernel_1"):
        tvm.register_global_func(name, launch, override=True)
    for name in ("__test_setdevice", "testing.cuTensorMapEncodeTiled"):
        tvm.register_global_func(name, lambda *_: None, override=True)
    with_stand_in = partial(workspace.workspace_code, driver=str(tmp_path / "driver.so"))
    monkeypatch.setattr("autosched.runtime.binary.workspace_code", with_stand_in)
    host = replace(binary, host_code=code, device_code=b"").module(exported)
    if exported:
        host.export_library(path := str(tmp_path / "kernel.so"))
        host = tvm.runtime.load_module(path)
    tensors = [
        view_at((n + 1) << 24, each.shape, each.dtype, DEVICE)
        for n, each in enumerate(binary.parameters)
    ]
    with tvm_ffi.use_raw_stream(DEVICE, 7):
        for _ in range(2):
            host["main"](*tensors)
    assert len(launches) == 4 and 1 << 32 in launches[1] & launches[3]
    assert (driver["allocated"], driver["last_stream"]) == (1, 7)
