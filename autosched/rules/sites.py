"""Dividing a program into parts that are scheduled, and can be searched, apart from each other."""

from autosched.analysis import Program
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.draft import Site


def find_parts(
    program: Program, handles: dict[str, str], hardware: Hardware, intrinsics: tuple[Intrinsic, ...]
) -> list[list[Site]]:
    """A part is a stage and those that may be fused with it, in order. No draft absorbs a stage
    of another part."""
    parts, taken = [], set()
    for stage in program.stages:
        if stage.irregular or stage in taken:
            continue
        epilogue = program.epilogue(stage) if program.contraction(stage) else []
        taken.update(epilogue)
        by_handle = {handles[each.name]: each for each in epilogue}
        first = Site(program, stage, handles[stage.name], by_handle, hardware, intrinsics)
        rest = (Site(program, s, h, {}, hardware, intrinsics) for h, s in by_handle.items())
        parts.append([first, *rest])
    return parts
