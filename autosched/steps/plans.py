"""What the rewrites of recurrences share: plans as annotations, and a place in the function."""

from dataclasses import asdict, fields
from typing import Any

from autosched.analysis import Stage
from autosched.steps import marks
from autosched.steps.editing import Edit
from autosched.tir import ir


def plan_notes(kind: str, plan: Any) -> dict[str, Any]:
    values = {name: x if isinstance(x, str) else int(x) for name, x in asdict(plan).items()}
    return {marks.TILES: kind} | {marks.PREFIX + name: x for name, x in values.items()}


def read_plan(plan: Any, block: Any) -> Any:
    """`plan` is its class."""
    notes = [(each, block.annotations[marks.PREFIX + each.name]) for each in fields(plan)]
    return plan(**{x.name: str(note) if x.type is str else int(note) for x, note in notes})


def replace_stages(edit: Edit, stages: list[Stage], nests: list[ir.Stmt]) -> None:
    """The nests take the first one's place, and buffers that only passed between them go."""
    gone = {buffer for stage in stages for buffer in stage.writes} - ir.variables(nests)
    edit.allocated = [
        x for x in edit.allocated if x not in gone or edit.program.is_seen_outside(x, stages)
    ]
    for stage in stages:
        edit.replace(stage, nests if stage is stages[0] else [])
