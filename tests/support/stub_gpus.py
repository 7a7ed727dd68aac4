"""GPUs that exist only in the answers of the driver's Python bindings."""

from dataclasses import dataclass
from types import SimpleNamespace

from cuda.bindings import driver

from autosched.hardware import nvidia

OK = driver.CUresult.CUDA_SUCCESS


@dataclass
class StubGpu:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: int = 90
    sms: int = 132
    compute_mode: int = 0
    mps: bool = False

    def attribute(self, which):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MULTIPROCESSOR_COUNT": self.sms,
            "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
            "L2_CACHE_SIZE": 50 << 20,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "COMPUTE_MODE": self.compute_mode,
            "MPS_ENABLED": int(self.mps),
        }[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


def plug_in(monkeypatch, *gpus, version=13000):
    answers = {
        "cuInit": lambda _: (OK if gpus else driver.CUresult.CUDA_ERROR_NO_DEVICE,),
        "cuDriverGetVersion": lambda: (OK, version),
        "cuDeviceGetCount": lambda: (OK, len(gpus)),
        "cuDeviceGet": lambda number: (OK, number),
        "cuDeviceGetName": lambda _, number: (OK, gpus[number].name.encode() + b"\0\0"),
        "cuDeviceGetAttribute": lambda which, number: (OK, gpus[number].attribute(which)),
        "cuDeviceGetUuid": lambda number: (OK, SimpleNamespace(bytes=bytes([number + 1]) * 16)),
        "cuDeviceTotalMem": lambda _: (OK, 80 << 30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(driver, name, answer)
    uncached = nvidia.device_identity.__wrapped__
    for module in ("hardware.nvidia", "measure.distributed.device_pool"):
        monkeypatch.setattr(f"autosched.{module}.device_identity", uncached)
