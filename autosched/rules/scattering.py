"""The rule for scatters whose updates may collide."""

from dataclasses import asdict, dataclass, replace
from math import prod

from autosched.analysis import scatters
from autosched.hardware import Hardware
from autosched.layout.banks import SECTOR_BYTES
from autosched.rules.draft import Draft
from autosched.rules.estimate import LATENCY_CYCLES, LAUNCH_CYCLES, streaming_cycles
from autosched.rules.protocol import Declined
from autosched.rules.selecting import SortProblem, choose_sorting, sorting_cycles, take_group
from autosched.steps.indexed import (
    ATOMIC,
    FIXED_POINT,
    IN_ORDER,
    SCATTER,
    SORTED,
    Scattering,
    methods_for,
)
from autosched.steps.passes import atomic_threads, chunk_levels, has_few_updates
from autosched.tir import dtypes, ir

_MOST_IN_ORDER = 256
"""Updates that one thread may apply one after another."""
_SECTORS_A_CYCLE = 0.3
"""That atomics can update in the cache, for each core."""
_SAME_PLACE_CYCLES = 4
"""Between two atomics on one sector."""


@dataclass(frozen=True)
class Scatter:
    """Combine the updates by atomics, or sort them by their row and let each row fold its own."""

    def apply(self, draft: Draft) -> Declined | None:
        group = draft.context.indexed
        if draft.steps or group is None or group.indexed.sort:
            return Declined("not a scatter on an NVIDIA GPU, or the first stage that feeds one")
        moving = [each for each in group.indexed.scatters if not each.is_fill]
        filled = {each.buffer for each in group.indexed.scatters if each.is_fill}
        main = max(moving, key=lambda each: each.iterations)
        how = _choose_threads(draft, main, moving, draft.choose("method", _methods(draft, moving)))
        decided, hardware = asdict(how), draft.hardware
        cycles = sum(_cycles(each, each.buffer in filled, how, hardware) for each in moving)
        if how.method == SORTED:
            problem = SortProblem(1, main.updates, main.updates, main.rows.bit_length())
            decided |= asdict(sorting := choose_sorting(draft, problem))
            cycles += len(moving) * sorting_cycles(problem, sorting, hardware)
        take_group(draft, group, SCATTER, decided, cycles)
        draft.usage.nondeterministic = how.method == ATOMIC and any(x.is_float_sum for x in moving)
        return None

    apply_irregular = apply


def _methods(draft: Draft, moving: list[scatters.Scatter]) -> list[str]:
    methods = set.intersection(*map(methods_for, moving))
    if not any(each.is_float_sum for each in moving):
        methods.discard(FIXED_POINT)
    elif not draft.allowed.nondeterministic:
        methods.discard(ATOMIC)
    if any(each.most_hits > _MOST_IN_ORDER for each in moving):
        methods.discard(IN_ORDER)
    return sorted(methods)


