"""Refusing a record with a wrong field, by that field's name."""

import re
from collections.abc import Iterator, Mapping, Set
from inspect import signature
from math import prod
from numbers import Integral, Real

from autosched.errors import ArgumentError
from autosched.intrinsics.records import (
    AsyncCopy,
    Asynchrony,
    BlockScales,
    Described,
    Input,
    Intrinsic,
    MatrixLoad,
    Opaque,
    Operand,
    QuickMath,
    Setup,
)
from autosched.intrinsics.roles import Roles
from autosched.intrinsics.tensor_memory import TensorMemory
from autosched.layout import Layout
from autosched.tir import dtypes

Faults = Iterator[tuple[str, str]]
"""A field, and what is wrong with it. Only the first counts, so later tests may rely on earlier."""
_SCOPES = ("global", "local", "shared", "shared.dyn")
_SCALE_TYPES = ("float8_e8m0fnu", "float8_e4m3fn")
_OPTIONAL = {
    "asynchrony": Asynchrony,
    "roles": Roles,
    "positions": Operand,
    "scales": BlockScales,
    "memory": TensorMemory,
    "quick": QuickMath,
    "setup": Setup,
}


def validate(record: Intrinsic) -> None:
    for check in (_plain_fields, _operands, _combinations):
        for name, fault in check(record):
            raise ArgumentError(f"In the intrinsic {record.name}, the field {name} {fault}.")


def _plain_fields(record: Intrinsic) -> Faults:
    if not (isinstance(record.name, str) and record.name):
        yield "name", "must be a string"
    if not (_all_of(record.shape, Integral) and len(record.shape) == 3 and min(record.shape) > 0):
        yield "shape", f"must be three positive integers, not {record.shape!r}"
    if not (isinstance(record.requires, Set) and all(isinstance(x, str) for x in record.requires)):
        yield "requires", f'must be a set such as frozenset({{"sm_80"}}), not {record.requires!r}'
    if not (isinstance(record.rate, Real) and record.rate >= 0):
        yield "rate", f"must be a number from 0 up, not {record.rate!r}"
    if not (isinstance(record.lanes, Integral) and record.lanes > 0):
        yield "lanes", f"must be a positive integer, not {record.lanes!r}"
    if not _all_of(record.copies, AsyncCopy):
        yield "copies", "must be a tuple of AsyncCopy"
    if not _all_of(record.widths, Integral):
        yield "widths", "must be a tuple of integers"
    if not callable(record.lane_barrier):
        yield "lane_barrier", "must be a function that gives a statement"
    if not (isinstance(record.models, Mapping) and all(map(callable, record.models.values()))):
        yield "models", "must map patterns to functions"
    for name, kind in _OPTIONAL.items():
        if not isinstance(given := getattr(record, name), kind | None):
            yield name, f"must be a {kind.__name__}, not a {type(given).__name__}"
    try:
        re.compile(record.mnemonic)
    except (re.error, TypeError) as error:
        yield "mnemonic", f"is no regular expression: {error}"


def _operands(record: Intrinsic) -> Faults:
    rows, columns, depth = record.shape
    named = {"a": record.a, "b": record.b, "c": record.c}
    named |= {"positions": record.positions} if record.positions else {}
    if scales := record.scales:
        named |= {"scales.a": scales.a, "scales.b": scales.b}
        if not (isinstance(scales.block, Integral) and 0 < scales.block <= depth):
            yield "scales.block", f"must be a part of the depth, {depth}, not {scales.block!r}"
    for name, operand in named.items():
        yield from _operand(name, operand)
    for name, each in zip((x for x in named if x != "c"), record.inputs, strict=True):
        yield from _tile(name, each.operand, (record.shape[each.axis], each.depth), record.lanes)
        yield from _input(name, each, record)
    yield from _tile("c", record.c, (rows, columns), record.lanes)
    sums = record.c.fragment
    if isinstance(sums, Layout) and record.lanes * sums.values != rows * columns:
        yield "c.fragment", "lets two lanes hold the same element of c"


