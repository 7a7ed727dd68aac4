"""What the tiling driver and the lowering know about an instruction."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from tvm import tirx

from autosched.hardware import Hardware
from autosched.intrinsics.roles import Roles
from autosched.intrinsics.tensor_memory import TensorMemory
from autosched.layout import Layout, TileMemory
from autosched.tir import dtypes, ir


@dataclass(frozen=True)
class Fragment:
    """One lane's registers for one operand of one instruction."""

    buffer: ir.Buffer
    offset: ir.Expr
    transposed: bool = False
    """Whether its tile lies in memory as (depth, row) or (depth, column)."""
    count: int = 1
    """Of sums: how many fragments, side by side, the one instruction computes."""
    fresh: ir.Expr = False
    """Of asynchronous sums: whether the instruction replaces them, instead of adding to them. In
    tensor memory that may be an expression."""
    address: ir.Expr = None
    """Where it is in tensor memory, if the instruction reads it from there."""
    spare: ir.Expr = None
    """Of such sums: the address of the columns that `emit` has for itself."""

    def __getitem__(self, value: ir.Expr) -> ir.Expr:
        return self.buffer[self.offset + value]

    @property
    def pointer(self) -> ir.Expr:
        return tirx.address_of(self[0])

    def vector(self, length: int, at: ir.Expr = 0) -> ir.Expr:
        start = ir.cast("int32", self.offset + at)
        return tirx.BufferLoad(self.buffer, [tirx.Ramp(start, 1, length)])

    def store(self, value: ir.Expr, at: ir.Expr = 0) -> ir.Stmt:
        """Write a scalar or a vector."""
        index = ir.cast("int32", self.offset + at)
        length = value.ty.dtype.lanes
        index = index if length == 1 else tirx.Ramp(index, 1, length)
        return tirx.BufferStore(self.buffer, value, [index])


@dataclass(frozen=True)
class MatrixLoad:
    """An instruction with which the lanes load a little tile from fast memory together."""

    name: str
    addressed: Layout
    """The consecutive elements that each lane points at."""
    delivered: Layout
    """The elements that each lane receives."""
    emit: Callable[[Fragment, ir.Expr], ir.Stmt]
    """Takes the destination and the lane's pointer."""


@dataclass(frozen=True)
class AsyncCopy:
    """A copy from global to fast memory that bypasses the registers and completes later."""

    name: str
    requires: frozenset[str]
    sizes: tuple[int, ...]
    """Bytes that a thread can move at once, aligned to as many."""
    emit: Callable[[ir.Expr, ir.Expr, int, ir.Expr], ir.Stmt]
    """Takes the destination, the source, the size, and a condition under which it reads;
    otherwise it writes zeros."""
    commit: Callable[[], ir.Stmt]
    """Closes a group of copies."""
    wait: Callable[[int], ir.Stmt]
    """Waits until no more than so many groups are in flight."""
    signal: Callable[[ir.Expr], ir.Stmt]
    """Arrives at a barrier once the thread's copies so far have landed."""
    emit_cached: Callable[[ir.Expr, ir.Expr, int, ir.Expr], ir.Stmt] | None = None
    """As `emit`, but keeping the source in the core's own cache, for windows that overlap."""

    def settle(self) -> ir.Stmt:
        return ir.sequence([self.commit(), self.wait(0)])


@dataclass(frozen=True)
class Opaque:
    """A fragment whose layout the vendor does not publish, so that only `move` can touch it."""

    values: int
    """Elements of storage in each lane."""
    move: Callable[[Fragment, ir.Expr, int], ir.Stmt]
    """Loads an input, or stores a sum. Takes the fragment, a pointer and the row stride."""
    padding: int = 0
    """Bytes after each row in fast memory that keep `move` free of bank conflicts."""
    resume: Callable[[Fragment, ir.Expr, int], ir.Stmt] | None = None
    """Of sums on a CPU, which rest in memory between iterations: loads what `move` stored."""
    clear: Callable[[Fragment], ir.Stmt] | None = None
    """Of sums on a CPU: sets them to zero."""


@dataclass(frozen=True)
class Described:
    """An input that the instruction reads from its tile; the fragment only says where."""

    values: int
    """32-bit words in a description."""
    transposes: bool
    """Whether the tile may have depth before its own axis."""
    arrange: Callable[[int, int, int, int], TileMemory | None]
    """The layout that it needs, given rows, columns, element size and the widest panel."""
    describe: Callable[[Fragment, ir.Expr, ir.Expr, TileMemory], ir.Stmt]
    """Takes a pointer, and the bytes from there to the fragment's corner."""


@dataclass(frozen=True)
class Asynchrony:
    """How to order instructions that run in the background."""

    begin: Callable[[], ir.Stmt]
    """Comes between other uses of their registers and a batch of them."""
    commit: Callable[[], ir.Stmt]
    wait: Callable[[int], ir.Stmt]
    """Until no more than so many batches are running."""
    hold: Callable[[Fragment], ir.Stmt]
    """Keeps the compiler from moving uses of a fragment of sums across this point."""


