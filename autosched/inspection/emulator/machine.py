"""The state of an emulated processor, and the order in which its warps run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autosched.tir import dtypes

Array = Any
"""Its first axis is the lanes. What all lanes agree on may also be a plain number."""
Condition = Callable[[], bool]
"""What a warp waits for."""
Groups = list[list[Callable[[], None]]]
"""Batches of work in flight; the last is still open."""


class Fault(AssertionError):
    """The kernel does something that the hardware does not allow."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Fault(fault)


def rubbish(size: int) -> Array:
    """Bytes that are NaN, or huge, as any float."""
    return np.full(size, 0x7F, "uint8") | np.arange(size).astype("uint8") % 2 * 0x80


@dataclass(frozen=True)
class Pointer:
    """Bytes, and an offset into them for each lane."""

    memory: Array
    offset: Array
    lanes: int

    def __add__(self, more_bytes: Array) -> "Pointer":
        return Pointer(self.memory, self.offset + more_bytes, self.lanes)

    def into(self, memory: Array) -> "Pointer":
        return replace(self, memory=memory)

    def read(self, dtype: str, count: int = 1, active: Array = None, alignment: int = 0) -> Array:
        """Unless it is given, the alignment must be that of the whole access."""
        kind, active = dtypes.as_numpy(dtype), slice(None) if active is None else active
        values = np.zeros((self.lanes, count), kind)
        places = self._bytes(count * kind.itemsize, active, alignment)
        values[active] = self.memory[places].view(kind)
        return values

    def write(self, values: Array, active: Array = None, alignment: int = 0) -> None:
        active = slice(None) if active is None else active
        data = np.ascontiguousarray(values).view("uint8").reshape(self.lanes, -1)
        self.memory[self._bytes(data.shape[1], active, alignment)] = data[active]

    def _bytes(self, size: int, active: Array, alignment: int) -> Array:
        start = np.full(self.lanes, self.offset)[active]
        inside = not start.size or 0 <= start.min() <= start.max() <= self.memory.size - size
        require(inside, "an access is out of bounds")
        require(not (start % (alignment or size)).any(), "an access is misaligned")
        return start[:, None] + np.arange(size)


@dataclass
class Block:
    cluster: list["Block"] = field(default_factory=list)
    background: list[Callable[[], None]] = field(default_factory=list)
    """What the cluster's copy engines still have to do. They do it only when the warps wait."""
    warps: int = 1
    memory: dict[str, Pointer] = field(default_factory=dict)
    barriers: dict[int, Any] = field(default_factory=dict)
    arrivals: Counter[object] = field(default_factory=Counter)
    borrowed: dict[str, Any] = field(default_factory=dict)
    """What it must give back before it ends."""

    def meet(self, name: object, count: int) -> Condition:
        """Arrive at a barrier, and give the condition for passing it."""
        self.arrivals[name] += 1
        full = -(-self.arrivals[name] // count) * count
        return lambda: self.arrivals[name] >= full


@dataclass
class Warp:
    values: dict[Any, Any]
    active: Array
    block: Block = field(default_factory=Block)
    number: int = 0
    copies: Groups = field(default_factory=lambda: [[]])
    products: Groups = field(default_factory=lambda: [[]])
    stores: Groups = field(default_factory=lambda: [[]])
    state: dict[Any, Any] = field(default_factory=dict)
    """For registers that the kernel does not name."""

    @property
    def lanes(self) -> int:
        return len(self.active)

    def scalar(self, value: Array) -> Any:
        """The number that the active lanes agree on."""
        only, *others = set(np.broadcast_to(value, self.lanes)[self.active].tolist())
        require(not others, "the lanes disagree on a value that must be uniform")
        return only

    @property
    def shared(self) -> Array:
        """The bytes of the block's shared memory."""
        return self.block.memory["shared"].memory

    def defer(self, act: Callable[[], None]) -> None:
        """An asynchronous instruction's effect, which comes only when its batch is waited for."""
        self.products[-1].append(act)

    def commit(self) -> None:
        """Close the batch of those."""
        self.products.append([])

    def complete(self, running: int | str) -> None:
        """Until no more than so many closed batches are left."""
        complete(self.products, running)

    def from_lane_across(self, values: Array, distance: int) -> Array:
        require(self.active.all(), "a shuffle without the whole warp")
        return np.broadcast_to(values, self.lanes)[np.arange(self.lanes) ^ distance]

    def meet_block(self) -> Condition:
        return self.block.meet("block", self.block.warps)


def complete(groups: Groups, allowed: int | str) -> None:
    while len(groups) - 1 > int(allowed):
        for act in groups.pop(0):
            act()


def run_together(
    programs: Iterable[Iterator[Condition]],
    background: list[Callable[[], None]],
    slowest: Iterator[Condition],
) -> None:
    """Each program runs alone for as long as the conditions that it yields hold. The `slowest`
    goes on only when nothing else can, so it misses whatever does not wait for it."""
    in_order = sorted(programs, key=lambda program: program is slowest)
    waiting: dict[Iterator[Condition], Condition] = {program: lambda: True for program in in_order}
    while waiting:
        ready = next((program for program, may_go in waiting.items() if may_go()), None)
        if ready is None or (ready is slowest and background):
            require(background, "deadlock")
            background.pop(0)()
        elif (condition := next(ready, None)) is None:
            del waiting[ready]
        else:
            waiting[ready] = condition
