"""Each architecture's limits, against CUDA's occupancy calculator and its assembler."""

import shutil
import subprocess

import pytest

from autosched.hardware import describe
from autosched.lowering.cuda.nvrtc import require_compiler

CAPABILITIES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
LARGEST_CARVEOUT = """
#include <cstdio>
#include <cstdlib>
#include "cuda_occupancy.h"
int main(int count, char** given) {
  for (int n = 1; n < count; ++n) {
    cudaOccDeviceProp device;
    device.computeMajor = atoi(given[n]) / 10, device.computeMinor = atoi(given[n]) % 10;
    size_t most = 0;
    for (size_t size = 1024; !cudaOccAlignUpShmemSizeVoltaPlus(&size, &device); ++size) most = size;
    printf("%zu\\n", most);
  }
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_shared_memory_is_the_occupancy_calculator_s(tmp_path):
    (source := tmp_path / "carveout.cc").write_text(LARGEST_CARVEOUT)
    folders = [f"-I{folder}" for folder in require_compiler()[1]]
    subprocess.run(["c++", *folders, source, "-o", tmp_path / "carveout"], check=True)
    printed = subprocess.check_output([tmp_path / "carveout", *map(str, CAPABILITIES)])
    ours = [describe(f"sm_{each}").tile_bytes_per_core for each in CAPABILITIES]
    assert ours == list(map(int, printed.split()))


def fits(arch, blocks):
    """ptxas warns of a launch bound that asks for more threads than an SM has."""
    nvrtc, _ = require_compiler()
    source = f"__global__ void __launch_bounds__(256, {blocks}) kernel() {{}}"
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [f"--gpu-architecture={arch}".encode(), b"--no-cache"]
    assert not nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    return b"out of range" not in log


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_threads_are_as_many_as_the_assembler_allows(capability):
    blocks = describe(arch := f"sm_{capability}").threads_per_core // 256
    assert fits(arch, blocks) and not fits(arch, blocks + 1)


@pytest.mark.parametrize(
    ("name", "cuda_cores"),
    [("nvidia-a2", 1280), ("geforce-rtx-3060", 3584), ("geforce-rtx-5060-ti", 4608)],
)
def test_a_named_part_has_the_cores_of_its_data_sheet(name, cuda_cores):
    assert describe(f"nvidia/{name}").cores * 128 == cuda_cores


@pytest.mark.parametrize(
    ("target", "has", "lacks"),
    [
        ("sm_100", "tcgen05.i8", "sm_90a"),
        ("sm_100f", "tcgen05", "tcgen05.i8"),
        ("sm_103", "tcgen05", "tcgen05.i8"),
        ("nvidia/jetson-agx-thor", "tcgen05", "sm_120f"),
        ("nvidia/geforce-rtx-5060-ti", "sm_120f", "tcgen05"),
    ],
)
def test_an_architecture_s_own_instructions_do_not_carry_over(target, has, lacks):
    assert describe(target).features & {has, lacks} == {has}
