"""Reductions over short segments of a row, each of which lies in a few neighbouring lanes."""

from math import prod

from tvm.ir import Var

from autosched.errors import ScheduleError
from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.row_group import RowGroup
from autosched.lowering.sweeps.traffic import Traffic
from autosched.lowering.tiles.totals import Place, Totals
from autosched.steps.patches import Formula, Sharing
from autosched.tir import ir


class Segments:
    def __init__(
        self, team: RowGroup, traffic: Traffic, sharing: Sharing, runs: dict[Var, int], step: Var
    ) -> None:
        """`runs` are the loops over the runs that a thread holds, and `step` goes along one."""
        self._team, self._traffic, self._sharing = team, traffic, sharing
        self._emitter, self._runs, self._step = team.emitter, runs, step

    def totals(self, formula: Formula) -> Totals:
        """One for each run."""
        number = self._emitter.simplify(position(self._runs))
        return Totals(formula.stores, formula.inits, number, prod(self._runs.values()), terms=1)

    def folded(
        self, totals: Totals, formula: Formula, steps: ir.Stmt, place: Place
    ) -> list[ir.Stmt]:
        """Afterwards every lane of a segment has its result."""
        distances = (1 << n for n in range(self._lanes(formula).bit_length() - 1))
        merged = ir.sequence(totals.shuffled(n, self._emitter.hardware.lanes) for n in distances)
        return [unrolled(self._runs, totals.start(place)), steps, unrolled(self._runs, merged)]

    def stored(self, formula: Formula, stores: list[ir.Stmt]) -> list[ir.Stmt]:
        """By the first lane of each segment."""
        if not stores:
            return []
        once = unrolled(self._runs, ir.substitute(ir.sequence(stores), {self._step: 0}))
        leads = self._emitter.simplify(self._team.lane % self._lanes(formula) < 1)
        return [self._emitter.when(leads, self._traffic.planned([once]))]

    def _lanes(self, formula: Formula) -> int:
        sharing = self._sharing
        lanes, rest = divmod(formula.segment, sharing.width)
        if (
            rest
            or lanes > min(sharing.across, self._emitter.hardware.lanes)
            or not sharing.columns_first
        ):
            raise ScheduleError(f"The segments of block {formula.name} do not lie in one warp.")
        return lanes