def _operand(name: str, operand: Operand) -> Faults:
    if not isinstance(operand, Operand):
        yield name, f"must be an Operand, not a {type(operand).__name__}"
    try:
        is_known = bool(re.search(r"\d", operand.dtype) and dtypes.limits(operand.dtype))
    except (TypeError, ValueError):
        is_known = False
    if not is_known or not re.match("u?int|b?float", operand.dtype):
        yield f"{name}.dtype", f'must be named as in TVM, such as "float16", not {operand.dtype!r}'
    if not isinstance(operand.fragment, Layout | Opaque | Described):
        yield f"{name}.fragment", "must be a Layout, an Opaque or a Described"
    if not _all_of(operand.loads, MatrixLoad):
        yield f"{name}.loads", "must be a tuple of MatrixLoad"
    if operand.scope not in _SCOPES:
        yield f"{name}.scope", f"must be one of {', '.join(_SCOPES)}, not {operand.scope!r}"


def _tile(name: str, operand: Operand, tile: tuple[int, int], lanes: int) -> Faults:
    layout = operand.fragment
    if operand.interleave and (operand.interleave * prod(tile)).bit_count() != 1:
        yield f"{name}.interleave", "and the tile's sides must be powers of two"
    if isinstance(layout, Layout) and (
        (layout.lanes, layout.shape) != (lanes, tile) or not layout.covers_its_shape
    ):
        spans = f"its layout spans {layout.shape} with {layout.lanes}"
        yield f"{name}.fragment", f"must cover {tile} with {lanes} lanes, but {spans}"


def _input(name: str, each: Input, record: Intrinsic) -> Faults:
    operand, layout = each.operand, each.operand.fragment
    if record.lanes > 1 and not operand.scope.startswith("shared"):
        wanted = '"shared.dyn" on an NVIDIA GPU and "shared" on an AMD one'
        yield f"{name}.scope", f"must be {wanted}, not {operand.scope!r}"
    if each.role == "positions" and operand.dtype != "uint2":
        yield f"{name}.dtype", f'must be "uint2", not {operand.dtype!r}'
    if each.role.startswith("scale") and operand.dtype not in _SCALE_TYPES:
        yield f"{name}.dtype", f"must be {' or '.join(_SCALE_TYPES)}, not {operand.dtype!r}"
    if each.is_coded and (record.lanes == 1 or isinstance(layout, Opaque)):
        yield f"{name}.fragment", "must be a GPU's Layout or Described, since its elements are bits"
    if each.is_coded and not each.is_further and isinstance(layout, Layout):
        try:
            each.stored_as("uint32")
        except ValueError as error:
            yield f"{name}.fragment", f"must fill whole registers, but {error}"
    if record.memory and each.role != "a" and not isinstance(layout, Described):
        yield f"{name}.fragment", "must be Described, since one thread issues the instruction"


def _combinations(record: Intrinsic) -> Faults:
    roles = ", ".join(["c", *(each.role for each in record.inputs)])
    try:
        signature(record.emit).bind(None, *record.inputs)
    except (TypeError, ValueError):
        yield "emit", f"must be a function of ({roles})"
    if record.asynchrony and record.memory:
        yield "asynchrony", "is for sums in registers, and so does not go with memory"
    if bool(record.asynchrony or record.memory) != bool(record.roles):
        yield "roles", "and either asynchrony or memory go together"
    if (record.widths or record.short_sums) and not record.roles:
        yield "widths" if record.widths else "short_sums", "needs asynchrony and roles"
    if record.positions and record.scales:
        yield "scales", "does not go with positions"
    is_whole = isinstance(record.c.fragment, Layout) and dtypes.size(record.c.dtype) == 4
    if record.memory and (record.short_sums or not (record.widths and is_whole)):
        yield "memory", "needs widths, and sums of 32 bits that have a Layout and are not short"
    in_place = record.memory and isinstance(record.a.fragment, Described)
    if record.blocks not in ((1, 2) if in_place else (1,)):
        yield "blocks", f"must be 1, or 2 with memory and a Described a, not {record.blocks!r}"


def _all_of(given: object, kind: type) -> bool:
    return isinstance(given, tuple | list) and all(isinstance(each, kind) for each in given)
