"""Which loops of an arbitrary nest can run at the same time."""

from collections import defaultdict
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.stage import has_hidden_effects
from autosched.tir import ir, symbolic
from autosched.tir.shields import Analyzer

_SCRATCH_BYTES = 16 << 10


class Independence(NamedTuple):
    loops: dict[int, int]
    """The extent of each such loop, by its place among the nest's `outer_loops`."""
    obstacle: str
    """Why no other can."""


def outer_loops(nest: ir.Stmt) -> list[ir.Stmt]:
    """Those that enclose everything, seen through blocks that only group statements."""
    if isinstance(nest, tirx.For):
        return [nest, *outer_loops(nest.body)]
    if isinstance(nest, s_tir.SBlockRealize):
        block = nest.block
        if not (block.iter_vars or block.alloc_buffers or block.match_buffers or block.init):
            return outer_loops(block.body) if ir.is_constant(nest.predicate, 1) else []
    return []


def find_independence(nest: ir.Stmt) -> Independence:
    """A loop qualifies if no two of its iterations can touch one element that either writes."""
    loops, blocks = outer_loops(nest), ir.find(nest, s_tir.SBlock)
    if has_hidden_effects(nest) or any(block.match_buffers for block in blocks):
        return Independence({}, "it reaches memory through calls or views that cannot be analysed")
    if ir.find(nest, (tirx.Break, tirx.Continue, tirx.Return, tirx.DeclBuffer)):
        return Independence({}, "it jumps out of a loop, or aliases a buffer")
    # TOPI's extern stages say so of their outermost loop.
    declared = {loop for loop in loops[:1] if loop.kind == tirx.ForKind.PARALLEL}
    if any(loop.kind != tirx.ForKind.SERIAL for loop in set(ir.find(nest, tirx.For)) - declared):
        return Independence({}, "its loops are scheduled already")
    if large := [x.name for block in blocks for x in block.alloc_buffers if is_large_scratch(x)]:
        return Independence({}, f"{large[0]} is too large for each thread to have its own")
    accesses, analyzer = _shared_accesses(nest), _knowing_loops(nest)
    chosen: dict[int, int] = {}
    obstacles = []
    for number, loop in enumerate(loops):
        name, fixed = loop.loop_var.name, {loops[n].loop_var for n in chosen}
        extent = ir.as_extent(loop.extent)
        if extent is None or not isinstance(loop.min, tirx.IntImm) or loop.step is not None:
            obstacles.append(f"loop {name} has no constant range")
        elif symbolic.is_symbolic(extent) or extent > 1:
            shared = (
                b
                for b, each in accesses.items()
                if not _separates(loop.loop_var, fixed, each, analyzer)
            )
            if loop in declared or (buffer := next(shared, None)) is None:
                chosen[number] = extent
            else:
                obstacles.append(
                    f"iterations of loop {name} may touch the same element of {buffer.name}"
                )
    return Independence(chosen, obstacles[0] if obstacles else "no loop encloses all of it")


def is_large_scratch(buffer: ir.Buffer) -> bool:
    shape = list(map(ir.as_extent, buffer.shape))
    return None not in shape and (
        symbolic.is_symbolic(*shape) or ir.bytes_of(buffer) > _SCRATCH_BYTES
    )


def _is_counted(loop: ir.Stmt) -> bool:
    return all(isinstance(x, tirx.IntImm) for x in (loop.min, loop.extent)) and loop.step is None


def _knowing_loops(nest: ir.Stmt) -> Analyzer:
    analyzer = Analyzer()
    # A variable that two loops share has no one range.
    loops = ir.find(nest, tirx.For)
    for loop in filter(_is_counted, loops):
        if (
            sum(each.loop_var.same_as(loop.loop_var) for each in loops) == 1
            and int(loop.extent) > 0
        ):
            analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    return analyzer


def _shared_accesses(nest: ir.Stmt) -> dict[ir.Buffer, list[list[ir.Expr]]]:
    """In terms of loops, the indices of every access to a written buffer that outlives the nest."""

    def opened(realize: Any) -> ir.Stmt:
        block = realize.block
        parts = [
            tirx.Evaluate(realize.predicate),
            *([block.init] if block.init else []),
            block.body,
        ]
        axes = zip(block.iter_vars, realize.iter_values, strict=True)
        return ir.substitute(tirx.SeqStmt(parts), {axis.var: value for axis, value in axes})

    private = {buffer for block in ir.find(nest, s_tir.SBlock) for buffer in block.alloc_buffers}
    private |= {allocation.buffer for allocation in ir.find(nest, tirx.AllocBuffer)}
    plain = tvm_ffi.structural_map(nest, (s_tir.SBlockRealize, opened))
    written = {store.buffer for store in ir.find(plain, tirx.BufferStore)} - private
    accesses = defaultdict(list)
    for access in ir.find(plain, (TensorLoad, tirx.BufferStore)):
        buffer = access.source if isinstance(access, TensorLoad) else access.buffer
        if buffer in written:
            accesses[buffer].append(list(access.indices))
    return accesses


def _separates(
    var: Var, fixed: set[Var], accesses: list[list[ir.Expr]], analyzer: Analyzer
) -> bool:
    """Whether in some dimension a step of `var` jumps over all that one iteration touches."""

    def in_dimension(indices: tuple[ir.Expr, ...]) -> bool:
        leading, ends = [], []
        for index in indices:
            if ir.loads(index) or isinstance(index, tirx.Ramp):
                return False
            terms = ir.terms(analyzer.simplify(index))
            known = [
                term for term in terms if (seen := ir.variables(term)) and seen <= {var, *fixed}
            ]
            leading.append(analyzer.simplify(sum(known, index * 0)))
            bound = analyzer.const_int_bound(analyzer.simplify(index - leading[-1]))
            ends += [int(bound.min_value), int(bound.max_value)]
        linear = tvm.sym.detect_linear_equation(leading[0], [var])
        if not len(linear) or not isinstance(linear[0], tirx.IntImm):
            return False
        alike = all(ir.same(each, leading[0]) for each in leading)
        return alike and max(ends) - min(ends) < abs(int(linear[0]))

    return any(map(in_dimension, zip(*accesses, strict=True)))
