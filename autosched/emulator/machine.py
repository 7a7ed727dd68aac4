"""The state of an emulated GPU, and the order in which its warps run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autosched import dtypes

LANES = np.arange(32)


class Pointer(NamedTuple):
    """Bytes, and an offset into them for each lane."""

    memory: np.ndarray
    offset: np.ndarray

    def _bytes(self, size, active, alignment):
        start = np.broadcast_to(self.offset, 32)[active]
        assert np.all(start >= 0) and np.all(start + size <= self.memory.size), "out of bounds"
        assert not np.any(start % (alignment or size)), "misaligned"
        return start[:, None] + np.arange(size)

    def read(self, dtype, count=1, active=LANES >= 0, alignment=None):
        kind = dtypes.as_numpy(dtype)
        values = np.zeros((32, count), kind)
        values[active] = self.memory[self._bytes(count * kind.itemsize, active, alignment)].view(
            kind
        )
        return values

    def write(self, values, active=LANES >= 0, alignment=None):
        data = np.ascontiguousarray(values).view("uint8")
        self.memory[self._bytes(data.shape[1], active, alignment)] = data[active]


@dataclass
class Block:
    cluster: list
    background: list
    """What the cluster's copy engines still have to do. They do it only when every warp waits."""
    warps: int = 0
    memory: dict = field(default_factory=dict)
    barriers: dict = field(default_factory=dict)
    arrivals: Counter = field(default_factory=Counter)

    def meet(self, name, count):
        """Arrive at a barrier, and give the condition for passing it."""
        self.arrivals[name] += 1
        full = -(-self.arrivals[name] // count) * count
        return lambda: self.arrivals[name] >= full


@dataclass
class Warp:
    values: dict
    active: np.ndarray
    block: Block = None
    number: int = 0
    copies: list = field(default_factory=lambda: [[]])
    """Groups of copies in flight; the last is still open. Likewise below."""
    products: list = field(default_factory=lambda: [[]])
    stores: list = field(default_factory=lambda: [[]])


def complete(groups, allowed):
    while len(groups) - 1 > int(allowed):
        for act in groups.pop(0):
            act()


def run_together(programs, background):
    """Each program runs alone for as long as the conditions that it yields hold."""
    waiting = {program: lambda: True for program in programs}
    while waiting:
        ready = next((program for program, may_go in waiting.items() if may_go()), None)
        if ready is None:
            assert background, "deadlock"
            background.pop(0)()
        elif (condition := next(ready, None)) is None:
            del waiting[ready]
        else:
            waiting[ready] = condition
