"""A rough running time from what a stage asks of the hardware."""

from collections.abc import Sequence
from typing import NamedTuple

from autosched.hardware import Hardware
from autosched.rules.estimate import LATENCY_CYCLES, ResourceEstimate

_SCHEDULERS = 4
_GPU_HERTZ, _CPU_HERTZ = 1.75e9, 3e9
_GPU_CALL_SECONDS, _CPU_CALL_SECONDS = 4e-6, 1e-6
_GPU_OVERLAP_SECONDS = 2.5e-6
"""The part of a call's time that a further kernel does not take again."""


class Roofline(NamedTuple):
    """Cycles are those of the busiest core."""

    resident: int
    waves: float
    balance: float
    """The mean core's share of the work, relative to the busiest one's."""
    math: float
    moves: float
    memory: float
    waiting: float
    cycles: float


def seconds_of(cycles: float, hardware: Hardware) -> float:
    if hardware.is_gpu:
        return _GPU_CALL_SECONDS + cycles / _GPU_HERTZ
    return _CPU_CALL_SECONDS + cycles / _CPU_HERTZ


def in_sequence(seconds: Sequence[float], hardware: Hardware) -> float:
    """Of kernels that one call launches, given the time of each alone."""
    return sum(added_seconds(seconds, hardware))


def added_seconds(seconds: Sequence[float], hardware: Hardware) -> list[float]:
    """What each of those kernels adds to the call."""
    saved, longest = _GPU_OVERLAP_SECONDS * hardware.is_gpu, seconds.index(max(seconds))
    return [x if n == longest else max(x - saved, x / 4) for n, x in enumerate(seconds)]


def roofline(usage: ResourceEstimate, hardware: Hardware) -> Roofline:
    on_core = -(-usage.blocks // hardware.cores)
    resident = min(usage.resident(hardware), on_core)
    # A GPU core needs a group of lanes for each scheduler, and a second to fill the gaps.
    groups = resident * usage.threads / hardware.lanes / _SCHEDULERS if hardware.is_gpu else 2
    busy = min(1, groups) * (0.85 + 0.15 * min(1, groups - 1) if groups > 1 else 0.85)
    math, moves = on_core * usage.math_cycles / busy, on_core * usage.move_cycles
    memory = on_core * (usage.loaded_bytes + usage.stored_bytes) / hardware.bytes_per_cycle
    waiting = on_core / resident * usage.waits * LATENCY_CYCLES
    units = sorted((math, moves, memory))
    return Roofline(
        resident=resident,
        waves=usage.blocks / hardware.cores / resident,
        balance=usage.blocks / hardware.cores / on_core,
        math=math,
        moves=moves,
        memory=memory,
        waiting=waiting,
        cycles=units[2] + 0.25 * (units[0] + units[1]) + waiting + usage.side_cycles,
    )
