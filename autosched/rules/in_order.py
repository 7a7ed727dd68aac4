"""The loops that carry a value, and why some of them take their steps in order."""

from collections.abc import Sequence
from math import prod

from tvm import tirx

from autosched.analysis import Program, Stage
from autosched.analysis.independence import find_independence
from autosched.analysis.recurrence import Recurrence
from autosched.analysis.scan import find_folds, is_scan
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.chunking import chunkable
from autosched.tir import ir


def carrying_stages(
    program: Program, hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> dict[Stage, str | None]:
    """Each with the reason, or with None if threads can share its steps or have rows enough."""
    found: dict[Stage, str | None] = {}
    for stage, nest in zip(program.stages, program.nests, strict=True):
        if (recurrence := program.recurrence(stage)) is not None:
            why = _obstacle(recurrence, hardware, intrinsics)
            found[stage] = why and f"loop {recurrence.step.var.name} runs in order: {why}"
        elif stage.name and (buffer := _read_elsewhere(nest)) and find_independence(nest).loops:
            found[stage] = (
                f"its steps run in order: they read earlier elements of {buffer}, but are no scan"
            )
    return found


def _obstacle(found: Recurrence, hardware: Hardware, intrinsics: Sequence[Intrinsic]) -> str | None:
    if found.sums:
        chunks = chunkable(found, hardware, intrinsics)
        return chunks if isinstance(chunks, str) else None
    if not is_scan(found):
        return "its results are not one for each of its rows"
    if isinstance(folds := find_folds(found), str):
        return folds
    rows = prod(axis.extent for axis in found.axes)
    if not hardware.is_gpu and rows < hardware.cores:
        return f"a CPU gives each row one core, and it has {rows} for {hardware.cores}"
    return None


def _read_elsewhere(nest: ir.Stmt) -> str | None:
    """A buffer that a statement loads at another place than it stores to."""
    for store in ir.find(nest, tirx.BufferStore):
        own = (load for load in ir.loads(store.value) if load.source.same_as(store.buffer))
        if any(not ir.same(load.indices, store.indices) for load in own):
            return str(store.buffer.name)
    return None
