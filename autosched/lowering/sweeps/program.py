"""Reading a sweep back out of its loop nest."""

from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis.stage import simultaneous_stores
from autosched.errors import ScheduleError
from autosched.lowering.tile_ir.blocks import peel_loops
from autosched.steps import marks
from autosched.steps.patches import Formula, Sharing
from autosched.tir import ir


@dataclass(frozen=True)
class SweepProgram:
    sharing: Sharing
    block: Var
    blocks: int
    teams: list[Var]
    patch: list[Var]
    column: Var
    columns: int
    formulas: list[Formula]
    """In terms of their blocks' axes."""
    axes: dict[Var, ir.Expr]
    """Those axes, in terms of the variables above."""
    private: set[ir.Buffer]
    """The results that nothing outside needs."""
    rows: list[tuple[ir.Expr, int]]
    """For each group, where the team's patch starts, and how many there are."""
    row_axes: dict[str, list[Var]]
    """Each formula's axis for each group."""
    rounds: dict[Var, int]
    """The loop in which a team takes several patches, if there is one."""
    loads_early: bool
    """Whether a later pass's loads are in flight while the first one's totals meet."""


def read_sweep(nest: ir.Stmt) -> SweepProgram:
    scope, notes = nest.block, nest.block.annotations
    around, body = peel_loops(scope.body)
    rounds = {x.loop_var: int(x.extent) for x in around if x.loop_var.name == "round"}
    loops = tuple(loop for loop in around if loop.loop_var not in rounds)
    outer = sum(loop.loop_var.name in ("block", "team") for loop in loops)
    stages = [(loops[outer:], body)] if isinstance(body, s_tir.SBlockRealize) else []
    stages = stages or [peel_loops(each) for each in tirx.stmt_list(body)]
    patch = [loop for loop in stages[0][0] if loop.loop_var.name == "row"]
    shared = [*(loop.loop_var for loop in patch), Var("column", "int32")]
    axes: dict[Var, ir.Expr] = {}
    formulas, columns, row_axes = [], 1, {}
    for inner, realize in stages:
        is_whole = outer > 1 and isinstance(realize, s_tir.SBlockRealize)
        stores = simultaneous_stores(realize.block.body, any_size=True) if is_whole else None
        if stores is None or len(inner) - len(patch) not in (0, 1, 2):
            raise ScheduleError(f"Block {scope.name_hint} is marked as a sweep, but is not one.")
        block, wide = realize.block, len(inner) > len(patch)
        segment = int(block.annotations.get(marks.SEGMENT, 1))
        along = [shared[-1] // segment, shared[-1] % segment] if segment > 1 else shared[-1:]
        counters = (loop.loop_var for loop in inner)
        renamed = dict(zip(counters, [*shared[:-1], *along], strict=False))
        values = ir.substitute(list(realize.iter_values), renamed)
        axes |= dict(zip((axis.var for axis in block.iter_vars), values, strict=True))
        row_axes[block.name_hint] = [axis.var for axis in block.iter_vars][: len(patch)]
        columns = ir.extent_of(inner[-1].extent) if wide and segment == 1 else columns
        inits = simultaneous_stores(block.init, any_size=True) if block.init is not None else None
        reduces = wide and block.iter_vars[-1].iter_type == tirx.IterVar.CommReduce
        valid = ir.substitute(realize.predicate, renamed)
        starts = tuple(init.value for init in inits or [])
        kind = wide, reduces, valid, segment, marks.CROSSES in block.annotations
        formulas.append(Formula(block.name_hint, tuple(stores), starts, *kind))
    first = dict.fromkeys(shared, 0)
    rows = [
        (ir.substitute(axes[x.var], first), ir.extent_of(x.dom.extent)) for x in block.iter_vars
    ]
    sharing = Sharing(
        patch=[int(loop.extent) for loop in patch],
        teams=[int(loop.extent) for loop in loops[1:outer]],
        across=int(notes[marks.ACROSS]),
        cluster=int(notes[marks.CLUSTER]),
        width=int(notes[marks.VECTOR]),
        passes=int(notes[marks.UNROLL]),
        columns_first=bool(int(notes[marks.COLUMNS_FIRST])),
        staged=bool(int(notes[marks.STAGED])),
    )
    return SweepProgram(
        sharing,
        loops[0].loop_var,
        ir.extent_of(loops[0].extent),
        [loop.loop_var for loop in loops[1:outer]],
        shared[:-1],
        shared[-1],
        columns,
        formulas,
        axes,
        set(scope.alloc_buffers),
        rows[: len(patch)],
        row_axes,
        rounds,
        bool(int(notes.get(marks.PREFETCH, 0))),
    )


def levels_of(formulas: list[Formula]) -> list[int]:
    """How many passes must be over before each can run."""
    ready: dict[ir.Buffer, int] = {}
    levels = []
    for formula in formulas:
        loads = ir.loads([[store.value for store in formula.stores], list(formula.inits)])
        levels.append(max((ready.get(load.source, 0) for load in loads), default=0))
        ready |= {store.buffer: levels[-1] + formula.reduces_rows for store in formula.stores}
    return levels
