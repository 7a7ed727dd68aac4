"""Which lane holds which element of a tile."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

Coord = tuple[int, int]


class Run(NamedTuple):
    """Values of one lane that are neighbours in a row."""

    start: Coord
    """Relative to the lane's first element."""
    values: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A map from (lane, value) to (row, column), given by where each bit of either leads.

    A bit moves one coordinate by a power of two. A lane bit may also lead nowhere, and then the
    lanes that differ in it hold the same elements.
    """

    lane_bits: tuple[Coord, ...]
    value_bits: tuple[Coord, ...]

    def __post_init__(self) -> None:
        moves = [bit for bit in self.lane_bits if bit != (0, 0)] + list(self.value_bits)
        for row, column in moves:
            if row * column or (row + column).bit_count() != 1:
                raise ValueError(f"a bit moves by {(row, column)}, not by one power of two")
        if len(set(moves)) != len(moves):
            raise ValueError("two bits of a layout lead to the same element")

    @classmethod
    def of(cls, lanes: int, values: int, where: Callable[[int, int], Coord]) -> "Layout":
        """The layout that a formula from a vendor's manual describes."""
        if lanes.bit_count() != 1 or values.bit_count() != 1:
            raise ValueError(f"{lanes} lanes and {values} values are not both powers of two")
        layout = cls(
            tuple(where(1 << bit, 0) for bit in range(lanes.bit_length() - 1)),
            tuple(where(0, 1 << bit) for bit in range(values.bit_length() - 1)),
        )
        starts = [layout(lane) for lane in range(lanes)]
        steps = [layout(0, value) for value in range(values)]
        for (lane, start), (value, step) in product(enumerate(starts), enumerate(steps)):
            if (start[0] + step[0], start[1] + step[1]) != where(lane, value):
                raise ValueError(
                    f"value {value} of lane {lane} does not follow from its bits: they lead to "
                    f"element {layout(lane, value)}, but the formula to {where(lane, value)}"
                )
        return layout

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane_bits)

    @property
    def values(self) -> int:
        return 1 << len(self.value_bits)

    @property
    def shape(self) -> Coord:
        row, column = self(self.lanes - 1, self.values - 1)
        return row + 1, column + 1

    @property
    def covers_its_shape(self) -> bool:
        moves = sum(bit != (0, 0) for bit in self.lane_bits + self.value_bits)
        return 1 << moves == self.shape[0] * self.shape[1]

    def __call__(self, lane: Any, value: Any = 0) -> tuple[Any, Any]:
        """Works on integers and on symbolic expressions alike."""
        (lane_row, lane_column) = _follow(self.lane_bits, lane)
        (value_row, value_column) = _follow(self.value_bits, value)
        return lane_row + value_row, lane_column + value_column

    def holder(self, element: Coord) -> tuple[int, int]:
        """The inverse: the first lane that holds an element, and as which value."""

        def index(bits: tuple[Coord, ...]) -> int:
            row, column = element
            return sum(1 << n for n, (r, c) in enumerate(bits) if row & r or column & c)

        found = index(self.lane_bits), index(self.value_bits)
        if self(*found) != element:
            raise ValueError(f"no lane holds element {element}")
        return found

    def draw(self) -> str:
        """The tile as text, with lane:value for each element, of the first lane that holds it."""
        cells = {
            self(lane, value): f"{lane}:{value}"
            for lane, value in product(reversed(range(self.lanes)), range(self.values))
        }
        rows, columns = map(range, self.shape)
        table = [["", *map(str, columns)]]
        table += ([f"{row} |", *(cells.get((row, n), ".") for n in columns)] for row in rows)
        width = max(len(cell) for line in table for cell in line)
        return "\n".join(" ".join(cell.rjust(width) for cell in line) for line in table)

    def transposed(self) -> "Layout":
        return Layout(
            tuple((column, row) for row, column in self.lane_bits),
            tuple((column, row) for row, column in self.value_bits),
        )

    def doubled(self, axis: int) -> "Layout":
        """Two tiles side by side along an axis; the second one's values follow the first's."""
        step = (self.shape[0], 0) if axis == 0 else (0, self.shape[1])
        return Layout(self.lane_bits, (*self.value_bits, step))

    def in_words(self, count: int) -> "Layout":
        """With so many neighbours in a row, which are also a lane's next values, as one element."""
        within = tuple((0, 1 << bit) for bit in range(count.bit_length() - 1))
        if self.value_bits[: len(within)] != within:
            raise ValueError(f"a lane's first {count} values are not neighbours in a row")
        return Layout(
            tuple((row, column // count) for row, column in self.lane_bits),
            tuple((row, column // count) for row, column in self.value_bits[len(within) :]),
        )

    def through(self, delivered: "Layout", addressed: "Layout") -> "Layout":
        """What each lane must address for a copy to leave its registers in this layout.

        The copy reads its own little tile as `addressed` and hands it out as `delivered`, so the
        answer is self ∘ delivered⁻¹ ∘ addressed.
        """

        def follow(bits: tuple[Coord, ...]) -> tuple[Coord, ...]:
            return tuple(self(*delivered.holder(bit)) for bit in bits)

        return Layout(follow(addressed.lane_bits), follow(addressed.value_bits))

    def run_length(self, longest: int) -> int:
        """How many neighbours in a row each lane holds, up to `longest`."""
        length = 1
        while length < longest and (0, length) in self.value_bits:
            length *= 2
        return length

    def runs(self, length: int) -> list[Run]:
        """A lane's values, grouped into runs of neighbours."""
        value_at = {self(0, value): value for value in range(self.values)}
        return [
            Run((row, column), tuple(value_at[row, column + step] for step in range(length)))
            for row, column in value_at
            if column % length == 0
        ]


def _follow(bits: tuple[Coord, ...], index: Any) -> tuple[Any, Any]:
    """Sum the moves of an index's bits, a field at a time to keep symbolic results short."""
    position: list[Any] = [0, 0]
    first = 0
    while first < len(bits):
        row, column = bits[first]
        width = 1
        while bits[first + width : first + width + 1] == ((row << width, column << width),):
            width += 1
        if row or column:
            position[0 if row else 1] += index // (1 << first) % (1 << width) * (row or column)
        first += width
    return position[0], position[1]
