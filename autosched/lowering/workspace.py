"""Placing intermediate buffers in one workspace, where the dead make room for the new."""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

from autosched import ir

_ALIGNMENT = 256


class Plan(NamedTuple):
    starts: dict[ir.Buffer, int]
    size: int
    reuses: bool


def plan_workspace(used: Sequence[Sequence[ir.Buffer]]) -> Plan:
    """`used` lists each nest's buffers. One lives from the first nest that has it to the last."""
    last = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    starts: dict[ir.Buffer, int] = {}
    occupied: list[tuple[int, int]] = []
    size = 0
    for position, buffers in enumerate(used):
        for buffer in sorted((each for each in buffers if each not in starts), key=_room)[::-1]:
            starts[buffer] = start = _first_gap(occupied, _room(buffer))
            insort(occupied, (start, start + _room(buffer)))
            size = max(size, occupied[-1][1])
        for buffer in buffers:
            if last[buffer] == position:
                occupied.remove((starts[buffer], starts[buffer] + _room(buffer)))
    return Plan(starts, size, reuses=size < sum(map(_room, starts)))


def _room(buffer: ir.Buffer) -> int:
    return max(1, -(-ir.bytes_of(buffer) // _ALIGNMENT)) * _ALIGNMENT


def _first_gap(occupied: list[tuple[int, int]], room: int) -> int:
    free = 0
    for start, end in occupied:
        if start - free >= room:
            break
        free = end
    return free
