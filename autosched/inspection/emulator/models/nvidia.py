"""What NVIDIA's instructions do, written from the PTX manual and not from the package's layouts."""

from functools import partial

import numpy as np

from autosched.inspection.emulator.machine import Array, Pointer, Warp, complete, require
from autosched.inspection.emulator.models import Models
from autosched.inspection.emulator.models.hopper import TYPES, as_multiplied, multiplied, to_tf32
from autosched.tir import dtypes

GROUP, IN_GROUP = np.arange(32) // 4, np.arange(32) % 4


def registers(pointer: Pointer, dtype: str, count: int) -> Array:
    return pointer.read(dtype, count, alignment=4)


def cp_async(size: str, warp: Warp, to: Pointer, source: Pointer, reads: Array) -> None:
    data = source.read("uint8", int(size), warp.active & (np.asarray(reads) != 0))
    to.write(np.full_like(data, 0xFF), warp.active)
    warp.copies[-1].append(partial(to.write, data, warp.active))


def ldmatrix(
    number: str, transposing: str | None, warp: Warp, to: Pointer, source: Pointer
) -> None:
    count = int(number)
    matrices = source.read("uint16", 8, np.arange(32) < 8 * count)[: 8 * count].reshape(count, 8, 8)
    matrices = matrices.mT if transposing else matrices
    to.write(matrices.reshape(count, 32, 2).transpose(1, 0, 2).reshape(32, -1), alignment=4)


def unpacked(octets: Array, dtype: str) -> Array:
    """The elements in rows of bytes. Of two in a byte, the first is the lower."""
    if dtypes.bits(dtype) >= 8:
        return np.ascontiguousarray(octets).view(dtypes.as_numpy(dtype)).astype("float64")
    codes = np.stack([octets & 15, octets >> 4], -1).reshape(len(octets), -1)
    return dtypes.values_by_code(dtype)[codes]


def scales_of(codes: Array, kind: str) -> Array:
    require(kind == "ue8m0" or (codes < 128).all(), "a ue4m3 scale has its top bit set")
    return dtypes.values_by_code(TYPES[kind])[codes]


