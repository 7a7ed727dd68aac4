"""The order in which a K loop walks a convolution's taps and channels.

As written, a tap reads every channel before the next tap reads nearly the same pixels. If the cache
cannot hold those that long, each tile of channels may go through all the taps instead.
"""

from math import prod

from autosched.rules.draft import Draft
from autosched.rules.estimate import streaming_cycles
from autosched.rules.tiles import Tiling
from autosched.tir import dtypes

_ALL_HIT, _ALL_MISS = 0.65, 1.25
"""The size of one tap's pixels over that of L2, up to which the next tap finds all of them there,
and from which it finds none."""
_EXPOSED = 0.4
"""The share of main memory's time that does not hide behind a block's other work."""


def order_taps(draft: Draft, tiling: Tiling) -> None:
    contraction = tiling.fusion.contraction
    if not draft.hardware.is_gpu or len(contraction.depth) < 2 or tiling.fusion.sparsity:
        return
    *window, channels = (draft.stage.axes[n].extent for n in contraction.depth)
    if not (again := _bytes_from_memory_again(draft, tiling, channels)):
        return
    chunks, rest = divmod(channels, tiling.step_loop.extent * tiling.intrinsic.shape[2])
    is_whole = not rest and tiling.iterations == tiling.depth_loop.extent == prod(window) * chunks
    may_reorder = not (contraction.scale_period or draft.context.prologue)
    may_reorder &= draft.context.program.is_fixed(draft.stage, contraction.depth)
    if is_whole and may_reorder and chunks > 1 and draft.choose("taps_inside", [False, True]):
        tap, chunk = draft.split(tiling.depth_loop, chunks)
        draft.reorder(chunk, tap)
        tiling.depth_loop = draft.fuse(chunk, tap)
    else:
        draft.usage.side_cycles += _EXPOSED * streaming_cycles(again, draft.hardware)


def _bytes_from_memory_again(draft: Draft, tiling: Tiling, channels: int) -> float:
    contraction, hardware, held, again = tiling.fusion.contraction, draft.hardware, 0.0, 0.0
    for n, factor in enumerate((contraction.a, contraction.b)):
        if not factor.compact:
            size, rows = dtypes.size(factor.dtype), contraction.batches * contraction.shape[n]
            together = hardware.cores / tiling.tiles[1 - n] / tiling.cluster_parts
            held += min(rows, together * tiling.shape[n]) * channels * size
            again += rows * contraction.shape[2] * (size - factor.bytes_each)
    missed = (held / hardware.cache_bytes - _ALL_HIT) / (_ALL_MISS - _ALL_HIT)
    return again * min(1, max(0, missed))
