"""What NVIDIA's instructions do, written from the PTX manual and not from the package's layouts."""

import re
from functools import partial

import numpy as np

from autosched import dtypes
from tests.support import hopper
from tests.support.hopper import TYPES, encode_tensor_map, scalar  # noqa: F401
from tests.support.machine import complete

GROUP, IN_GROUP = np.arange(32) // 4, np.arange(32) % 4


def lookup(name):
    for pattern, run in INSTRUCTIONS.items():
        if found := re.fullmatch(pattern, name):
            return partial(run, *found.groups())
    raise AssertionError(f"no emulation of {name}")


def registers(pointer, dtype, count):
    return pointer.read(dtype, count, alignment=4)


def cp_async(size, warp, to, source, reads):
    data = source.read("uint8", int(size), warp.active & (np.asarray(reads) != 0))
    to.write(np.full_like(data, 0xFF), warp.active)
    warp.copies[-1].append(partial(to.write, data, warp.active))


def ldmatrix(count, transposing, warp, to, source):
    count = int(count)
    matrices = source.read("uint16", 8, np.arange(32) < 8 * count)[: 8 * count].reshape(count, 8, 8)
    matrices = matrices.mT if transposing else matrices
    to.write(matrices.reshape(count, 32, 2).transpose(1, 0, 2).reshape(32, -1), alignment=4)


def mma(depth, total, kind, warp, c, a, b):
    depth, total, kind = int(depth), TYPES[total], TYPES[kind]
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


def wmma_rows(pointer, stride, dtype):
    """A pointer for each half of each row. WMMA's layout is secret, so any one will do."""
    size, lanes = dtypes.size(dtype), np.arange(32)
    assert (
        np.ptp(pointer.offset) == 0 and stride * size % 16 == 0 and np.all(pointer.offset % 16 == 0)
    )
    return pointer._replace(offset=pointer.offset + (lanes // 2 * stride + lanes % 2 * 8) * size)


def wmma_load(order, kind, warp, to, source, stride):
    to.write(wmma_rows(source, stride, TYPES[kind]).read(TYPES[kind], 8), alignment=4)


def wmma_mma(a_order, b_order, types, warp, c, a, b):
    total, kind = {"f32_f32": ("f32", "f16")}.get(types) or types.split("_")[:2]
    left, right = (registers(x, TYPES[kind], 8).astype("float64").reshape(16, 16) for x in (a, b))
    product = (left if a_order == "row" else left.T) @ (right if b_order == "row" else right.T)
    sums = registers(c, TYPES[total], 8)
    c.write((sums + product.reshape(32, 8)).astype(sums.dtype), alignment=4)


def wmma_store(kind, warp, to, sums, stride):
    wmma_rows(to, stride, TYPES[kind]).write(registers(sums, TYPES[kind], 8))


def shuffle(warp, values, distance):
    assert warp.active.all(), "a shuffle without the whole warp"
    return np.broadcast_to(values, 32)[np.arange(32) ^ distance]


def fma_pairs(kind, warp, *words):
    halves = (
        np.broadcast_to(word, 32).astype("uint32").view(dtypes.as_numpy(TYPES[kind]))
        for word in words
    )
    a, b, c = (half.astype("float64") for half in halves)
    return (a * b + c).astype(dtypes.as_numpy(TYPES[kind])).view("uint32")


INSTRUCTIONS = {
    r"fma_(b?f16)x2": fma_pairs,
    r"quick_min": lambda warp, x, y: np.minimum(x, y),
    r"quick_ex2": lambda warp, x: np.exp2(x),
    r"quick_rcp": lambda warp, x: np.float32(1) / x,
    **hopper.INSTRUCTIONS,
    r"cp_async_(\d+)": cp_async,
    r"cp_async_commit": lambda warp: warp.copies.append([]),
    r"cp_async_wait_(\d+)": lambda allowed, warp: complete(warp.copies, allowed),
    r"warp_barrier": lambda warp: None,
    r"ldmatrix_sync_aligned_m8n8_x(\d)(_trans)?_shared_b16": ldmatrix,
    r"mma_sync_aligned_m16n8k(\d+)_row_col_([a-z0-9]+)_([a-z0-9]+)_.*": mma,
    r"wmma_load_[ab]_sync_aligned_(row|col)_m16n16k16_shared_(\w+)": wmma_load,
    r"wmma_mma_sync_aligned_(row|col)_(row|col)_m16n16k16_(\w+)": wmma_mma,
    r"wmma_store_d_sync_aligned_row_m16n16k16_shared_(\w+)": wmma_store,
}
