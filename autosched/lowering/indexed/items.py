"""What is sorted: a key and its position, packed so that comparing the bits orders both.

No two items of a row are equal, so any way of sorting them is stable and gives the same result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from autosched.lowering.indexed.writer import Array, Writer
from autosched.steps.passes import item_words
from autosched.tir import dtypes, ir

Item = list[ir.Expr]
"""Its words, the most significant first."""


class Packing:
    def __init__(self, key_bits: int, length: int) -> None:
        self.words = item_words(key_bits, length)
        self._shift = 32 - key_bits if self.words == ["uint32"] else 32

    @property
    def last(self) -> Item:
        """Comes after every real one."""
        return [tirx.const(dtypes.limits(word)[1], word) for word in self.words]

    def pack(self, key: ir.Expr, position: ir.Expr) -> Item:
        word, position = self.words[0], ir.cast("uint32", position)
        if len(self.words) > 1:
            return [key, position]
        return [ir.cast(word, key) << tirx.const(self._shift, word) | ir.cast(word, position)]

    def key(self, item: Item) -> ir.Expr:
        if len(self.words) > 1:
            return item[0]
        return ir.cast("uint32", item[0] >> tirx.const(self._shift, self.words[0]))

    def position(self, item: Item) -> ir.Expr:
        return ir.cast("int32", item[-1] & tirx.const(2**self._shift - 1, self.words[-1]))


class Items(NamedTuple):
    """An array of them, as an array for each word."""

    code: Writer
    arrays: Sequence[Array]

    @classmethod
    def made(cls, code: Writer, packing: Packing, make: Callable[[str], Array]) -> "Items":
        return cls(code, list(map(make, packing.words)))

    @classmethod
    def local(cls, code: Writer, packing: Packing, length: int) -> "Items":
        return cls.made(code, packing, lambda word: Array(code.local("items", length, word)))

    @classmethod
    def scratch(cls, code: Writer, packing: Packing, length: int) -> "Items":
        return cls.made(code, packing, lambda x: Array(code.view(code.scratch("runs", length, x))))

    def get(self, at: ir.Expr) -> Item:
        return [self.code.let("item", array.at(at)) for array in self.arrays]

    def set(self, at: ir.Expr, item: Item) -> None:
        for array, word in zip(self.arrays, item, strict=True):
            self.code.store(array.buffer, at + array.start, word)


def precedes(a: Item, b: Item) -> ir.Expr:
    first = a[0] < b[0]
    return first if len(a) == 1 else tirx.Select(tirx.EQ(a[0], b[0]), a[1] < b[1], first)


def either(condition: ir.Expr, taken: Item, other: Item) -> Item:
    if condition is True or ir.is_constant(condition, 1):
        return taken
    return [tirx.Select(condition, a, b) for a, b in zip(taken, other, strict=True)]
