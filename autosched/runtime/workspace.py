"""Workspace on an NVIDIA GPU: the allocator of native/workspace.c, for code that is loaded here."""

from autosched.runtime.toolchain import NATIVE

TAKE, GIVE_BACK = "autosched_take_workspace", "autosched_give_back_workspace"
"""take(device, bytes) gives a pointer; give_back(device, pointer) follows the last launch."""


def workspace_code(host_code: str, driver: str = "libcuda.so.1") -> str:
    """LLVM IR for the machine that the host code is for. It links to no CUDA library."""
    target = [line for line in host_code.splitlines()[:8] if line.startswith("target ")]
    named = f'@autosched_driver = private constant [{len(driver) + 1} x i8] c"{driver}\\00"'
    lines = (NATIVE / "workspace.ll").read_text().splitlines()
    return "\n".join(
        [*target, *(named if x.startswith("@autosched_driver ") else x for x in lines)]
    )
