"""Computing elementwise stages inside their consumers."""

from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, Expr

from autosched.analysis import Program, Stage
from autosched.analysis.costs import count_operations, is_scaling
from autosched.analysis.prologues import MOST_ROWS
from autosched.tir import dtypes, ir

_MAX_NODES = 600
"""Inlining copies an expression to each use, so a chain could grow without bound."""
_MOST_CALL_COPIES = 3
_SPARE_OPERATIONS = 40
"""What an element's trip through memory is worth."""


class _Cost(NamedTuple):
    nodes: int
    calls: int
    """Of functions, and divisions."""
    operations: int
    follows_reduction: bool
    """If so, it could be that one's epilogue."""


@dataclass(frozen=True)
class Inline:
    """Inline what is cheap, and anything that its consumers read about once an element."""

    def inlined(self, program: Program) -> list[Stage]:
        chosen: dict[ir.Buffer, _Cost] = {}
        stages = []
        for stage in program.stages:
            if program.can_inline(stage):
                cost = _cost(program, stage, chosen)
                if _is_worth_inlining(program, stage, cost):
                    chosen[stage.store.buffer] = cost
                    stages.append(stage)
        return stages


def _is_worth_inlining(program: Program, stage: Stage, cost: _Cost) -> bool:
    consumers = program.readers[buffer := stage.store.buffer]
    uses = max(
        sum(load.source.same_as(buffer) for load in ir.loads([consumer.stores, consumer.inits]))
        for consumer in consumers
    )
    if cost.nodes * uses > _MAX_NODES:
        return False
    repeats = max(consumer.iterations for consumer in consumers) / stage.iterations
    if repeats <= 1:
        # A map shares a kernel with its readers anyway, and then calls each function once.
        is_copied = uses > 1 and cost.calls * uses > _MOST_CALL_COPIES
        return not (is_copied and all(_keeps_elements(program, x, stage) for x in consumers))
    if _is_normalised_operand(program, stage):
        return False
    if cost.follows_reduction or not cost.calls:
        return not cost.follows_reduction
    is_spare = (repeats - 1) * cost.operations <= _SPARE_OPERATIONS
    return is_spare and not any(_is_operand(program, x) for x in consumers)


def _is_normalised_operand(program: Program, stage: Stage) -> bool:
    """Whether it rounds a few rows for products, after some reduction. It is then better computed
    once, with that, and copied as it is."""
    products = [program.contraction(x) for x in program.readers[stage.store.buffer]]
    is_thin = all(x and stage.iterations <= MOST_ROWS * x.shape[2] for x in products)
    if not (is_thin and dtypes.is_small_float(ir.element_type(stage.store.buffer))):
        return False
    reached = [stage]
    for each in reached:
        reached += {x for buffer in each.reads for x in program.writers[buffer]}.difference(reached)
    return any(each.reduces for each in reached)


def _keeps_elements(program: Program, consumer: Stage, stage: Stage) -> bool:
    """Whether it is a map of the same size, and no product's operand in the making."""
    is_map = not (consumer.reduces or _is_operand(program, consumer))
    return is_map and consumer.iterations == stage.iterations


def _is_operand(program: Program, consumer: Stage) -> bool:
    """Whether what is inlined into it would end up in a product."""
    return any(map(program.contraction, [consumer, *_later_readers(program, consumer)]))


def _later_readers(program: Program, first: Stage) -> list[Stage]:
    """Those that would compute it, if it and the maps after it were inlined."""
    reached = [first]
    for stage in reached:
        if program.can_inline(stage):
            reached += [x for x in program.readers[stage.store.buffer] if x not in reached]
    return reached[1:]


def _cost(program: Program, stage: Stage, inlined: dict[ir.Buffer, _Cost]) -> _Cost:
    value = stage.store.value
    sources = [load.source for load in ir.loads(value) if load.source in inlined]
    inherited = [inlined[source] for source in sources]
    slow = [
        each
        for each in ir.find(value, (Call, tirx.Div))
        if not (ir.is_choice(each) or is_scaling(each)) and dtypes.is_float(ir.dtype_of(each))
    ]
    follows_reduction = any(
        writer.reduces for source in stage.reads for writer in program.writers[source]
    )
    return _Cost(
        len(ir.find(value, Expr)) + sum(cost.nodes for cost in inherited),
        len(slow) + sum(cost.calls for cost in inherited),
        count_operations(value) + sum(inlined[source].operations for source in set(sources)),
        follows_reduction or any(cost.follows_reduction for cost in inherited),
    )
