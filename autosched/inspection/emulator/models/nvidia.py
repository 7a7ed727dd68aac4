"""What NVIDIA's instructions do, written from the PTX manual and not from the package's layouts."""

from functools import partial

import numpy as np

from autosched.inspection.emulator.machine import Array, Pointer, Warp, complete, require
from autosched.inspection.emulator.models import Models
from autosched.inspection.emulator.models.hopper import TYPES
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


def mma(k: str, total: str, kind: str, warp: Warp, c: Pointer, a: Pointer, b: Pointer) -> None:
    depth, total, kind = int(k), TYPES[total], TYPES[kind]
    packed = 4 // dtypes.size(kind)
    left, right = np.zeros((16, depth)), np.zeros((depth, 8))
    for i, values in enumerate(registers(a, kind, 4 * packed).T):
        row = GROUP + 8 * (i // packed % 2)
        left[row, IN_GROUP * packed + i % packed + depth // 2 * (i >= 2 * packed)] = values
    for i, values in enumerate(registers(b, kind, 2 * packed).T):
        right[IN_GROUP * packed + i % packed + depth // 2 * (i >= packed), GROUP] = values
    product = left @ right
    mine = np.stack([product[GROUP + 8 * (i >= 2), IN_GROUP * 2 + i % 2] for i in range(4)], 1)
    sums = registers(c, total, 4)
    c.write((sums + mine).astype(sums.dtype), alignment=4)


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
    r"__longlong_as_double": lambda warp, bits: np.int64(bits).view("float64"),
    r"quick_min": lambda warp, x, y: np.minimum(x, y),
    r"quick_ex2": lambda warp, x: flushed(np.exp2(flushed(x))),
    r"quick_rcp": lambda warp, x: flushed(np.float32(1) / flushed(x)),
    r"quick_rounded": lambda warp, x: x.astype(dtypes.as_numpy("bfloat16")).astype("float32"),
    r"quick_lg2": lambda warp, x: np.log2(x),
    r"fma": lambda warp, a, b, c: (np.longdouble(a) * b + c).astype(np.result_type(a)),
    r"cp_async_(\d+)(?:_cached)?": cp_async,
    r"cp_async_commit": lambda warp: warp.copies.append([]),
    r"cp_async_wait_(\d+)": lambda allowed, warp: complete(warp.copies, allowed),
    r"warp_barrier": lambda warp: None,
    r"ldmatrix_sync_aligned_m8n8_x(\d)(_trans)?_shared_b16": ldmatrix,
    r"mma_sync_aligned_m(8|16)n8k(\d+)_row_col_f64_.*": mma_doubles,
    r"mma_sync_aligned_m16n8k(\d+)_row_col_([a-z0-9]+)_([a-z0-9]+)_.*": mma,
    r"wmma_load_[ab]_sync_aligned_(row|col)_m16n16k16_shared_(\w+)": wmma_load,
    r"wmma_mma_sync_aligned_(row|col)_(row|col)_m16n16k16_(\w+)": wmma_mma,
    r"wmma_store_d_sync_aligned_row_m16n16k16_shared_(\w+)": wmma_store,
}
