"""Split-K whose parts are the blocks of a cluster, which add their sums up in the same kernel."""

from math import prod

from autosched.analysis.fusion import Fusion
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.roles import roles_on
from autosched.layout import Layout
from autosched.rules.draft import Draft
from autosched.rules.estimate import LATENCY_CYCLES
from autosched.rules.tiles import Tiling
from autosched.tir import dtypes

_SIZES = (2, 3, 4, 8)
_USABLE_SHARE = 0.91
"""A cluster lies within one group of cores, and only pairs fill each of those."""
_BYTES_A_CYCLE = 16
"""That a block reads from others."""
_CAUTION = 1.04
"""The prior has seen no such kernel, so a near tie goes to one that it has."""


def choose_cluster_k(draft: Draft, fusion: Fusion, intrinsic: Intrinsic, parts: int) -> bool:
    context = draft.context
    is_held = isinstance(intrinsic.c.fragment, Layout) and not intrinsic.memory
    if parts not in _SIZES or fusion.sparsity or not is_held or dtypes.size(intrinsic.c.dtype) < 4:
        return False

    def is_possible() -> bool:
        reduced = (n for n, axis in enumerate(draft.stage.axes) if axis.reduction)
        has_clusters = roles_on(draft.hardware, context.intrinsics) is not None
        return has_clusters and context.program.is_fixed(draft.stage, reduced)

    return context.remembered("cluster_k", is_possible) and draft.choose("cluster_k", [False, True])


def usable_cores(tiling: Tiling, hardware: Hardware) -> int:
    if (size := tiling.cluster_parts) <= 2:
        return hardware.cores
    return max(1, int(hardware.cores * _USABLE_SHARE) // size) * size


def passed_bytes(tiling: Tiling) -> int:
    """Of one block's sums, if it passes them to another."""
    sums = len(tiling.fusion.contractions) * prod(tiling.shape)
    return sums * dtypes.size(tiling.intrinsic.c.dtype) if tiling.cluster_parts > 1 else 0


def tally_cluster_k(draft: Draft, tiling: Tiling) -> None:
    """Once the block's resources are settled. Nothing overlaps the barriers and the gathering."""
    usage, hardware = draft.usage, draft.hardware
    gathering = (tiling.cluster_parts - 1) * passed_bytes(tiling) / _BYTES_A_CYCLE
    usage.waits += 1 + gathering / LATENCY_CYCLES
    usage.stored_bytes /= tiling.cluster_parts
    waves, plain_waves = (
        -(-usage.blocks // (cores * usage.resident(hardware)))
        for cores in (usable_cores(tiling, hardware), hardware.cores)
    )
    usage.slowdown *= _CAUTION * waves / plain_waves