def _choose_threads(
    draft: Draft, main: scatters.Scatter, moving: list[scatters.Scatter], method: str
) -> Scattering:
    hardware, side_by_side = draft.hardware, main.shape[-1] if main.trailing else 1
    longest = 2 * hardware.vector_bytes // dtypes.size(main.dtype)
    runs = [n for n in (1, 2, 4, 8) if side_by_side % n == 0 and n <= longest]
    how = Scattering(method, run=draft.choose("run", runs, [4]))
    if method == IN_ORDER:
        return how
    batches = [n for n in (1, 2, 4, 8) if n * how.run <= 32 and (n == 1 or not main.overwrites)]
    how = replace(how, batch=draft.choose("batch", batches, [4]))
    if method == SORTED:
        return how
    room = max(each.size * _total_bytes(each, method) for each in moving)
    if room <= hardware.tile_bytes and main.iterations >= 4 * main.size:
        how = replace(how, private=draft.choose("private", [False, True]))
    # A thread must see a row several times to hold it back.
    most = max(1, main.iterations // (how.run * how.batch * hardware.cores * 256))
    least = min(most, max(1, 16 // how.batch))
    turns = [n for n in (1 << bit for bit in range(13)) if least / 2 < n <= most]
    return replace(how, turns=draft.choose("turns", turns))


def _total_bytes(scatter: scatters.Scatter, method: str) -> int:
    is_fixed = method == FIXED_POINT and scatter.is_float_sum
    return 8 if is_fixed else max(4, dtypes.size(scatter.dtype))


def _cycles(
    scatter: scatters.Scatter, is_filled: bool, how: Scattering, hardware: Hardware
) -> float:
    """But for its sort."""
    element, threads = dtypes.size(scatter.dtype), hardware.cores * hardware.threads_per_core / 2
    loads = ir.loads([scatter.guard, scatter.term, *scatter.indices])
    read = sum(min(ir.bytes_of(x), scatter.iterations * 8) for x in {y.source for y in loads})
    side_by_side = prod(scatter.shape[number] for number in scatter.trailing)
    touched = min(scatter.size, scatter.iterations)

    def kernel(size: float, *others: float) -> float:
        *lesser, most = sorted((streaming_cycles(size, hardware), *others))
        return LAUNCH_CYCLES + most + sum(lesser) / 4

    def sectors(size: int) -> float:
        """That its updates touch, one by one."""
        return scatter.iterations * max(1 / side_by_side, size / SECTOR_BYTES)

    def waiting(busy: float, trips: float) -> float:
        return max(1, busy / threads) * trips * LATENCY_CYCLES

    fill = kernel(scatter.size * element) * is_filled
    scattered = sectors(element) / _SECTORS_A_CYCLE / hardware.cores
    if how.method == IN_ORDER:
        busy = scatter.iterations / scatter.most_hits / how.run
        size = read + 2 * touched * element
        return fill + kernel(size, waiting(busy, 2 * scatter.most_hits), 2 * scattered)
    if how.method == SORTED:
        is_sparse = has_few_updates(scatter.updates, scatter.rows, is_filled)
        owners = scatter.updates if is_sparse else scatter.rows
        batches = -(-1.5 * scatter.updates / owners // how.batch)
        trips = 1 + 2 * min(batches, 64 / how.batch) + (how.batch - 1) / 4
        size = read + (scatter.size if is_filled and not is_sparse else 2 * touched) * element
        search = kernel(owners * 4, waiting(owners, scatter.updates.bit_length() / 3))
        chunks = LAUNCH_CYCLES * chunk_levels(scatter.updates) * bool(scatter.kind)
        busy = owners * scatter.width / how.run
        return (
            fill * is_sparse + search + chunks + kernel(size, waiting(busy, trips), scattered / 2)
        )

    def atomics(total: int) -> float:
        busy = scatter.iterations / (how.run * how.batch * how.turns)
        blocks = -(-busy // atomic_threads(how))
        idle = -(-blocks // hardware.cores) * hardware.cores / blocks
        is_vector = total == 4 and how.run >= 4 and how.method == ATOMIC and scatter.is_float_sum
        sent = sectors(total) * (how.run / (4 if is_vector else 1)) ** 0.5
        hits = scatter.iterations * SECTOR_BYTES / total / scatter.size / min(8, side_by_side)
        own = scatter.iterations / hardware.cores * (0.4 + 0.4 / how.run) * idle / 4
        if how.private:
            sent, hits = blocks * scatter.size * total / SECTOR_BYTES, blocks
            own += scatter.iterations * total / 64 / hardware.cores * idle
            own += -(-blocks // hardware.cores) * (scatter.size / 16 + 2 * LATENCY_CYCLES)
        queues = sent / _SECTORS_A_CYCLE / hardware.cores, hits * _SAME_PLACE_CYCLES
        return kernel(read + touched * total, waiting(busy, 1.5 * how.turns), own, *queues)

    total = _total_bytes(scatter, how.method)
    if total == element:
        return fill + atomics(total)
    totals = [4, 8] if total == 8 else [4]
    finish = kernel(scatter.size * (sum(totals) + 2 * element))
    return finish + sum(kernel(scatter.size * each) + atomics(each) for each in totals)
