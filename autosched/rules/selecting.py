"""The rule for top-k, sort and argsort."""

from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import NamedTuple

from autosched.analysis.indexed import IndexedGroup
from autosched.hardware import Hardware
from autosched.rules.draft import Draft
from autosched.rules.estimate import (
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    ResourceEstimate,
    streaming_cycles,
)
from autosched.rules.protocol import Declined
from autosched.steps.indexed import SELECT, Sorting
from autosched.steps.passes import STREAMED, item_words, key_type, merge_levels
from autosched.tir import dtypes

_TEAMS = tuple(1 << n for n in range(11))
_MOST_REGISTERS = 32
"""Of a thread's items."""
_RATE = 56
"""Integer instructions that a core's threads finish in a cycle."""
_ALONE = 3
"""Cycles that each takes in a warp which has a scheduler to itself."""
_CACHED_CYCLES = 300


class SortProblem(NamedTuple):
    rows: int
    length: int
    kept: int
    key_bits: int

    @property
    def words(self) -> int:
        """Registers that hold an item."""
        return sum(map(dtypes.size, item_words(self.key_bits, self.length))) // 4


@dataclass(frozen=True)
class Select:
    """Sort tiles in registers and merge them; for a few of many, stream each row past its best."""

    def apply(self, draft: Draft) -> Declined | None:
        group = draft.context.indexed
        if draft.steps or group is None or (sort := group.indexed.sort) is None:
            return Declined("not a sort on an NVIDIA GPU, or the first stage that feeds one")
        bits = 8 * dtypes.size(key_type(str(sort.source.dtype)))
        problem = SortProblem(sort.rows, sort.length, sort.kept, bits)
        how = choose_sorting(draft, problem)
        take_group(draft, group, SELECT, asdict(how), sorting_cycles(problem, how, draft.hardware))
        return None

    apply_irregular = apply


def take_group(
    draft: Draft, group: IndexedGroup, verb: str, how: dict[str, object], cycles: float
) -> None:
    """Several kernels have no one grid, so the estimate is only their time."""
    *earlier, last = handles = [draft.context.handles[stage.name] for stage in group.stages]
    draft.rewrite([verb, last, earlier, how], [])
    draft.absorbed = handles[1:]
    blocks, side = draft.hardware.cores, max(1, cycles - LAUNCH_CYCLES)
    draft.usage = ResourceEstimate(blocks, threads=256, registers=32, waits=0, side_cycles=side)


def choose_sorting(draft: Draft, problem: SortProblem) -> Sorting:
    hardware, (rows, length, kept, _) = draft.hardware, problem
    counts = [n for n in (2, 4, 8, 16) if n * problem.words <= _MOST_REGISTERS]
    items = draft.choose("items", [n for n in counts if n == 2 or n < 2 * length], [8])
    most = hardware.max_threads // 2  # More would leave each too few registers.
    teams = [n for n in _TEAMS if n <= most and (n == 1 or n * items < 2 * length)]
    teams = [n for n in teams if n >= hardware.lanes] or teams[-1:]
    team = draft.choose("team", teams, [n for n in teams if n * items >= min(2 * kept, length)])
    tile, parts = team * items, 0
    if tile >= length:
        return Sorting(team, items)
    if 2 * kept <= tile:
        useful = [n for n in _TEAMS if (n - 1) * team * STREAMED < length]
        useful = [n for n in useful if n == 1 or n * rows * team <= 8 * hardware.cores * 1024]
        parts = draft.choose("parts", [0, *useful], useful)
    if (runs := parts or -(-length // tile)) == 1:
        return Sorting(team, items, parts)
    ways = [n for n in (2, 4, 8, 16, 32) if n <= 4 or n < 2 * runs]
    return Sorting(team, items, parts, draft.choose("ways", ways))


def sorting_cycles(problem: SortProblem, how: Sorting, hardware: Hardware) -> float:
    """Of all its kernels, each bound by its instructions, its bytes or its latency."""
    (rows, length, kept, bits), words = problem, problem.words
    levels, in_thread, in_tile = merge_levels(length, kept, how), _log(how.items), _log(how.tile)

    def merging(stages: int) -> float:
        """Instructions for each item."""
        return words * (1.5 * min(stages, in_thread) + 3.5 * max(0, stages - in_thread))

    def kernel(threads: float, instructions: float, waiting: float, size: float) -> float:
        """The instructions and the waiting are each thread's."""
        on_core = -(-threads // (hardware.cores * how.team)) * how.team
        busy = instructions * max(_ALONE, on_core / _RATE)
        waited = waiting * max(1, on_core / min(hardware.threads_per_core / 2, 32 * how.team))
        least, middle, most = sorted((busy, waited, streaming_cycles(size, hardware)))
        return LAUNCH_CYCLES + most + (least + middle) / 2

    first, read = levels[0], rows * length * bits / 8
    network = how.items * sum(map(merging, range(1, in_tile + 1))) + 25 * _log(how.team) ** 2
    threads, item_bytes = rows * first.count * how.team, 4 * words
    if how.parts:
        batches = -(-first.span // (how.team * STREAMED))
        # Each time that the tile fills, the share of a random row that still enters it falls.
        sorts = 1 + -(-_log(first.span / how.tile) // _log(how.tile / kept))
        work = sorts * (network + 20 * STREAMED) + batches * STREAMED * 20
        cycles = kernel(threads, work, batches * 2 * LATENCY_CYCLES, read)
    else:
        size = read + rows * first.total * item_bytes
        cycles = kernel(threads, network + 40 * how.items, 2 * LATENCY_CYCLES, size)
    for runs, longer in pairwise(levels):
        size, steps = rows * (runs.total + longer.total) * item_bytes, _log(runs.each) + 1
        if how.ways == 2:
            threads = rows * longer.count * -(-longer.each // how.tile) * how.team
            work = how.items * (merging(in_tile) + 30)
            cycles += LAUNCH_CYCLES + steps * LATENCY_CYCLES
            cycles += kernel(threads, work, 3 * LATENCY_CYCLES, size)
        else:
            work = steps * min(how.ways, runs.count) * (8 + 2 * words)
            cycles += kernel(rows * runs.total, work, steps * _CACHED_CYCLES, size)
    return cycles


def _log(number: float) -> int:
    return max(1, int(number)).bit_length() - 1
