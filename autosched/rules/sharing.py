"""The rule for nests that no other understands."""

from dataclasses import dataclass
from math import prod

from autosched.rules.draft import Draft
from autosched.rules.protocol import Declined


@dataclass(frozen=True)
class ShareLoops:
    """Share out the loops that are provably independent, and leave the rest as written."""

    def apply(self, draft: Draft) -> Declined | None:
        if not draft.stage.in_place:
            return Declined("other rules can transform its loops")
        return self.apply_irregular(draft)

    def apply_irregular(self, draft: Draft) -> Declined | None:
        if draft.steps:
            return Declined("it is scheduled already")
        loops, obstacle = draft.context.independence
        if not loops:
            return Declined(obstacle)
        shared = list(loops)[
            : draft.choose("parallel_loops", range(1, len(loops) + 1), [len(loops)])
        ]
        count, hardware, threads = prod(loops[n] for n in shared), draft.hardware, 0
        if hardware.is_gpu:
            # Less than a warp pays only while it brings idle cores to work.
            least = min(hardware.lanes, count // hardware.cores)
            sizes = [n for n in (1, 8, 32, 64, 128, 256) if least <= n < 2 * count]
            threads = draft.choose("threads", sizes, sizes[-3:])
        draft.rewrite(["share_loops", draft.block, {"loops": shared, "threads": threads}], [])
        draft.usage.math_cycles = prod(loops.values()) * max(1, len(draft.stage.reads))
        draft.distribute(
            -(-count // threads) if threads else min(count, hardware.cores), threads or 1
        )
        return None
