"""What multi-level tiling leaves for the rules that follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from autosched.analysis import Factor
from autosched.analysis.fusion import Fusion
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic, Operand
from autosched.intrinsics.records import Input
from autosched.intrinsics.roles import BulkCopy, Roles
from autosched.layout.panels import Panels
from autosched.tir import dtypes

if TYPE_CHECKING:
    from autosched.rules.draft import Loop


_ANY_NUMBER, _IN_EPILOGUE = 1 << 10, 5


@dataclass(frozen=True)
class OperandTile:
    input: Input
    blocks: tuple[str, ...]
    """The handle of the block that loads it; several if products have operands of their own."""
    operand: Operand
    factor: Factor
    transposed: bool
    """Whether depth comes before the operand's own axis."""
    shape: tuple[int, int]
    """As it lies in memory."""
    repeats: int
    """Fragments side by side in one group's registers."""
    strip: int
    """Their extent along the operand's own axis."""
    packed_from: Factor | None = None
    """What `factor` was before a kernel of its own wrote it out aligned, if one does."""
    late: bool = False
    """Whether the operand is computed as its fragments are read. If so, `operand`, `factor` and
    `shape` are those of the load that it is computed from."""
    constant: bool = False
    """Whether it is the same in every call, so that packing it costs nothing."""
    panels: Panels | None = None
    in_place: bool = False
    """Whether its panels are the whole operand's, so that no block fills them."""
    is_whole: bool = False
    """Whether a prologue fills the tiles of all K iterations."""

    @property
    def role(self) -> str:
        return self.input.role

    def in_order(self, transposed: bool) -> "OperandTile":
        if transposed == self.transposed:
            return self
        return replace(self, transposed=transposed, shape=self.shape[::-1])

    @property
    def loaded_bytes_each(self) -> float:
        size = dtypes.size(self.factor.dtype)
        return size if self.factor.plain else min(size, self.factor.bytes_each)


@dataclass
class Specialisation:
    """The groups of a block, if they have roles."""

    roles: Roles
    teams: int
    producers: int
    """Groups that only copy."""
    may_use_bulk: bool
    bulk: set[str] = field(default_factory=set)
    """The operands that a bulk copy fills."""
    producer_registers: int = 40
    stage_bytes: int = 0


@dataclass
class Tiling:
    """A group is the lanes that issue the intrinsic together; a block holds a grid of groups."""

    intrinsic: Intrinsic
    a: OperandTile
    b: OperandTile
    fusion: Fusion
    """With its rows and columns as they are tiled."""
    groups: tuple[int, int]
    block_loops: list["Loop"]
    depth_loop: "Loop"
    """Over tiles of the reduction."""
    group_loops: list["Loop"]
    step_loop: "Loop"
    """Over the intrinsic's depths in one tile."""
    tiles: tuple[int, int]
    """Blocks along the rows and along the columns."""
    band: int
    """Neighbouring blocks that lie in one column."""
    parts: int
    """Of the reduction, each summed by blocks of its own, which a second kernel adds up."""
    cluster_parts: int = 1
    """Or else so many, which the blocks of a cluster add up themselves."""
    interleaved: bool = False
    """Whether neighbouring blocks lie in different batches instead."""
    further: Sequence[OperandTile] = ()
    """Of positions or scales."""
    specialisation: Specialisation | None = None
    loads_through_registers: bool = False
    unpacked_run: int = 0
    """On a CPU that reads a where it lies, what the length of its runs is a multiple of."""
    is_persistent: bool = False
    unplaced: set[str] = field(default_factory=lambda: {"operands", "sums"})

    @property
    def flipped(self) -> bool:
        """Whether rows, not columns, run along the output's memory."""
        return self.fusion.is_flipped

    @property
    def iterations(self) -> int:
        """Of one block's K loop."""
        return self.depth_loop.extent // self.cluster_parts

    @property
    def whole_bytes(self) -> int:
        """Of the tiles that a prologue fills."""
        rows, depth = self.b.shape
        return self.b.is_whole * self.iterations * rows * depth * dtypes.size(self.b.operand.dtype)

    @property
    def inputs(self) -> list[OperandTile]:
        return [self.a, self.b, *self.further]

    def blocks_in_memory(self, teams: int) -> int:
        """How many blocks with so many sets of consumers have room in a core's tensor memory."""
        repeats, groups = (self.a.repeats, self.b.repeats), teams * self.group_count
        return blocks_in_memory(self.fusion, self.intrinsic, repeats, self.step_loop.extent, groups)

    @property
    def group_count(self) -> int:
        return self.groups[0] * self.groups[1]

    def bulk_for(self, dimensions: int) -> BulkCopy | None:
        """The engine that may move a box of so many dimensions, if there is one."""
        if self.specialisation is None or not self.specialisation.may_use_bulk:
            return None
        engine = self.specialisation.roles.bulk
        return engine if 0 < dimensions <= engine.max_dimensions - (self.parts > 1) else None

    @property
    def shape(self) -> tuple[int, int]:
        """Of one block's sums."""
        return self.groups[0] * self.a.strip, self.groups[1] * self.b.strip


def blocks_in_memory(
    fusion: Fusion, intrinsic: Intrinsic, repeats: tuple[int, int], steps: int, groups: int
) -> int:
    if (memory := intrinsic.memory) is None:
        return _ANY_NUMBER
    sums, passing = intrinsic.memory_columns(repeats, steps)
    each = len(fusion.contractions) * sums + fusion.operands[0] * passing
    return memory.blocks_on_core(groups * (each + memory.aligned(repeats[0] * memory.spare)))


def sum_registers(intrinsic: Intrinsic, fragments: int, hardware: Hardware) -> int:
    """From tensor memory, an epilogue takes a few fragments at a time."""
    return registers_for(intrinsic.c, _IN_EPILOGUE if intrinsic.memory else fragments, hardware)


def registers_for(operand: Operand, fragments: int, hardware: Hardware) -> int:
    return 0 if operand.dedicated else fragments * -(-operand.bytes // hardware.register_bytes)
