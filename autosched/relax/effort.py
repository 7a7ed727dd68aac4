"""How long to look for each of a model's untuned schedules."""

from collections.abc import Mapping

from tvm import tirx

from autosched.analysis import Program
from autosched.hardware import Hardware
from autosched.rules.estimate import LAUNCH_CYCLES, streaming_cycles

_EFFORTS = (0.2, 0.5, 1)
"""As shares of a full search. The least gives schedules that the prior expects to be 3%
slower, and a few 25%."""
_FULL_SEARCHES = 6
"""All of a model's kernels together get about the effort of so many."""
_TERMS_A_CYCLE = 2048
"""Of one core's matrix instructions, in practice."""


def efforts(
    kernels: Mapping[str, tuple[tirx.PrimFunc, int]], hardware: Hardware
) -> dict[str, float]:
    """By their rough shares of a GPU's time, given each one's function and how often it runs."""
    cycles = {name: calls * _cycles(func, hardware) for name, (func, calls) in kernels.items()}
    unit = sum(cycles.values()) / _FULL_SEARCHES
    return {name: min(_EFFORTS, key=lambda x: abs(x - own / unit)) for name, own in cycles.items()}


def _cycles(func: tirx.PrimFunc, hardware: Hardware) -> float:
    program = Program(func)
    moved = sum(
        max(program.bytes_touched(stage, buffer) for stage in users)
        for buffer in filter(tirx.is_buffer_var, func.params)
        if (users := program.readers[buffer] + program.writers[buffer])
    )
    terms = sum(stage.iterations for stage in program.stages)
    math = terms / _TERMS_A_CYCLE / hardware.cores
    return LAUNCH_CYCLES + max(streaming_cycles(moved, hardware), math)