@dataclass(frozen=True)
class Operand:
    dtype: str
    fragment: Layout | Opaque | Described
    """Coordinates are (row, depth) for a, (column, depth) for b and (row, column) for c."""
    loads: tuple[MatrixLoad, ...] = ()
    """Tried in order; plain loads serve where none fits."""
    scope: str = "global"
    """The storage scope of the tile that fragments are read from."""
    interleave: int = 0
    """On a CPU, if the tile must be packed: the depths of a row or column that lie side by side."""
    dedicated: int = 0
    """If its fragments have a class of registers to themselves, how many of them that holds."""
    rounded: Callable[[ir.Expr], ir.Expr] | None = None
    """If the instruction cuts off an element's last bits: the nearest value that loses nothing."""

    @property
    def orders(self) -> tuple[bool, ...]:
        """Whether its tile may be transposed, as the possible answers."""
        fixed = isinstance(self.fragment, Described) and not self.fragment.transposes
        return (False,) if fixed else (False, True)

    @cached_property
    def bytes(self) -> int:
        """Of its elements, in each lane."""
        in_place = isinstance(self.fragment, Described)
        return 0 if in_place else -(-self.fragment.values * dtypes.bits(self.dtype) // 8)


class BlockScales(NamedTuple):
    """Factors of a and b, each of which serves a block of neighbouring depths."""

    block: int
    a: Operand
    """Coordinates are (row, block)."""
    b: Operand


class Input(NamedTuple):
    """One of the tiles that an instruction reads."""

    role: str
    axis: int
    """0 if it goes with the rows, 1 if with the columns."""
    operand: Operand
    depth: int
    """Its extent along K, in one instruction."""

    @property
    def is_further(self) -> bool:
        """Whether it holds positions or scales."""
        return self.role not in ("a", "b")

    @property
    def is_coded(self) -> bool:
        """Whether its tile holds words of integers, whose bits are its elements."""
        return self.is_further or dtypes.bits(self.operand.dtype) < 8

    @property
    def is_picked(self) -> bool:
        """Whether lanes pick its elements out of those words, into registers of 32 bits."""
        return self.is_further and isinstance(self.operand.fragment, Layout)

    @property
    def orders(self) -> tuple[bool, ...]:
        return (False,) if self.is_coded and not self.is_picked else self.operand.orders

    def in_word(self, word: str) -> int:
        """Its elements in each of a tile's, which have this dtype."""
        return dtypes.bits(word) // dtypes.bits(self.operand.dtype) if self.is_coded else 1

    def stored_as(self, word: str) -> Operand:
        """The operand as a tile of such words has it."""
        if self.is_picked:
            return replace(self.operand, dtype=word)
        return _in_words(self.operand, word, self.in_word(word)) if self.is_coded else self.operand


@cache
def _in_words(operand: Operand, word: str, count: int) -> Operand:
    layout = operand.fragment
    loads = tuple(
        replace(x, addressed=x.addressed.in_words(count), delivered=x.delivered.in_words(count))
        for x in operand.loads
    )
    fragment = layout.in_words(count) if isinstance(layout, Layout) else layout
    return replace(operand, dtype=word, fragment=fragment, loads=loads)


PairFma = Callable[[str, ir.Expr, ir.Expr, ir.Expr], ir.Expr]
"""Given a dtype of 16 bits, a * b + c on both halves of three uint32 words."""


@dataclass(frozen=True)
class QuickMath:
    """Of float32, within two units in the last place, and with denormals flushed."""

    exp2: Callable[[ir.Expr], ir.Expr]
    reciprocal: Callable[[ir.Expr], ir.Expr]
    minimum: Callable[[ir.Expr, ir.Expr], ir.Expr]
    """Exact, and NaN if either is."""
    log2: Callable[[ir.Expr], ir.Expr]
    """It takes denormals too. Between 0.5 and 2, its error is an absolute 2⁻²²."""
    rounded: Callable[[ir.Expr], ir.Expr]
    """Exact: to bfloat16 and back."""


@dataclass(frozen=True)
class Setup:
    """What a CPU needs around an instruction's use."""

    enter: Callable[[], ir.Stmt]
    """Runs on a thread before each block."""
    leave: Callable[[], ir.Stmt]
    permit: Callable[[], ir.Expr] | None = None
    """Asks the system before any block starts, and is true if the instruction may be used."""


def block_barrier() -> ir.Stmt:
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


@dataclass(frozen=True)
class Intrinsic:
    """An instruction that computes c[row, column] += a[row, depth] * b[column, depth]."""

    name: str
    """Stored in logs, so it must keep its meaning."""
    shape: tuple[int, int, int]
    """Rows, columns and depth, which counts the products that each sum gains."""
    a: Operand
    b: Operand
    c: Operand
    emit: Callable[..., ir.Stmt]
    """Takes the fragments of c, a and b, and then those of any positions or scales."""
    requires: frozenset[str]
    """Hardware features."""
    rate: float
    """Roughly, multiply-adds that a core does in a cycle with it."""
    _: KW_ONLY
    lanes: int = 1
    """Threads that issue it together."""
    copies: tuple[AsyncCopy, ...] = ()
    """Ways for operands to reach their scope, beside plain loads and stores."""
    lane_barrier: Callable[[], ir.Stmt] = block_barrier
    """Orders accesses to fast memory among its lanes."""
    widths: tuple[int, ...] = ()
    """If one instruction can do several tiles side by side, how many it can."""
    asynchrony: Asynchrony | None = None
    roles: Roles | None = None
    """An asynchronous instruction is fed by groups that only copy."""
    positions: Operand | None = None
    """If a is 2:4 sparse: for each of its elements, which of four depths of b it multiplies. So b
    is twice as deep as the shape says."""
    scales: BlockScales | None = None
    memory: TensorMemory | None = None
    """If its sums lie there. The layouts of c and a are those in which they are moved."""
    blocks: int = 1
    """2 if it runs on a pair of blocks, each with its own rows and half of b's columns. The first
    issues it, and the shape is one block's."""
    confirmed: bool = True
    """Whether its family has been checked on hardware. An untuned build keeps to those."""
    short_sums: bool = False
    """Whether it adds with fewer bits than c has, so that it must start afresh on every tile."""
    approximate: bool = False
    """Whether it drops bits of its inputs, which the user must allow."""
    pair_fma: PairFma | None = None
    """Speeds up operands that are computed as their fragments are read."""
    quick: QuickMath | None = None
    """Speeds up the work between two of its products."""
    setup: Setup | None = None
    biased: bool = False
    """On a CPU: whether it also adds a term that depends on a alone, as it does if b is offset to
    change its signedness. Its result for a b of zeros is then taken off the sums."""
    spare_registers: int = 0
    """Those that `emit` needs beside its fragments."""
    mnemonic: str = ""
    """A regular expression that finds the instruction in a kernel's assembly."""
    models: Mapping[str, Callable[..., Any]] = field(default_factory=dict, compare=False)
    """For `check_intrinsic`: what the functions that it calls do, by a pattern of their names."""

    def __post_init__(self) -> None:
        # The checks are written in terms of these records.
        from autosched.intrinsics.validation import validate

        validate(self)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """In the order in which `emit` takes them."""
        depth, further = self.shape[2], []
        if self.positions:
            further.append(Input("positions", 0, self.positions, depth))
        if self.scales:
            block, *sides = self.scales
            further += (Input(f"scale_{'ab'[n]}", n, sides[n], depth // block) for n in range(2))
        b = Input("b", 1, self.b, 2 * depth if self.positions else depth)
        return Input("a", 0, self.a, depth), b, *further

    @cached_property
    def is_encoded(self) -> bool:
        """Whether it decodes its operands itself."""
        return any(each.is_coded for each in self.inputs)

    @property
    def encoding(self) -> str:
        """What it multiplies, in words."""
        scales = self.scales and f" with a {self.scales.a.dtype} scale for each {self.scales.block}"
        sparse = "2:4 sparse " * bool(self.positions)
        return f"{sparse}{self.a.dtype} by {self.b.dtype}{scales or ''}"

    def memory_columns(self, repeats: tuple[int, int], steps: int) -> tuple[int, int]:
        """In tensor memory: of one group's sums, and of a K iteration of a if it passes through."""
        sums = repeats[0] * repeats[1] * self.c.fragment.values
        passing = repeats[0] * steps * self.a.bytes // 4
        return TensorMemory.aligned(sums), TensorMemory.aligned(passing)

    @property
    def pools_inputs(self) -> bool:
        """Whether a lane's sums take inputs that only other lanes hold, as in a matrix core."""
        held = self.a.fragment
        return self.lanes > 1 and not (isinstance(held, Layout) and (0, 0) in held.lane_bits)

    def mismatch(self, a: str, b: str, total: str, hardware: Hardware) -> str | None:
        """Why it cannot sum products of such dtypes on this hardware, if it cannot."""
        if missing := self.requires - hardware.features:
            return f"needs {', '.join(sorted(missing))}"
        if self.is_encoded:
            return f"takes {self.encoding}"
        if not (dtypes.holds(self.a.dtype, a) and dtypes.holds(self.b.dtype, b)):
            return f"multiplies {self.a.dtype} by {self.b.dtype}, not {a} by {b}"
        return self.sums_mismatch(total)

    def sums_mismatch(self, total: str) -> str | None:
        same_kind = dtypes.is_float(total) == dtypes.is_float(self.c.dtype)
        if not (same_kind and dtypes.holds(self.c.dtype, total)):
            return f"sums in {self.c.dtype}, not {total}"
        return None


def quick_math_on(hardware: Hardware, intrinsics: Iterable[Intrinsic]) -> QuickMath | None:
    """The approximations that the hardware has, as far as the intrinsics tell."""
    return next((x.quick for x in intrinsics if x.quick and x.requires <= hardware.features), None)
