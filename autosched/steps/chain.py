"""The rewrite that tiles a chain of contractions, for one kernel.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from typing import Any

from tvm import s_tir

from autosched.analysis import Program, Stage
from autosched.analysis.chain import Chain, find_chain
from autosched.analysis.merging import merged
from autosched.analysis.sharing import with_heads_as_rows
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.chain_parts import Parts
from autosched.steps.chain_plan import ChainPlan
from autosched.steps.chain_tiles import ChainTiles
from autosched.steps.editing import Edit, scope, whole_region
from autosched.tir import ir


def fuse_chain(edit: Edit, name: str, others: Sequence[str], **how: Any) -> dict[str, str]:
    """`name` is the second contraction, and `how` a `ChainPlan`. The workspace gains any partial
    results and counter."""
    program, plan = edit.program, ChainPlan(**how)
    among = set(map(program.stage, [name, *others]))
    chain, *partners = (_chain_ending(program, x, among, plan) for x in (name, *plan.partners))
    if partners:
        chain = _with_partners(program, chain, partners, plan)
    if set(chain.stages) != among or len(chain.firsts) != len(plan.depths):
        raise ScheduleError(f"the chain of block {name} has other stages than the given ones")
    if min(plan.groups, plan.repeats, plan.keys, plan.parts, plan.band) < 1:
        raise ScheduleError("a chain's tiles cannot be empty")
    if plan.on_cpu and (plan.parts > 1 or plan.on_demand):
        raise ScheduleError("on a CPU, a chain's keys are not split and its tiles are not drawn")
    if plan.on_cpu and plan.further_depths:
        raise ScheduleError("on a CPU, a chain has one first product")
    if plan.on_cpu and (plan.halves or plan.values_in_keys):
        raise ScheduleError("on a CPU, a chain's values have a tile of their own, for one group")
    if plan.heads:
        if plan.heads < 0 or (shared := with_heads_as_rows(chain, plan.heads)) is None:
            raise ScheduleError(f"the keys of block {name} are not shared by {plan.heads} heads")
        chain = shared
    axes = chain.column, *(x.column for x in chain.partners), *(x.depth for x in chain.firsts)
    lengths = plan.columns, *plan.further_columns, *plan.depths
    if any(n < axis.extent for n, axis in zip(lengths, axes, strict=True)):
        raise ScheduleError("a chain's tiles must cover its depth and its columns")
    inner = {x for stage in chain.stages for x in stage.writes} - set(chain.results)
    edit.allocated = [buffer for buffer in edit.allocated if buffer not in inner]
    parts = Parts(chain, plan.parts, plan.columns) if plan.parts > 1 else None
    made = {"chain": edit.new_name(f"{name}_chain")}
    tiling = ChainTiles(edit, chain, plan)
    nests = [scope(made["chain"], tiling.nest(parts), [], {marks.TILES: 1})]
    if parts:
        made["finish"] = edit.new_name(f"{name}_finish")
        edit.allocated.append(parts.buffer)
        nests.append(parts.finish(made["finish"]))
    if plan.on_demand:
        edit.allocated.append(counter := ir.new_buffer(f"{name}_counter", [1], "int32"))
        writes = [*nests[0].block.writes, whole_region(counter)]
        nests[0] = s_tir.SBlockRealize([], True, ir.with_fields(nests[0].block, writes=writes))
    if sums := tiling.shared_sums:
        made |= {role: edit.new_name(f"{name}_{role}") for role in ("clear", "finish")}
        edit.allocated.append(sums.buffer)
        nests = [sums.clear(made["clear"]), *nests, sums.finish(made["finish"])]
    for stage in chain.stages:
        edit.replace(stage, nests if stage is (chain.place or chain.stages[-1]) else [])
    return made


def _chain_ending(program: Program, name: str, among: set[Stage], plan: ChainPlan) -> Chain:
    chain = find_chain(program, program.stage(name), among, len(plan.depths))
    if not isinstance(chain, Chain):
        raise ScheduleError(f"block {name} ends no chain: {chain}")
    return chain


def _with_partners(program: Program, main: Chain, others: list[Chain], plan: ChainPlan) -> Chain:
    if plan.on_cpu or plan.parts > 1 or plan.heads or plan.halves or plan.height < 1:
        raise ScheduleError(
            "a chain with partners is a GPU's, with all keys and columns in a block"
        )
    if (chain := merged(program, main, others)) is None:
        raise ScheduleError(f"the given chains cannot share the kernel of block {main.second.name}")
    return chain
