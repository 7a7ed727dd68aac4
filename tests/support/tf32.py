"""The ways by which a float32 factor reaches the matrix cores."""

import numpy as np

import autosched
from tests.support import programs

FLOOR = 0.05
"""The error that one or two small products of normal values may have."""
_NT, _TN = (programs.matmul(64, 32, 64, "float32", layout) for layout in ("nt", "tn"))
_CONV = programs.conv2d(1, 8, 8, 32, dtype="float32")
_SHARED, _REGISTERS = "nvidia.wgmma.shared.tf32", "nvidia.wgmma.registers.tf32"
WAYS = {
    "mma.sync": (_NT, {"intrinsic": "nvidia.mma.tf32"}),
    "tma": (_NT, {"intrinsic": _SHARED, "copy_a": "tma", "copy_b": "tma"}),
    "tma to registers": (_NT, {"intrinsic": _REGISTERS, "copy_a": "tma"}),
    "threads": (_NT, {"intrinsic": _SHARED, "tma": False}),
    "turned": (_TN, {"intrinsic": _SHARED, "pack_a": False}),
    "gathered": (_CONV, {"intrinsic": _SHARED}),
    "gathered to registers": (_CONV, {"intrinsic": _REGISTERS, "copy_a": "cp.async"}),
}


def check_rounding(way, target, runner):
    """Rounded factors leave an error of 3e-4 and no bias. To truncate one shrinks by 3.5e-4."""
    example, pins = WAYS[way]
    (schedule,) = autosched.sample(example.func, target, 1, tf32=True, **pins)
    a, b, got = example.arguments()
    want = example.answer(a.astype("float64"), b.astype("float64"))
    runner(schedule)(a, b, got)
    assert abs(np.vdot(got, want) / np.vdot(want, want) - 1) < 5e-5
    assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 3.5e-4
