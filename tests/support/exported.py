"""Kernels of each kind to export, and their check in another process.

python -m tests.support.exported TARGET FOLDER writes them all.
"""

import pickle
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import autosched
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED
from autosched.lowering import compile_plain, compile_variant, link
from autosched.runtime.kernel import Kernel
from tests.support import programs, sized

STATIC = {
    "static": (programs.matmul(128, 128, 256), {}),
    "workspace": (programs.two_layers(260), {}),
    "constants": (programs.matmul(200, 250, 330), {"constants": ["B"], "pack_b": True}),
}
SIZED = sized.linear(200)
KINDS = [*STATIC, "dispatching"]


def kernel_for(kind, target):
    hardware = describe(target)
    if kind in STATIC:
        example, pins = STATIC[kind]
        if kind == "static" and hardware.arch.startswith("sm_90"):
            # So that its host code makes tensor maps.
            pins = {"intrinsics": ["nvidia.wgmma.shared"], "store": "tma"}
        return autosched.compile(autosched.sample(example.func, target, 1, **pins)[0], target)
    variant = compile_variant(SIZED.func, SIZED.steps(target), SIZED.at, hardware, SHIPPED)
    return Kernel(link([variant], [({"m": (100, 300)}, 0)], compile_plain(SIZED.func, hardware)))


def check(kind, path, call):
    if kind in STATIC:
        STATIC[kind][0].check(partial(call, path))
    else:
        for rows in (200, 141, 3):
            SIZED.check(partial(call, path), {"m": rows})


@contextmanager
def deployed(device, with_tvm=False):
    """Gives a function that calls a library in a process of its own."""
    command = [sys.executable, "-P", Path(__file__).with_name("deployed.py"), device]
    command += ["tvm"] * with_tvm
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(path, *arrays, name="main"):
            pickle.dump((str(path), name, arrays), process.stdin)
            process.stdin.flush()
            if isinstance(answer := pickle.load(process.stdout), str):
                raise RuntimeError(answer)
            for array, result in zip(arrays, answer, strict=True):
                array[...] = result

        yield call


if __name__ == "__main__":
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    for kind in KINDS:
        kernel_for(kind, sys.argv[1]).export(folder / f"{kind}.so")
