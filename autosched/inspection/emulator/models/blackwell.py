"""What tcgen05 and its tensor memory do, written from the PTX manual."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from autosched.inspection.emulator.machine import Array, Block, Pointer, Warp, require, rubbish
from autosched.inspection.emulator.models import Models
from autosched.inspection.emulator.models.hopper import barrier_at, matrix_at
from autosched.inspection.emulator.models.nvidia import scales_of, unpacked
from autosched.tir import dtypes

LANES, COLUMNS, NAME = 128, 512, "tensor memory"
FORMATS = {
    "f16": {0: "float16", 1: "bfloat16"},
    "f8f6f4": {0: "float8_e4m3fn", 1: "float8_e5m2"},
    "mxf8f6f4": {0: "float8_e4m3fn", 1: "float8_e5m2"},
    "i8": {0: "uint8", 1: "int8"},
    "mxf4": {1: "float4_e2m1fn"},
    "mxf4nvf4": {1: "float4_e2m1fn"},
}


class Allocation(NamedTuple):
    first: int
    words: Array
    """By lane and column."""


def allocate(warp: Warp, into: Pointer, columns: int) -> None:
    require(warp.active.all(), "tcgen05.alloc without the whole warp")
    require(32 <= columns <= COLUMNS and columns.bit_count() == 1, "an invalid allocation")
    require(NAME not in warp.block.borrowed, "an allocation after the permit was relinquished")
    words = rubbish(4 * LANES * columns).view("uint32").reshape(LANES, columns)
    warp.block.borrowed[NAME] = Allocation(first := COLUMNS - columns, words)
    into.write(np.full(warp.lanes, first, "int32"))


def free(warp: Warp, address: Array, columns: int) -> None:
    require(warp.active.all(), "tcgen05.dealloc without the whole warp")
    first, words = warp.block.borrowed.pop(NAME)
    require((warp.scalar(address), columns) == (first, words.shape[1]), "an invalid deallocation")


def cells(block: Block, address: int, lanes: int, columns: int) -> Array:
    require(NAME in block.borrowed, "tensor memory is used while none is allocated")
    (first, words), (lane, column) = block.borrowed[NAME], divmod(int(address), 1 << 16)
    is_inside = first <= column <= first + words.shape[1] - columns and lane + lanes <= LANES
    require(is_inside, "an access is outside the allocated tensor memory")
    return words[lane : lane + lanes, column - first : column - first + columns]


def own_cells(warp: Warp, address: Array, columns: str) -> Array:
    require(warp.active.all(), "tcgen05.ld or tcgen05.st without the whole warp")
    require(warp.scalar(address) >> 16 == warp.number % 4 * 32, "a warp reaches another's lanes")
    return cells(warp.block, warp.scalar(address), 32, int(columns))


def load(columns: str, warp: Warp, into: Pointer, address: Array) -> None:
    into.write(own_cells(warp, address, columns), alignment=4)


def store(columns: str, warp: Warp, source: Pointer, address: Array) -> None:
    words = source.read("uint32", int(columns), alignment=4)
    landed = partial(np.copyto, own_cells(warp, address, columns), words)
    warp.state.setdefault("tcgen05.st", []).append(landed)


def wait_for_stores(warp: Warp) -> None:
    require(warp.active.all(), "tcgen05.wait without the whole warp")
    for landed in warp.state.pop("tcgen05.st", ()):
        landed()


def elect(warp: Warp, _: int) -> Array:
    require(warp.active.all(), "elect.sync without the whole warp")
    return (np.arange(warp.lanes) == 0).astype("int32")


def blocks_of(warp: Warp, group: str) -> list[Block]:
    """Those that an instruction works on. It must come from one thread."""
    require(warp.active.sum() == 1, "several lanes issue one tcgen05 instruction")
    cluster = warp.block.cluster
    require(group == "1" or len(cluster) == 2, "cta_group::2 without a pair of blocks")
    return [warp.block] if group == "1" else cluster


def commit(group: str, blocks: str, warp: Warp, pointer: Pointer) -> None:
    blocks_of(warp, group)
    told = warp.block.cluster if int(blocks) > 1 else [warp.block]
    arrivals = [partial(barrier_at(warp, pointer, block).update, 1) for block in told]
    warp.block.background.extend([*warp.products[-1], *arrivals])
    warp.products[-1] = []


def copy(group: str, warp: Warp, *given: Array) -> None:
    """32 rows of 16 bytes, to each quarter of the lanes."""
    address, low, high = map(warp.scalar, given)
    require(high >> 14 == 1, "the model knows only descriptors without a swizzle")
    row, byte = np.indices((32, 16))
    places = (low & 0x3FFF) * 16 + row // 8 * (high & 0x3FFF) * 16 + row % 8 * 16 + byte

    def land(block: Block) -> None:
        words = block.memory["shared"].memory[places].view("uint32")
        cells(block, address, LANES, 4)[...] = np.tile(words, (4, 1))

    for block in blocks_of(warp, group):
        warp.defer(partial(land, block))


def described(
    warp: Warp, block: Block, descriptor: Pointer, dtype: str, rows: int, transposed: int
) -> Callable[[], Array]:
    """An instruction reads 32 bytes of each row."""
    low, high = (warp.scalar(x) for x in descriptor.read("uint32", 2, warp.active).T)
    require(high >> 14 & 0xFFFF == 1, "a matrix descriptor has wrong fixed bits")
    require(not transposed or dtypes.bits(dtype) >= 8, "a transposed matrix of four-bit elements")
    unit = f"uint{8 * dtypes.size(dtype)}"
    shape, memory = (rows, 32 // dtypes.size(dtype)), block.memory["shared"].memory
    read = matrix_at(memory, low, high, unit, shape, bool(transposed))
    return lambda: unpacked(read().view("uint8"), dtype)


def scales_at(block: Block, address: int, rows: int, byte: int, count: int, kind: str) -> Array:
    """Row r has its word in column r // 32, in lane r % 32 of each quarter."""
    words = cells(block, address, LANES, -(-rows // 32)).reshape(4, 32, -1)
    require((words == words[0]).all(), "scales are not the same in each quarter of the lanes")
    require(byte % count == 0, "scales are not aligned in their word")
    codes = np.ascontiguousarray(words[0].T).view("uint8").reshape(-1, 4)
    return scales_of(codes[:rows, byte : byte + count], kind)


def mma(
    group: str,
    kind: str,
    block_size: str | None,
    source: str,
    warp: Warp,
    address: Array,
    a: Array,
    b: Pointer,
    *rest: Array,
) -> None:
    blocks, (bits, fresh, *scales) = blocks_of(warp, group), map(warp.scalar, rest)
    address, a = warp.scalar(address), a if source == "shared" else warp.scalar(a)

    def field(low: int, width: int) -> int:
        return int(bits >> low & (1 << width) - 1)

    rows, columns = field(24, 5) << 4, field(17, 6) << 3
    step = len(blocks) * (16 if kind == "i8" or source == "tensor" or field(16, 1) else 8)
    require(rows == LANES * len(blocks), "the model knows only 128 rows in each block")
    require(0 < columns <= 256 and columns % step == 0, f"no tcgen05.mma has {columns} columns")
    require(field(0, 4) == field(13, 2) == field(31, 1) == 0, "sparse, saturating or negating")
    a_type, b_type = FORMATS[kind][field(7, 3)], FORMATS[kind][field(10, 3)]
    total = "float32" if scales else {1: "float32", 2: "int32"}[field(4, 2)]
    halves = [described(warp, x, b, b_type, columns // len(blocks), field(16, 1)) for x in blocks]

    def multiply(block: Block, read_a: Callable[[], Array]) -> None:
        left, right = read_a(), np.concatenate([read() for read in halves])
        if block_size:
            how = left.shape[1] // int(block_size), "ue8m0" if field(23, 1) else "ue4m3"
            by_row = scales_at(block, scales[0], LANES, field(29, 2), *how)
            by_column = scales_at(block, scales[1], columns, field(4, 2), *how)
            left = left * by_row.repeat(int(block_size), 1)
            right = right * by_column.repeat(int(block_size), 1)
        sums = cells(block, address, LANES, columns).view(total)
        sums[...] = left @ right.T + (0 if fresh else sums)

    def in_tensor_memory(block: Block) -> Array:
        require(not field(15, 1), "a transposed matrix in tensor memory")
        return unpacked(cells(block, a, LANES, 8).copy().view("uint8"), a_type)

    for block in blocks:
        read_a = (
            described(warp, block, a, a_type, LANES, field(15, 1))
            if source == "shared"
            else partial(in_tensor_memory, block)
        )
        warp.defer(partial(multiply, block, read_a))


INSTRUCTIONS: Models = {
    r"elect": elect,
    r"tcgen05_alloc_cta_group_\d": allocate,
    r"tcgen05_dealloc_cta_group_\d": free,
    r"tcgen05_ld_sync_aligned_32x32b_x(\d+)_b32": load,
    r"tcgen05_st_sync_aligned_32x32b_x(\d+)_b32": store,
    r"tcgen05_release": wait_for_stores,
    r"tcgen05_acquire": lambda warp: None,
    r"tcgen05_commit_cta_group_(\d)_to_(\d)": commit,
    r"tcgen05_cp_cta_group_(\d)_32x128b_warpx4": copy,
    r"tcgen05_mma_cta_group_(\d)_kind_(\w+?)(?:_block_scale_block(\d+))?_(shared|tensor)": mma,
}
