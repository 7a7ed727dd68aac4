"""The arguments of the step `sweep`, for the rules that record one."""

from dataclasses import asdict
from typing import Any

from autosched.analysis.sweep import Sweep
from autosched.rules.draft import Draft, powers_up_to
from autosched.rules.vector_sweeps import MOST_PATCHES
from autosched.steps.patches import Sharing


def sweep_arguments(
    sweep: Sweep, rows: list[list[int]], columns: list[int], sharing: Sharing
) -> dict[str, Any]:
    return {
        "axes": [list(member.places) for member in sweep.members[1:]],
        "rows": rows,
        "columns": columns,
        "sharing": asdict(sharing),
        **({"split": list(sweep.split)} if sweep.split else {}),
    }


def finishing(draft: Draft, groups: int, rows: int, parts: int) -> Sharing:
    """For adding up each row's partial results. They are few, so this is not worth a search."""
    if not draft.hardware.is_gpu:
        return Sharing([1] * groups, [min(rows, MOST_PATCHES)], columns_first=False)
    warp = draft.hardware.lanes
    teams = powers_up_to(min(rows, warp))[-1]
    across = max(warp // teams, powers_up_to(min(parts, 256 // teams))[-1])
    passes = min(8, -(-parts // across))
    return Sharing([1] * groups, [teams], across, passes=passes, columns_first=False)
