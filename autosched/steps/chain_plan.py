"""The arguments of the rewrite that tiles a chain, and how its blocks share the tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.tir import ir

_WARPGROUP_FAMILY = "nvidia.wgmma."
_LEFT_OUT: tuple[str, ...]
_LEFT_OUT = ("on_cpu", "further_depths", "heads", "paged", "halves", "values_in_keys", "height")
_LEFT_OUT += ("partners", "further_columns", "slots", "ascending")


@dataclass(frozen=True)
class ChainPlan:
    """A block takes some rows, and walks their keys a tile at a time."""

    first: str
    second: str
    """The intrinsics of the two products."""
    groups: int
    repeats: int
    """Groups in a block, and intrinsic tiles of rows in each."""
    keys: int
    depth: int
    columns: int
    """Of a tile. The last two cover their whole axes."""
    stages: int
    quick: bool
    """Whether functions between the products may use the hardware's approximations."""
    store: str
    parts: int = 1
    band: int = 1
    """Batches whose blocks run together."""
    bulk: bool = False
    overlap: bool = False
    """Whether a tile's second product runs beside the next one's work in between."""
    ping_pong: bool = False
    grid: int = 0
    """Blocks that stay for many tiles; 0 for one a tile."""
    on_demand: bool = False
    """Whether those draw their next tile from a counter, rather than take tiles in turns."""
    resident: int = 1
    producer_registers: int = 0
    on_cpu: bool = False
    """Whether a block is one thread's. `repeats` then counts single rows."""
    further_depths: Sequence[int] = ()
    """Of the first products after the very first."""
    heads: int = 0
    """If not 0, so many neighbouring batches share their keys, and become rows of one."""
    paged: bool = False
    """Whether bulk copies may take keys and values a page at a time."""
    halves: bool = False
    """Whether two groups share each tile of rows, each with half of the result's columns."""
    values_in_keys: bool = False
    """Whether the values are read from a tile of keys, whose first columns they are."""
    height: int = 0
    """The rows of the intrinsics' tile. Without it they are guessed from the first one's name."""
    partners: Sequence[str] = ()
    """The second contractions of the chains that share its first products."""
    further_columns: Sequence[int] = ()
    """Of each of those."""
    slots: int = 0
    """With partners, a group's panels that bulk stores leave from."""
    ascending: bool = False
    """Whether the first tiles of rows run first."""

    @property
    def depths(self) -> list[int]:
        return [self.depth, *self.further_depths]

    @property
    def rows(self) -> int:
        """A log gives the intrinsic only by name. If a plug-in's differ, the lowering retiles."""
        atom = 1 if self.on_cpu else 64 if self.first.startswith(_WARPGROUP_FAMILY) else 16
        return self.groups * self.repeats * (self.height or atom)

    def as_logged(self) -> dict[str, Any]:
        """Older records lack the last few, and equal schedules must have equal steps."""
        return {name: x for name, x in vars(self).items() if x or name not in _LEFT_OUT}


def crossing_groups(keys: int, height: int, groups: int) -> tuple[int, int] | None:
    """Into how many shares the groups cut a crossing product's keys, and its columns."""
    down = gcd(keys // height, groups)
    return None if keys % height else (down, groups // down)


def tile_places(
    tile: Var, parts: int, row_tiles: int, band: int, ascending: bool = False
) -> list[ir.Expr]:
    """A tile's batch, part and tile of rows. Unless they are `ascending`, the last rows come first,
    since under a causal mask they take longest."""
    piece, turn = tile // (band * row_tiles) * band + tile % band, tile // band % row_tiles
    return [piece // parts, piece % parts, turn if ascending else row_tiles - 1 - turn]


def share_of(part: Axis, iterations: int) -> tuple[ir.Expr, ir.Expr]:
    """The first iteration of a part, and how many it has."""
    whole, share = (ir.cast("int32", x) for x in (iterations, -(-iterations // part.extent)))
    if part.extent == 1:
        return tirx.const(0, "int32"), whole
    return part.var * share, tirx.max(tirx.min(share, whole - part.var * share), 0)
