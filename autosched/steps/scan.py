"""The rewrite that gives a scan, with the stages after it, one plain form and a share of threads.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.analysis.followers import with_followers
from autosched.analysis.recurrence import Output, Recurrence, When, choice
from autosched.analysis.scan import Fold, find_folds, is_scan
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import Edit, loop, scope, whole_region
from autosched.steps.plans import plan_notes, replace_stages
from autosched.tir import dtypes, ir

_MOST_POINTS = 1024


@dataclass(frozen=True)
class ScanPlan:
    """A team of threads takes a patch of rows, a tile of steps at a time."""

    patch: int
    """Neighbouring rows in one thread."""
    teams: int = 0
    """In a block; 0 on a CPU, where a patch is a task."""
    across: int = 1
    """Threads in a team."""
    width: int = 1
    passes: int = 1
    """In a tile, a thread has `passes` runs of `width` steps."""
    steps_first: bool = False
    """Whether neighbouring threads belong to one team."""
    look_back: bool = False
    """Whether each tile has a block of its own, which takes its state from what others post."""
    resident: int = 1
    """Blocks that must fit on a core, which caps their registers."""

    @property
    def tile(self) -> int:
        return self.across * self.passes * self.width

    def patches(self, rows: Sequence[int]) -> list[int]:
        """Along each axis of the rows."""
        return [*rows[:-1], -(-rows[-1] // self.patch)] if rows else []

    def levels(self, steps: int) -> list[int]:
        """The totals that a team posts: of each tile, of each `across` tiles, and so on."""
        counts = [-(-steps // self.tile)]
        while counts[-1] > self.across:
            counts.append(-(-counts[-1] // self.across))
        return counts


def words_of(folds: Sequence[Fold]) -> int:
    """Of 32 bits, in a row's total."""
    parts = (part for fold in folds for part in fold.step if part is not None)
    return sum(-(-dtypes.size(ir.dtype_of(part)) // 4) for part in parts)


def scan(
    edit: Edit, name: str, followers: Sequence[str], *, order: Sequence[int], **how: Any
) -> None:
    """`order` lists the axes of the rows, outermost first, and `how` is a `ScanPlan`."""
    plan, stages = ScanPlan(**how), [edit.program.stage(x) for x in (name, *followers)]
    found = with_followers(edit.program, stages[0], stages[1:])
    if found is None or not is_scan(found) or sorted(order) != list(range(len(found.axes))):
        raise ScheduleError(f"block {name} is no scan with the given axes and followers")
    counts = plan.patch, plan.across, plan.width, plan.passes
    if min(counts) < 1 or plan.teams < 0 or prod(counts) > _MOST_POINTS * plan.across:
        raise ScheduleError("a thread's share of a scan is empty, or far too large")
    folds = find_folds(found) if plan.across > 1 else []
    if isinstance(folds, str) or (plan.look_back and not folds):
        raise ScheduleError(f"the steps of block {name} must be taken in order")
    rows = [found.axes[n] for n in order]
    nest = (
        _on_threads(edit, name, found, rows, plan)
        if plan.teams
        else _on_cores(name, found, rows, plan)
    )
    if plan.look_back:
        teams = -(-prod(plan.patches([x.extent for x in rows])) // plan.teams) * plan.teams
        # The lowering may count the first element as a step.
        size = teams * sum(plan.levels(found.step.extent + 1)) * plan.patch * words_of(folds)
        edit.allocated.append(board := ir.new_buffer(f"{name}_totals", [size], "uint64"))
        writes = [*nest.block.writes, whole_region(board)]
        nest = s_tir.SBlockRealize([], True, ir.with_fields(nest.block, writes=writes))
    replace_stages(edit, stages, [nest])


def _on_threads(
    edit: Edit, name: str, found: Recurrence, rows: list[Axis], plan: ScanPlan
) -> ir.Stmt:
    """Plain loops cannot say how threads pass values on, so the plan goes beside them."""
    cells = _cells(found, 1)
    first, every, last = _statements(found, cells, 0)
    body = ir.sequence([first, loop(found.step.var, found.step.extent, every), last])
    nest = scope(edit.new_name(f"{name}_row"), body, list(cells.values()), {})
    for axis in reversed(rows):
        nest = loop(axis.var, axis.extent, nest)
    return scope(name, nest, [], plan_notes(marks.SCAN, plan))


def _on_cores(name: str, found: Recurrence, rows: list[Axis], plan: ScanPlan) -> ir.Stmt:
    """A patch's rows advance together, which makes vectors of them and hides a step's latency."""
    counts, cells = plan.patches([axis.extent for axis in rows]), _cells(found, plan.patch)
    task = Var("task", ir.index_type(prod(counts) * plan.patch))
    places = unfuse(task, [x._replace(extent=n) for x, n in zip(rows, counts, strict=True)])

    def each_row(part: int) -> ir.Stmt:
        row = Var("row", ir.dtype_of(task))
        body = _statements(found, cells, row)[part]
        if not rows:
            return ir.substitute(body, {row: 0})
        var, extent, _ = rows[-1]
        body = ir.substitute(body, places | {var: places[var] * plan.patch + row})
        if extent % plan.patch == 0:
            return loop(row, plan.patch, body)
        left = tirx.min(ir.cast(ir.dtype_of(row), extent) - places[var] * plan.patch, plan.patch)
        return tirx.For(row, row * 0, left, tirx.ForKind.SERIAL, body)

    steps = loop(found.step.var, found.step.extent, each_row(1))
    body = scope(name, ir.sequence([each_row(0), steps, each_row(2)]), list(cells.values()), {})
    return loop(task, prod(counts), body, "parallel")


def _cells(found: Recurrence, rows: int) -> dict[Var, ir.Buffer]:
    names = (var for state in found.states for var in (state.old, state.new))
    return {var: ir.new_buffer(var.name, [rows], ir.dtype_of(var), "local") for var in names}


def _statements(found: Recurrence, cells: dict[Var, ir.Buffer], row: ir.Expr) -> list[ir.Stmt]:
    """For one row: those before the steps, of each step, and after them."""
    held = found.substituted({var: cell[row] for var, cell in cells.items()})

    def put(var: Var, value: ir.Expr) -> ir.Stmt:
        return tirx.BufferStore(cells[var], value, [row])

    starts = [put(state.new, state.start) for state in held.states]
    step = [put(state.old, cells[state.new][row]) for state in held.states]
    step += [put(state.new, state.update) for state in held.states]
    first, every, last = (_stores(held.stored(when)) for when in When)
    last = list(ir.substitute(last, {found.step.var: found.step.extent - 1}))
    return [ir.sequence(each) for each in ([*starts, *first], [*step, *every], last)]


def _stores(outputs: list[Output]) -> list[ir.Stmt]:
    """As if all at once."""
    binds, stores = [], []
    for _, guard, store in outputs:
        value, holds = Var("value", ir.dtype_of(store.value)), Var("holds", "bool")
        put = tirx.BufferStore(store.buffer, value, store.indices)
        if ir.is_constant(guard, 1):
            binds.append(tirx.Bind(value, store.value))
            stores.append(put)
        else:
            stored = choice(holds, store.value, tirx.const(0, ir.dtype_of(value)))
            binds += [tirx.Bind(holds, guard), tirx.Bind(value, stored)]
            stores.append(tirx.IfThenElse(holds, put, None))
    return [*binds, *stores]
