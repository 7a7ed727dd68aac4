"""Applying steps to a function.

A step is a JSON list: a verb, then its arguments. It refers to a block by a handle, which is the
block's number in the unscheduled function or a name that an earlier step gave, and to a loop by
its number since the last "loops" step. Verbs may be added, but never changed or removed.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import tvm
from tvm import s_tir, tirx

from autosched.errors import ScheduleError, summary
from autosched.steps import marks
from autosched.steps.chain import fuse_chain
from autosched.steps.channels import pack_channels, store_through
from autosched.steps.chunks import chunk_recurrence
from autosched.steps.editing import Edit
from autosched.steps.indexed import SCATTER, SELECT, enclose
from autosched.steps.inlining import inline_stages
from autosched.steps.joining import join_products
from autosched.steps.limits import check_padding, check_steps
from autosched.steps.pack_panels import pack_panels
from autosched.steps.phases import split_axes
from autosched.steps.products import merge_sums, recompute_picks, recompute_stages, separate_slices
from autosched.steps.prologues import join_prologue, repeat_stages
from autosched.steps.scan import scan
from autosched.steps.share_loops import share_loops
from autosched.steps.split_reductions import split_reductions
from autosched.steps.stage_contraction import stage_contraction
from autosched.steps.sweep import sweep
from autosched.steps.tvm_trace import apply_trace
from autosched.tir import ir, symbolic

Step = list[Any]
_MOST_LOOPS = 200


def block_handles(func: tirx.PrimFunc) -> dict[str, str]:
    """The handle of each block, by its name."""
    blocks = ir.find(func.body.block.body, s_tir.SBlock)
    return {block.name_hint: str(number) for number, block in enumerate(blocks)}


def parts_handle(handle: str) -> str:
    """Of the block that `split_reductions` puts before this one."""
    return f"{handle}_parts"


def turned_handle(handle: str) -> str:
    """Of the copy that `store_through` puts after this block."""
    return f"{handle}_turned"


def joined_handles(handle: str) -> list[str]:
    """Of the copies that `join_products` puts before this block."""
    return [f"{handle}_joined{n}" for n in (1, 2)]


def origin_of(handle: str) -> str:
    """The block of the unscheduled function that a rewrite made this one from."""
    return handle.partition("_")[0]


def fingerprint(steps: Sequence[Step]) -> str:
    text = json.dumps(steps, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def apply_steps(func: tirx.PrimFunc, steps: Sequence[Step]) -> s_tir.Schedule:
    return replay_steps(func, steps)[0]


def replay_steps(
    func: tirx.PrimFunc, steps: Sequence[Step]
) -> tuple[s_tir.Schedule, dict[str, str]]:
    """The schedule, and the name in it of each block that has a handle."""
    check_steps(steps)
    state = _Replay(func)
    for number, step in enumerate(steps, 1):
        verb, *arguments = step
        if verb not in VERBS:
            raise ScheduleError(f"Step {number}, {verb!r}, is unknown to this release.")
        try:
            VERBS[verb](state, *arguments)
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise ScheduleError(
                f"Step {number}, {step!s:.300}, failed: {summary(error)}"
            ) from error
    if state.prefetched is not None:
        root = state.sch.get_sblock(state.sch.mod["main"].body.block.name_hint)
        state.sch.annotate(root, marks.DEPENDENT, json.dumps(state.prefetched))
    return state.sch, state.names


class _Replay:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.names = {handle: name for name, handle in block_handles(func).items()}
        self.prefetched: list[list[int]] | None = None
        """Once a step has asked for dependent launches."""
        self._restart(func)

    def _restart(self, func: tirx.PrimFunc | Edit) -> None:
        """The schedule is made only when a primitive needs it, since rewrites come in runs."""
        self._state: tirx.PrimFunc | Edit | s_tir.Schedule = func
        self.made: dict[str, Any] = {}
        self.loop: list[Any] = []

    @property
    def func(self) -> tirx.PrimFunc:
        if isinstance(self._state, s_tir.Schedule):
            return self._state.mod["main"]
        return self._state.result() if isinstance(self._state, Edit) else self._state

    @property
    def sch(self) -> s_tir.Schedule:
        if not isinstance(self._state, s_tir.Schedule):
            # A schedule changes a shared body in place, so it gets a deep copy.
            # A function with its sizes replaced is a copy already, whose variables must stay.
            func = self.func if symbolic.active() else s_tir.renew_defs(self.func)
            func = func.with_attr("global_symbol", "main")
            self._state = s_tir.Schedule(tvm.IRModule({"main": func}), seed=1)
        return self._state

    @property
    def edit(self) -> Edit:
        if not isinstance(self._state, Edit):
            self._restart(Edit(self.func))
        return self._state

    def block(self, handle: str) -> Any:
        return self.made[handle] if handle in self.made else self.sch.get_sblock(self.names[handle])

    def loops(self, block: str) -> None:
        self.loop = list(self.sch.get_loops(self.block(block)))

    def split(self, loop: int, factors: list[int | None]) -> None:
        if len(self.loop) > _MOST_LOOPS:
            raise ScheduleError(f"a block cannot be given over {_MOST_LOOPS} loops")
        if isinstance(extent := self.sch.get(self.loop[loop]).extent, tirx.IntImm):
            check_padding(int(extent), prod(each or 1 for each in factors))
        self.loop += self.sch.split(self.loop[loop], factors)

    def fuse(self, loops: list[int]) -> None:
        self.loop.append(self.sch.fuse(*(self.loop[each] for each in loops)))

    def reorder(self, loops: list[int]) -> None:
        self.sch.reorder(*(self.loop[each] for each in loops))

    def bind(self, loop: int, thread_axis: str) -> None:
        self.sch.bind(self.loop[loop], thread_axis)

    def parallel(self, loop: int) -> None:
        self.sch.parallel(self.loop[loop])

    def vectorize(self, loop: int) -> None:
        self.sch.vectorize(self.loop[loop])

    def unroll(self, loop: int) -> None:
        self.sch.unroll(self.loop[loop])

    def inline(self, block: str) -> None:
        self.sch.compute_inline(self.block(block))

    def inline_stages(self, blocks: list[str]) -> None:
        self._restart(inline_stages(self.func, [self.names[block] for block in blocks]))

    def cache_read(self, block: str, read: int, scope: str, handle: str) -> None:
        self.made[handle] = self.sch.cache_read(self.block(block), read, scope)

    def cache_write(self, block: str, scope: str, handle: str) -> None:
        self.made[handle] = self.sch.cache_write(self.block(block), 0, scope)

    def compute_at(self, block: str, loop: int) -> None:
        self.sch.compute_at(self.block(block), self.loop[loop], preserve_unit_loops=True)

    def reverse_compute_at(self, block: str, loop: int) -> None:
        # TVM can lose the predicate on the moved block, which then writes out of bounds.
        inside = ir.find(self.sch.get(self.loop[loop]), s_tir.SBlockRealize)
        if not all(ir.is_constant(realize.predicate, 1) for realize in inside):
            raise ScheduleError("a consumer cannot move under a split that has a remainder")
        self.sch.reverse_compute_at(self.block(block), self.loop[loop], preserve_unit_loops=True)

    def set_scope(self, block: str, scope: str) -> None:
        self.sch.set_scope(self.block(block), 0, scope)

    def annotate(self, place: int | str, notes: dict[str, int | str]) -> None:
        target = self.loop[place] if isinstance(place, int) else self.block(place)
        for key, value in notes.items():
            # Some of TVM's pragmas import code, which a log must not be able to do.
            if not key.startswith(marks.PREFIX) and key != marks.TVM_UNROLL:
                raise ScheduleError(f"annotation {key!r} is not allowed")
            self.sch.annotate(target, key, value)

    def stage_contraction(self, block: str, epilogue: list[str], how: dict[str, Any]) -> None:
        consumers = [self.names[handle] for handle in epilogue]
        staged = stage_contraction(self.func, self.names[block], consumers, **how)
        self.names |= {f"{block}.{role}": name for role, name in staged.blocks.items()}
        self._restart(staged.func)

    def pack_panels(self, fill: str, how: dict[str, Any]) -> None:
        func, self.names[f"{fill}.pack"] = pack_panels(self.func, self.names[fill], **how)
        self._restart(func)

    def sweep(self, block: str, followers: list[str], how: dict[str, Any]) -> None:
        crossing = [[self.names[x] for x in each] for each in how.get("crossing", ())]
        how = how | {"crossing": crossing}
        made = sweep(self.edit, self.names[block], [self.names[x] for x in followers], **how)
        self.names |= {f"{block}.{role}": name for role, name in made.items()}
        if crossing:  # Later steps schedule those stages as they are now.
            self._restart(self.func)

    def fuse_chain(self, block: str, others: list[str], how: dict[str, Any]) -> None:
        how = how | {"partners": [self.names[x] for x in how.get("partners", ())]}
        made = fuse_chain(self.edit, self.names[block], [self.names[x] for x in others], **how)
        self.names |= {f"{block}.{role}": name for role, name in made.items()}

    def scatter(self, block: str, earlier: list[str], how: dict[str, Any]) -> None:
        enclose(self.edit, SCATTER, [self.names[x] for x in (*earlier, block)], how)

    def select(self, block: str, earlier: list[str], how: dict[str, Any]) -> None:
        enclose(self.edit, SELECT, [self.names[x] for x in (*earlier, block)], how)

    def merge_sums(self, block: str, inner: str) -> None:
        merge_sums(self.edit, self.names[block], self.names[inner])
        self._restart(self.func)

    def separate_slices(self, block: str, readers: list[str]) -> None:
        made = separate_slices(self.edit, self.names[block], [self.names[x] for x in readers])
        self._adopt({f"{block}_slice{n}": name for n, name in enumerate(made, 2)})

    def recompute_picks(self, block: str, readers: list[str]) -> None:
        made = recompute_picks(self.edit, self.names[block], [self.names[x] for x in readers])
        self._adopt({f"{block}_pick{n}": name for n, name in enumerate(made, 1)})

    def recompute_stages(self, blocks: list[str], readers: list[str]) -> None:
        names = ([self.names[x] for x in each] for each in (blocks, readers))
        made = recompute_stages(self.edit, *names)
        self._adopt({f"{x}_for{readers[0]}": name for x, name in zip(blocks, made, strict=True)})

    def repeat_stages(self, blocks: list[str], readers: list[str], how: dict[str, Any]) -> None:
        names = ([self.names[x] for x in each] for each in (blocks, readers))
        repeat_stages(self.edit, *names, **how)
        self._restart(self.func)

    def join_prologue(self, block: str, sweep: str) -> None:
        self._restart(self.func)
        join_prologue(self.edit, self.names[f"{block}.tiles"], self.names[f"{sweep}.sweep"])
        self._restart(self.func)

    def join_products(self, block: str, others: list[str], readers: list[str]) -> None:
        names = ([self.names[x] for x in each] for each in (others, readers))
        made = join_products(self.edit, self.names[block], *names)
        self._adopt(dict(zip(joined_handles(block), made, strict=True)))

    def split_reductions(self, blocks: list[str], how: dict[str, Any]) -> None:
        made = split_reductions(self.edit, [self.names[block] for block in blocks], **how)
        self._adopt(dict(zip(map(parts_handle, blocks), made, strict=True)))

    def split_axes(self, block: str, how: dict[str, Any]) -> None:
        self._adopt({f"{block}_merged": split_axes(self.edit, self.names[block], **how)})

    def pack_channels(self, block: str, how: dict[str, Any]) -> None:
        made = pack_channels(self.edit, self.names[block], **how)
        self._adopt({f"{block}_packed{n}": name for n, name in enumerate(made, 1)})

    def store_through(self, block: str, how: dict[str, Any]) -> None:
        self._adopt({turned_handle(block): store_through(self.edit, self.names[block], **how)})

    def _adopt(self, made: dict[str, str]) -> None:
        """New stages, which later steps can schedule like those of the function."""
        if taken := made.keys() & self.names.keys():
            raise ScheduleError(f"an earlier step has made {min(taken)} already")
        self.names |= made
        self._restart(self.func)

    def share_loops(self, block: str, how: dict[str, Any]) -> None:
        share_loops(self.edit, self.names[block], **how)

    def scan(self, block: str, followers: list[str], how: dict[str, Any]) -> None:
        scan(self.edit, self.names[block], [self.names[x] for x in followers], **how)

    def chunk_recurrence(self, block: str, followers: list[str], how: dict[str, Any]) -> None:
        names = [self.names[x] for x in followers]
        made = chunk_recurrence(self.edit, self.names[block], names, **how)
        self.names |= {f"{block}.{role}": name for role, name in made.items()}

    def launch_early(self, heads: list[list[int]]) -> None:
        added = ([int(position), int(pieces), int(size)] for position, pieces, size in heads)
        self.prefetched = [*(self.prefetched or []), *added]

    def tvm_trace(self, trace: dict[str, Any]) -> None:
        self._restart(apply_trace(self.func, **trace))


VERBS: dict[str, Callable[..., None]] = {
    verb: getattr(_Replay, verb)
    for verb in (
        "loops", "split", "fuse", "reorder", "bind", "parallel", "vectorize", "unroll", "inline",
        "cache_read", "cache_write", "compute_at", "reverse_compute_at", "set_scope", "annotate",
        "stage_contraction", "sweep", "share_loops", "inline_stages", "fuse_chain", "pack_panels",
        "scatter", "select", "tvm_trace", "merge_sums", "separate_slices", "recompute_picks",
        "recompute_stages", "join_products", "split_reductions", "split_axes", "pack_channels",
        "store_through", "scan", "chunk_recurrence", "launch_early", "repeat_stages",
        "join_prologue",
    )
}  # fmt: skip
