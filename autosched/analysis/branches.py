"""Readers of a product that no one kernel can serve together, such as a maximum over its rows and
one over its columns, or two later products. Each branch can compute the product for itself."""

from math import prod
from typing import NamedTuple

from tvm.ir import TensorLoad, Var

from autosched.analysis.contraction import find_factors
from autosched.analysis.program import Program
from autosched.analysis.stage import Stage, take_digits
from autosched.tir import ir

_MOST_BRANCHES = 3

Direction = frozenset[int]
"""The dimensions of the product's result that a stage reduces."""


class Branch(NamedTuple):
    shared: list[Stage]
    """What it needs that an earlier branch needs too."""
    own: list[Stage]


def find_branches(program: Program, product: Stage) -> list[Branch]:
    """All but the first, if nothing but maps and reductions reads the product's whole result."""
    if (directions := _directions(program, product)) is None:
        return []
    after = [product, *(x for x in program.following(product))]
    needs: dict[Stage, set[Stage]] = {product: set()}
    for stage in after[1:]:
        if sources := [each for each in needs if each.writes & stage.reads]:
            needs[stage] = set(sources).union(*(needs[each] for each in sources))
    needed = set[Stage]().union(*(needs[each] for each in directions))
    ends = [x for x, direction in directions.items() if direction and x not in needed]
    products = [each for each in ends if _multiplies_matrices(each)]
    families = [[each] for each in products]
    for stage in (each for each in ends if each not in products):
        family = next((x for x in families if directions[x[0]] == directions[stage]), None)
        families.append([stage]) if family is None else family.append(stage)
    if not 1 < len(families) <= _MOST_BRANCHES:
        return []
    branches, taken = [], set[Stage]()
    for family in families:
        stages = _computed_by(family, directions, needs, taken)
        ordered = sorted(stages, key=program.position.__getitem__)
        branches.append(
            Branch([x for x in ordered if x in taken], [x for x in ordered if x not in taken])
        )
        taken |= stages
    return branches[1:]


def _computed_by(
    ends: list[Stage],
    directions: dict[Stage, Direction],
    needs: dict[Stage, set[Stage]],
    taken: set[Stage],
) -> set[Stage]:
    """It reads, rather than computes again, what an earlier branch has reduced another way."""
    stages, own = list(ends), directions[ends[0]]

    def is_given(stage: Stage) -> bool:
        if stage in directions:
            return stage in taken and directions[stage] not in (own, frozenset())
        reductions = [x for x in needs[stage] if directions.get(x)]
        return stage in taken and all(map(is_given, reductions))

    for stage in stages:
        sources = (x for x in needs[stage] if x.writes & stage.reads)
        stages += [x for x in sources if x not in stages and not is_given(x)]
    return set(stages)


def _directions(program: Program, product: Stage) -> dict[Stage, Direction] | None:
    """Of the product, and of each stage that reads every element of it or of a map of it."""
    if not product.stores or product.in_place:
        return None
    elements, result = prod(axis.extent for axis in product.spatial), product.store.buffer
    dimensions: dict[ir.Buffer, list[int | None]] = {result: list(range(len(result.shape)))}
    directions = {product: Direction()}
    for stage in (x for x in program.following(product) if x.reads & dimensions.keys()):
        if not stage.stores or stage.in_place:
            return None
        values = ir.with_plain_indices([store.value for store in stage.stores])
        load = next((x for x in ir.loads(values) if x.source in dimensions), None)
        if load is None or (origins := _origins(stage, load, dimensions[load.source])) is None:
            return None
        reduced = (origins.get(x.var) for x in stage.axes if x.reduction and x.extent != 1)
        directions[stage] = Direction(each for each in reduced if each is not None)
        if not stage.reduces and stage.iterations == elements:
            dimensions[stage.store.buffer] = [origins.get(x) for x in stage.store.indices]
        elif not directions[stage]:
            return None
    users = (x for each in dimensions for x in (*program.readers[each], *program.writers[each]))
    is_private = not any(map(program.is_argument, dimensions)) and set(users) <= directions.keys()
    return directions if is_private else None


def _origins(
    stage: Stage, load: TensorLoad, dimensions: list[int | None]
) -> dict[Var, int | None] | None:
    """The dimension that each axis walks. A reduction may take one as several, as a sum over the
    heads of a group does."""
    origins, extents = {}, {axis.var: axis.extent for axis in stage.axes}
    for index, dimension in zip(load.indices, dimensions, strict=True):
        if isinstance(index, Var):
            origins[index] = dimension
        elif stage.reduces and (digits := take_digits(index, dict(extents))):
            origins |= {axis.var: dimension for axis in digits}
        elif not ir.is_constant(index, 0):
            return None
    return origins


def _multiplies_matrices(stage: Stage) -> bool:
    """And not rows alone."""
    used = [ir.variables(factor) for factor in find_factors(stage) or ()]
    own = [{x.var for x in stage.spatial if x.extent != 1} - each for each in used]
    return bool(own) and all(own)
