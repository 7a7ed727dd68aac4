"""The rewrites that hand a scatter or a sort to its lowering, with the maps that feed it.

They keep the loops as written, under one block that holds the decisions. Logs name these rewrites,
so what they do for given arguments must never change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from tvm import s_tir, tirx

from autosched.analysis.indexed import can_take_in, group_of
from autosched.analysis.scatters import Scatter
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import Edit, whole_region
from autosched.tir import dtypes, ir

SCATTER, SELECT = "scatter", "select"
"""The verbs, and the kinds of tile program that they make."""
IN_ORDER, SORTED, FIXED_POINT, ATOMIC = "in_order", "sorted", "fixed_point", "atomic"


@dataclass(frozen=True)
class Sorting:
    """A team of threads sorts a tile in its registers. A longer row's tiles are then merged."""

    team: int = 32
    items: int = 4
    """In each thread."""
    parts: int = 0
    """If not 0, so many teams each stream a part of a row, and keep its best in their tile."""
    ways: int = 2
    """Runs that a pass merges into one."""

    def __post_init__(self) -> None:
        if any(x < 1 or x.bit_count() != 1 for x in (self.team, self.items, self.ways)):
            raise ScheduleError("a sort's team, items and ways must be powers of two")
        if self.team > 1024 or self.items > 32 or not 2 <= self.ways <= 32 or self.parts < 0:
            raise ScheduleError("a sort has up to 1024 threads, 32 items and 32 ways")

    @property
    def tile(self) -> int:
        return self.team * self.items


@dataclass(frozen=True)
class Scattering:
    method: str = SORTED
    run: int = 1
    """Neighbouring columns that a thread takes at once."""
    batch: int = 1
    """Updates that it loads before it applies any."""
    turns: int = 1
    """With atomics, the batches that it takes."""
    private: bool = False
    """Whether each block first combines its updates in shared memory."""

    def __post_init__(self) -> None:
        if not (1 <= self.run <= 16 and 1 <= self.batch <= 16 and self.turns >= 1):
            raise ScheduleError("a scatter's thread takes 1 to 16 columns of 1 to 16 updates")


How = TypeVar("How", Sorting, Scattering)


def methods_for(scatter: Scatter) -> set[str]:
    """For all but sums of floats, FIXED_POINT is ATOMIC."""
    if scatter.kind is None:
        return {IN_ORDER, SORTED}
    is_too_wide = scatter.is_float_sum and dtypes.size(scatter.dtype) > 4
    return {IN_ORDER, SORTED, ATOMIC} | (set() if is_too_wide else {FIXED_POINT})


def enclose(edit: Edit, verb: str, names: Sequence[str], how: Mapping[str, Any]) -> None:
    """The last of the blocks is the scatter or the sort."""
    program, given = edit.program, {f"{marks.PREFIX}{name}": x for name, x in how.items()}
    *earlier, last = stages = [program.stage(name) for name in names]
    is_legal = all(can_take_in(program, last, each) for each in earlier)
    group = group_of(program, stages) if is_legal else None
    if group is None or (group.indexed.sort is None) != (verb == SCATTER):
        raise ScheduleError(f"blocks {', '.join(names)} are no {verb} and the maps that feed it")
    decided = asdict(decisions_in(given, Sorting))
    if verb == SCATTER:
        decided |= asdict(scattering := decisions_in(given, Scattering))
        scatters = (each for each in group.indexed.scatters if not each.is_fill)
        if not all(scattering.method in methods_for(each) for each in scatters):
            raise ScheduleError(f"block {last.name} cannot use the method {scattering.method!r}")
    notes = {f"{marks.PREFIX}{name}": x for name, x in decided.items()} | {marks.TILES: verb}

    def regions(buffers: set[ir.Buffer]) -> list[Any]:
        known = (*program.func.params, *edit.allocated)
        return [whole_region(x) for x in known if x in buffers - set(group.hidden)]

    reads, writes = regions({x for each in stages for x in each.reads}), regions(set(last.writes))
    body = ir.sequence(program.nests[program.position[each]] for each in stages)
    name = edit.new_name(f"{last.name}_{verb}")
    block = s_tir.SBlock([], reads, writes, name, body, None, group.hidden, None, notes)
    edit.allocated = [each for each in edit.allocated if each not in set(group.hidden)]
    for stage in earlier:
        edit.replace(stage, [])
    edit.replace(last, [s_tir.SBlockRealize([], True, block)])


def decisions_in(notes: Mapping[str, Any], record: type[How]) -> How:
    """From a block's annotations."""
    found: dict[str, Any] = {}
    for name, default in asdict(record()).items():
        value = notes.get(f"{marks.PREFIX}{name}", default)
        found[name] = type(default)(value.value if isinstance(value, tirx.IntImm) else value)
    return record(**found)
