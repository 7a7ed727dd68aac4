"""The peak bandwidth of a device's memory, which a log does not record."""

from contextlib import suppress

from autosched.errors import TargetError
from autosched.hardware import nvidia
from autosched.logs import Device

# GB/s from NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {
    "NVIDIA H200": 4800,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H100 NVL": 3900,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA A100 80GB PCIe": 1935,
    "NVIDIA A100-SXM4-40GB": 1555,
    "NVIDIA A100-PCIE-40GB": 1555,
    "NVIDIA L40S": 864,
    "NVIDIA A10": 600,
    "Tesla T4": 320,
    "NVIDIA L4": 300,
}


def memory_bandwidth(device: Device) -> float | None:
    """In bytes a second: from its data sheet, or from the driver if such a GPU is here."""
    if device.name in _DATA_SHEETS:
        return _DATA_SHEETS[device.name] * 1e9
    with suppress(TargetError, RuntimeError):
        for number in range(nvidia.device_count() if device.kind == "cuda" else 0):
            if nvidia.describe_device(number).name == device.name:
                kilohertz = nvidia.attribute(number, "MEMORY_CLOCK_RATE")
                # Data moves on both edges of the clock.
                return 2e3 * kilohertz * nvidia.attribute(number, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    return None
