"""Checking and drawing the fragments of a record."""

from itertools import product

from autosched.inspection.kit.report import Verdict
from autosched.intrinsics import Described, Intrinsic, Opaque, Operand
from autosched.layout import Coord, Layout

_AXES = {
    "a": "rows × depth",
    "b": "columns × depth",
    "c": "rows × columns",
    "positions": "rows × depth",
    "scale_a": "rows × blocks",
    "scale_b": "columns × blocks",
}


def check_layouts(intrinsic: Intrinsic) -> Verdict:
    notes = []
    for role, (operand, tile) in _operands(intrinsic).items():
        if fault := _fault(intrinsic, operand, tile):
            return "failed", f"operand {role}: {fault}"
        notes.append(f"{role} {_coverage(operand, tile)}")
    is_known = any(isinstance(x.fragment, Layout) for x, _ in _operands(intrinsic).values())
    return "passed" if is_known else "skipped", ", ".join(notes)


def draw_layouts(intrinsic: Intrinsic) -> str:
    pictures = []
    for role, (operand, tile) in _operands(intrinsic).items():
        title = f"{intrinsic.name}, {role} ({operand.dtype}, {_AXES[role]})"
        if isinstance(operand.fragment, Layout):
            pictures.append(f"{title}, as lane:value\n{operand.fragment.draw()}")
        else:
            pictures.append(f"{title} {_coverage(operand, tile)}")
    return "\n\n".join(pictures)


def _operands(intrinsic: Intrinsic) -> dict[str, tuple[Operand, Coord]]:
    shape = intrinsic.shape
    inputs = {x.role: (x.operand, (shape[x.axis], x.depth)) for x in intrinsic.inputs}
    return inputs | {"c": (intrinsic.c, shape[:2])}


def _held(layout: Layout) -> set[Coord]:
    return {layout(*each) for each in product(range(layout.lanes), range(layout.values))}


def _fault(intrinsic: Intrinsic, operand: Operand, tile: Coord) -> str | None:
    fragment, lanes = operand.fragment, intrinsic.lanes
    elements = set(product(range(tile[0]), range(tile[1])))
    if isinstance(fragment, Opaque) and fragment.values * lanes < len(elements):
        return f"{lanes} lanes of {fragment.values} values cannot hold a tile of {tile}"
    if isinstance(fragment, Layout) and (odd := _held(fragment) ^ elements):
        return f"element {min(odd)} is not both in the tile {tile} and in some lane"
    for load in operand.loads:
        if {load.addressed.lanes, load.delivered.lanes} != {lanes}:
            return f"{load.name} is not for {lanes} lanes"
        if odd := _held(load.addressed) ^ _held(load.delivered):
            return f"{load.name} does not both address and deliver element {min(odd)}"
    return None


def _coverage(operand: Operand, tile: Coord) -> str:
    fragment = operand.fragment
    if not isinstance(fragment, Layout):
        return "is read in place" if isinstance(fragment, Described) else "is opaque"
    times = fragment.lanes * fragment.values // (tile[0] * tile[1])
    return f"covers {tile[0]} × {tile[1]} {'once' if times == 1 else f'{times} times'}"