def factors(kind: str, a: Pointer, b: Pointer, b_words: int = 2) -> tuple[Array, Array]:
    """Of a 16 × 8 product."""
    packed = 32 // dtypes.bits(dtype := TYPES[kind])
    left, right = np.zeros((16, 8 * packed)), np.zeros((4 * b_words * packed, 8))
    for i, values in enumerate(unpacked(registers(a, "uint8", 16), dtype).T):
        row = GROUP + 8 * (i // packed % 2)
        left[row, IN_GROUP * packed + i % packed + 4 * packed * (i >= 2 * packed)] = values
    for i, values in enumerate(unpacked(registers(b, "uint8", 4 * b_words), dtype).T):
        right[IN_GROUP * packed + i % packed + 4 * packed * (i // packed), GROUP] = values
    return as_multiplied(left, kind), as_multiplied(right, kind)


def add_to(c: Pointer, total: str, product: Array) -> None:
    mine = np.stack([product[GROUP + 8 * (i >= 2), IN_GROUP * 2 + i % 2] for i in range(4)], 1)
    sums = registers(c, TYPES[total], 4)
    c.write((sums + mine).astype(sums.dtype), alignment=4)


def mma(
    k: str,
    total: str,
    kind: str,
    warp: Warp,
    c: Pointer,
    a: Pointer,
    b: Pointer,
    metadata: Pointer | None = None,
) -> None:
    left, right = factors(kind, a, b, 4 if metadata else 2)
    require(len(right) == int(k), f"no such shape of mma for {kind}")
    add_to(c, total, multiplied(left, right, metadata))


def mma_scaled(
    count: str,
    kind: str,
    scale: str,
    warp: Warp,
    c: Pointer,
    a: Pointer,
    b: Pointer,
    *given: Pointer,
) -> None:
    """With all selectors 0."""
    (left, right), rows = factors(kind, a, b), np.arange(16)
    lanes = rows % 8 * 4 + rows // 8, np.arange(8) * 4
    by_row, by_column = (
        scales_of(registers(x, "uint8", int(count))[own], scale).repeat(len(right) // int(count), 1)
        for x, own in zip(given, lanes, strict=True)
    )
    add_to(c, "f32", (left * by_row) @ (right * by_column.T))


def mma_doubles(m: str, k: str, warp: Warp, c: Pointer, a: Pointer, b: Pointer) -> None:
    halves, depth = int(m) // 8, int(k)
    left, right = np.zeros((8 * halves, depth)), np.zeros((depth, 8))
    for i, values in enumerate(registers(a, "float64", halves * depth // 4).T):
        left[GROUP + 8 * (i % halves), IN_GROUP + 4 * (i // halves)] = values
    for i, values in enumerate(registers(b, "float64", depth // 4).T):
        right[IN_GROUP + 4 * i, GROUP] = values
    product = left @ right
    mine = [product[GROUP + 8 * (i >= 2), IN_GROUP * 2 + i % 2] for i in range(2 * halves)]
    c.write(registers(c, "float64", 2 * halves) + np.stack(mine, 1), alignment=8)


def wmma_rows(pointer: Pointer, stride: int, dtype: str) -> Pointer:
    """A pointer for each half of each row. WMMA's layout is secret, so any one will do."""
    size, lanes = dtypes.size(dtype), np.arange(32)
    require(np.ptp(pointer.offset) == 0, "the lanes point at different WMMA tiles")
    require(stride * size % 16 == 0 and np.all(pointer.offset % 16 == 0), "a misaligned WMMA tile")
    return pointer + (lanes // 2 * stride + lanes % 2 * 8) * size


def wmma_load(order: str, kind: str, warp: Warp, to: Pointer, source: Pointer, stride: int) -> None:
    to.write(wmma_rows(source, stride, TYPES[kind]).read(TYPES[kind], 8), alignment=4)


def wmma_mma(
    a_order: str, b_order: str, types: str, warp: Warp, c: Pointer, a: Pointer, b: Pointer
) -> None:
    total, kind = {"f32_f32": ("f32", "f16")}.get(types) or types.split("_")[:2]
    left, right = (registers(x, TYPES[kind], 8).astype("float64").reshape(16, 16) for x in (a, b))
    product = (left if a_order == "row" else left.T) @ (right if b_order == "row" else right.T)
    sums = registers(c, TYPES[total], 8)
    c.write((sums + product.reshape(32, 8)).astype(sums.dtype), alignment=4)


def permute_bytes(warp: Warp, low: Array, high: Array, picks: Array) -> Array:
    both = np.uint64(high) << np.uint64(32) | np.uint64(low)
    places = (np.uint64(picks >> 4 * n & 7) * np.uint64(8) for n in range(4))
    return sum(np.uint32(both >> at & np.uint64(0xFF)) << 8 * n for n, at in enumerate(places))


def wmma_store(kind: str, warp: Warp, to: Pointer, sums: Pointer, stride: int) -> None:
    wmma_rows(to, stride, TYPES[kind]).write(registers(sums, TYPES[kind], 8))


def fma_pairs(kind: str, warp: Warp, *words: Array) -> Array:
    halves = (
        np.broadcast_to(word, 32).astype("uint32").view(dtypes.as_numpy(TYPES[kind]))
        for word in words
    )
    a, b, c = (half.astype("float64") for half in halves)
    return (a * b + c).astype(dtypes.as_numpy(TYPES[kind])).view("uint32")


def poll_word(warp: Warp, place: Pointer) -> Array:
    """Blocks run one after another, so a word that is still zero will stay so."""
    words = place.read("uint64", 1, warp.active)[:, 0]
    require(words[warp.active].all(), "deadlock")
    return words


def flushed(x: np.ndarray) -> np.ndarray:
    return x * (np.abs(x) >= np.finfo("float32").tiny)


INSTRUCTIONS: Models = {
    r"post_word": lambda warp, place, word: place.write(np.full(32, word, "uint64"), warp.active),
    r"poll_word": poll_word,
    r"fma_(b?f16)x2": fma_pairs,
    r"__byte_perm": permute_bytes,
    r"__longlong_as_double": lambda warp, bits: np.int64(bits).view("float64"),
    r"quick_min": lambda warp, x, y: np.minimum(x, y),
    r"quick_ex2": lambda warp, x: flushed(np.exp2(flushed(x))),
    r"quick_rcp": lambda warp, x: flushed(np.float32(1) / flushed(x)),
    r"quick_rounded": lambda warp, x: x.astype(dtypes.as_numpy("bfloat16")).astype("float32"),
    r"to_tf32": lambda warp, x: to_tf32(x),
    r"quick_lg2": lambda warp, x: np.log2(x),
    r"fma": lambda warp, a, b, c: (np.longdouble(a) * b + c).astype(np.result_type(a)),
    r"cp_async_(\d+)(?:_cached)?": cp_async,
    r"cp_async_commit": lambda warp: warp.copies.append([]),
    r"cp_async_wait_(\d+)": lambda allowed, warp: complete(warp.copies, allowed),
    r"warp_barrier": lambda warp: None,
    r"ldmatrix_sync_aligned_m8n8_x(\d)(_trans)?_shared_b16": ldmatrix,
    r"mma_sync_aligned_m(8|16)n8k(\d+)_row_col_f64_.*": mma_doubles,
    r"mma_sync_aligned_m16n8k\d+_.*_block_scale_scale_vec_(\d)X_f32_(\w+?)_.*_(\w+)": mma_scaled,
    r"mma(?:_sp_ordered_metadata)?_sync_aligned_m16n8k(\d+)_row_col_(\w+?)_(\w+?)_.*": mma,
    r"wmma_load_[ab]_sync_aligned_(row|col)_m16n16k16_shared_(\w+)": wmma_load,
    r"wmma_mma_sync_aligned_(row|col)_(row|col)_m16n16k16_(\w+)": wmma_mma,
    r"wmma_store_d_sync_aligned_row_m16n16k16_shared_(\w+)": wmma_store,
}
