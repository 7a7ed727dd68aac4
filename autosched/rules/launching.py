"""The rule that lets a kernel start while the one before it ends."""

from dataclasses import dataclass
from math import prod

from autosched.layout.banks import LINE_BYTES
from autosched.rules.draft import Draft
from autosched.rules.protocol import Declined
from autosched.rules.streaming import streamed_arguments, tally_streaming, weights_of
from autosched.steps import marks
from autosched.tir import ir

_CACHE_SHARE = 10
"""Prefetches take one part in so many of the cache. A quarter slowed the kernels before them."""
_SCALE_SHARE = 16
"""Scales and zero points are at most one part in so many of a product's weights."""


@dataclass(frozen=True)
class DependentLaunch:
    """A kernel that is timed alone shows nothing of the gain, so the search does not try both.
    Comes last, since what a kernel prefetches depends on how its blocks walk their weights."""

    def apply(self, draft: Draft) -> Declined | None:
        if marks.DEPENDENT_FEATURE not in draft.hardware.features:
            return Declined("the target has no programmatic dependent launch")
        tally_streaming(draft)
        if not draft.unless_pinned("dependent_launch"):
            return Declined("it is switched off")
        streamed = streamed_arguments(draft.context)
        sizes = {n: ir.bytes_of(buffer) for n, buffer in streamed.items()}
        room, total = draft.hardware.cache_bytes / _CACHE_SHARE, max(1, sum(sizes.values()))
        # Scales come whole and first: a load of one would queue behind all the weights in flight.
        scales = [n for n in sizes if sizes[n] <= min(total / _SCALE_SHARE, room / len(sizes))]
        shares = dict.fromkeys(scales, 1.0)
        shares |= {n: min(1, room / total) for n in sizes if n not in shares}
        heads = [[n, *_heads(draft, streamed[n], share)] for n, share in shares.items()]
        draft.steps.append(["launch_early", heads])
        return None

    apply_irregular = apply


def _heads(draft: Draft, buffer: ir.Buffer, share: float) -> tuple[int, int]:
    """Into how many equal pieces the blocks cut it, and the bytes of each that they read first.
    Blocks that do not all run at once go through it from its start."""
    usage, tiling, pieces = draft.usage, draft.tiling, 1
    if share < 1 and usage.blocks <= draft.hardware.cores * usage.resident(draft.hardware):
        if tiling is not None:
            along_depth = weights_of(tiling).factor.depth_major
            pieces = prod(ir.shape_of(buffer)[:-1]) if along_depth else 1
            pieces *= tiling.parts * tiling.cluster_parts
        elif draft.context.chain:
            pieces = usage.blocks
    return pieces, int(ir.bytes_of(buffer) * share) // pieces // LINE_BYTES * LINE_BYTES
