"""Where a block's tiles live."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.layout import TileMemory
from autosched.layout.banks import LINE_BYTES
from autosched.tir import dtypes, ir


@dataclass(frozen=True)
class Tile:
    """Equal tiles, one after another: the stages of a pipeline, or one for each group."""

    buffer: ir.Buffer
    start: int
    memory: TileMemory
    step: int
    """From one to the next; 0 if a single one serves every slot."""
    rounded: Callable[[ir.Expr], ir.Expr] | None = None
    """If its elements are to be rounded on their way in."""

    def offset(self, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return self.start + slot * self.step + self.memory.offset(row, column)

    def corner(self, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return self.start + slot * self.step + self.memory.corner(row, column)


class Arena:
    """One allocation of fast memory, seen through a flat view for each dtype."""

    def __init__(self, scope: str, alignment: int) -> None:
        self.scope, self._alignment = scope, alignment
        self.bytes = 0
        self._used = 0
        self._views: dict[str, ir.Buffer] = {}

    def reserve(self, dtype: str, memory: TileMemory, slots: int = 1) -> Tile:
        alignment = self._alignment if memory.elements > 1 else memory.bytes
        start = -(-self._used // alignment) * alignment
        self._used = start + slots * memory.bytes
        self.bytes = max(self.bytes, self._used)
        return Tile(
            self.view(dtype), start // dtypes.size(dtype), memory, memory.elements * (slots > 1)
        )

    def view(self, dtype: str) -> ir.Buffer:
        if dtype not in self._views:
            # Only a view's type matters; the arena's size is not known yet.
            self._views[dtype] = ir.new_buffer(f"tiles_{dtype}", [1 << 24], dtype, self.scope)
        return self._views[dtype]

    def release(self, first: Tile) -> None:
        """Let later tiles lie over this one and those after it."""
        self._used = first.start * first.memory.element_bytes

    def check(self, hardware: Hardware) -> None:
        if self.bytes > hardware.tile_bytes and hardware.is_gpu:
            raise ScheduleError(
                f"The tiles take {self.bytes} bytes, but {hardware.name} allows "
                f"{hardware.tile_bytes}."
            )

    def allocate(self) -> ir.Stmt:
        pool = ir.new_buffer("tiles", [self.bytes], "uint8", self.scope, self._alignment)
        views = (tirx.DeclBuffer(view, data=pool.data) for view in self._views.values())
        return ir.sequence([tirx.AllocBuffer(pool), *views])


class Panels(Arena):
    """Gives every bulk store the same slots, in which they take turns. A slot holds `rows` lines of
    shared memory."""

    def __init__(self, arena: Arena, rows: int, slots: int) -> None:
        super().__init__(arena.scope, 1)
        self._arena, self._slot_bytes = arena, rows * LINE_BYTES
        memory = TileMemory(rows, LINE_BYTES // 4, 4, LINE_BYTES // 4)
        self._start = 4 * arena.reserve("float32", memory, slots).start

    def reserve(self, dtype: str, memory: TileMemory, slots: int = 1) -> Tile:
        size = dtypes.size(dtype)
        return Tile(self._arena.view(dtype), self._start // size, memory, self._slot_bytes // size)
