"""What Hopper's mbarriers, TMA and wgmma do, written from the PTX manual."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from autosched.inspection.emulator.machine import (
    Array,
    Block,
    Condition,
    Pointer,
    Warp,
    complete,
    require,
)
from autosched.inspection.emulator.models import Models
from autosched.tir import dtypes

TensorMap = dict[str, Any]
LANES = np.arange(32)
_TFLOAT32 = 11
TYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "tf32": "float32", "s32": "int32",
    "s8": "int8", "u8": "uint8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "f64": "float64",
    "e2m1": "float4_e2m1fn", "s4": "int4", "u4": "uint4",
    "ue8m0": "float8_e8m0fnu", "ue4m3": "float8_e4m3fn",
}  # fmt: skip


@dataclass
class Barrier:
    expected: int
    arrived: int = 0
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, more_bytes: int = 0) -> None:
        self.arrived, self.bytes = self.arrived + arrivals, self.bytes + more_bytes
        require(self.arrived <= self.expected, "too many arrivals")
        if self.arrived == self.expected and not self.bytes:
            self.arrived, self.phase = 0, self.phase + 1


def barrier_at(warp: Warp, pointer: Pointer, block: Block | None = None) -> Barrier:
    return (block or warp.block).barriers[warp.scalar(pointer.offset)]


def init(warp: Warp, pointer: Pointer, count: int) -> None:
    warp.block.barriers[warp.scalar(pointer.offset)] = Barrier(count)


def arrive(warp: Warp, pointer: Pointer, more_bytes: int = 0) -> None:
    barrier_at(warp, pointer).update(int(warp.active.sum()), more_bytes)


def arrive_in_block(warp: Warp, pointer: Pointer, ranks: Array) -> None:
    for rank in np.broadcast_to(ranks, warp.lanes)[warp.active]:
        barrier_at(warp, pointer, warp.block.cluster[rank]).update(1)


def wait(warp: Warp, pointer: Pointer, parity: Array) -> Condition:
    barrier, parity = barrier_at(warp, pointer), warp.scalar(parity)
    return lambda: barrier.phase % 2 != parity


def signal_after_copies(warp: Warp, pointer: Pointer) -> None:
    copies, warp.copies[-1] = warp.copies[-1], []
    arrivals = partial(barrier_at(warp, pointer).update, int(warp.active.sum()))
    warp.block.background.extend([*copies, arrivals])


def swizzled(address: Array, row_bytes: int) -> Array:
    return address ^ (address >> 7 & row_bytes // 16 - 1) << 4


def to_tf32(x: Array) -> Array:
    """The nearest; of two, the even one."""
    bits = np.asarray(x, "float32").view("uint32")
    return np.where(np.isnan(x), x, ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).view("float32"))


def as_multiplied(factors: Array, kind: str) -> Array:
    """A tf32 instruction ignores the last 13 bits."""
    if kind != "tf32":
        return factors
    return (factors.astype("float32").view("uint32") >> 13 << 13).view("float32").astype("float64")


def encode_tensor_map(
    warp: Warp, tensor_map: TensorMap, dtype: str, rank: int, pointer: Pointer, *given: Array
) -> None:
    size, rest = dtypes.size(dtype), [int(each) for each in given]
    extents, strides, box = (
        rest[:rank],
        rest[rank : 2 * rank - 1],
        rest[2 * rank - 1 : 3 * rank - 1],
    )
    require(rank <= 5 and max(box) <= 256, "the box is too large")
    require(not any(each % 16 for each in (*strides, pointer.offset)), "misaligned tensor map")
    swizzle, row_bytes = 16 << rest[4 * rank], box[0] * size
    is_plain = swizzle == 16 and row_bytes % 16 == 0
    require(is_plain or row_bytes == swizzle, "the box is not as wide as its swizzle")
    tensor_map.update(size=size, at=pointer, extents=extents, strides=[size, *strides], box=box)
    tensor_map.update(swizzle=swizzle, dtype=dtype, rounds=rest[4 * rank + 3 :] == [_TFLOAT32])


def box_bytes(
    warp: Warp, tensor_map: TensorMap, corner: Sequence[Array], shared: Pointer
) -> tuple[Array, Array, Array]:
    """For each byte of a box: where it is in shared memory and in global, and if it is inside."""
    size, box, start = tensor_map["size"], tensor_map["box"], warp.scalar(shared.offset)
    require(warp.active.sum() == 1, "several lanes start one bulk copy")
    first = np.array([warp.scalar(each) for each in corner])
    require(
        start % (8 * tensor_map["swizzle"]) == first[0] * size % 16 == 0, "a misaligned bulk copy"
    )
    places = np.indices(box[::-1]).reshape(len(box), -1)[::-1].T + first
    inside = ((places >= 0) & (places < tensor_map["extents"])).all(1).repeat(size)
    elements = tensor_map["at"].offset + places @ tensor_map["strides"]
    here = swizzled(start + np.arange(inside.size), tensor_map["swizzle"])
    return here, (elements[:, None] + np.arange(size)).ravel()[inside], inside


def tma_load(blocks: str, warp: Warp, tensor_map: TensorMap, *rest: Array) -> None:
    *corner, shared, pointer = rest
    here, there, inside = box_bytes(warp, tensor_map, corner, shared)

    def land(memory: Array, barrier: Barrier) -> None:
        memory[here] = 0
        memory[here[inside]] = tensor_map["at"].memory[there]
        if tensor_map["rounds"]:
            memory[here] = to_tf32(memory[here].view("float32")).view("uint8")
        barrier.update(more_bytes=-here.size)

    for block in warp.block.cluster if int(blocks) > 1 else [warp.block]:
        memory = block.memory["shared"].memory
        memory[here] = 0xFF
        warp.block.background.append(partial(land, memory, barrier_at(warp, pointer, block)))


def flushed(values: Array) -> Array:
    is_float = values.dtype.kind == "f"
    return (
        np.where(abs(values) < np.finfo(values.dtype).tiny, values * 0, values)
        if is_float
        else values
    )


def tma_store(operation: str, warp: Warp, tensor_map: TensorMap, *rest: Array) -> None:
    *corner, shared = rest
    here, there, inside = box_bytes(warp, tensor_map, corner, shared)

    def land() -> None:
        memory, new = tensor_map["at"].memory, shared.memory[here[inside]]
        if operation == "add":
            old, new = (flushed(x.view(tensor_map["dtype"])) for x in (memory[there], new))
            new = flushed(old + new).view("uint8")
        memory[there] = new

    warp.stores[-1].append(land)
    warp.stores.append([])


def described(
    warp: Warp, descriptor: Pointer, dtype: str, rows: int, depth: int, transposed: str
) -> Callable[[], Array]:
    """A function that reads the (rows, depth) matrix at a descriptor."""
    low, high = (warp.scalar(word) for word in descriptor.read("uint32", 2).T)
    return matrix_at(warp.shared, low, high, dtype, (rows, depth), transposed == "1")


def matrix_at(
    elements: Array, low: int, high: int, dtype: str, shape: tuple[int, int], transposed: bool
) -> Callable[[], Array]:
    """The same, from the bytes of a block's shared memory and the descriptor's words."""
    start, leading, stride = (low & 0x3FFF) * 16, (low >> 16 & 0x3FFF) * 16, (high & 0x3FFF) * 16
    row_bytes, size = {1: 128, 2: 64, 3: 32}[high >> 30], dtypes.size(dtype)
    own, k = np.indices(shape)
    if transposed:
        panel, within = np.divmod(own * size, row_bytes)
        offset = panel * leading + within + k // 8 * stride + k % 8 * row_bytes
    else:
        require(shape[1] * size <= row_bytes, "an instruction is deeper than its swizzle")
        offset = own // 8 * stride + own % 8 * row_bytes + k * size
    elements = elements[: elements.size // size * size].view(dtypes.as_numpy(dtype))
    return lambda: elements[swizzled(start + offset, row_bytes) // size]


def multiplied(left: Array, right: Array, metadata: Pointer | None) -> Array:
    """A warp's 16 rows times all columns. With metadata, each element of a picks one of four."""
    if metadata is None:
        return left @ right
    words, depth = metadata.read("uint32")[:, 0].astype("int64"), left.shape[1]
    row, kept = np.indices(left.shape)
    if depth == 16:  # The first two lanes of four each have half of the K of two rows.
        lane, index = row % 8 * 4 + kept // 8, row // 8 * 8 + kept % 8
    else:
        lane, index = row % 8 * 4 + row // 8 + kept // 16 * 2, kept % 16
    position = words[lane] >> 2 * index & 3
    require((position[:, ::2] < position[:, 1::2]).all(), "sparse metadata that is not ordered")
    return (left[:, :, None] * right[kept // 2 * 4 + position]).sum(1)


def wgmma(
    n: str,
    k: str,
    total: str,
    a_type: str,
    b_type: str,
    flags: str,
    fresh: str | None,
    warp: Warp,
    c: Pointer,
    a: Pointer,
    b: Pointer,
    metadata: Pointer | None = None,
) -> None:
    columns, depth, first = int(n), int(k) >> bool(metadata), warp.number % 4 * 16
    read_b = described(warp, b, TYPES[b_type], columns, int(k), flags[-1])
    read_a = described(warp, a, TYPES[a_type], 64, depth, flags[0]) if len(flags) == 2 else None

    def held_a() -> Array:
        packed, left = depth // 8, np.zeros((16, depth))
        for i, values in enumerate(a.read(TYPES[a_type], 4 * packed, alignment=4).T):
            column = LANES % 4 * packed + i % packed + depth // 2 * (i >= 2 * packed)
            left[LANES // 4 + 8 * (i // packed % 2), column] = values
        return left

    def multiply() -> None:
        left = read_a()[first : first + 16] if read_a else held_a()
        both = left.astype("float64"), read_b().astype("float64").T
        left, right = map(as_multiplied, both, (a_type, b_type))
        product = multiplied(left, right, metadata)
        i = np.arange(columns // 2)
        mine = product[
            LANES[:, None] // 4 + i // 2 % 2 * 8, i // 4 * 8 + LANES[:, None] % 4 * 2 + i % 2
        ]
        sums = c.read(TYPES[total], columns // 2, alignment=4)
        c.write((mine if fresh else sums + mine).astype(sums.dtype), alignment=4)

    warp.defer(multiply)


def cluster_barrier(warp: Warp) -> Condition:
    cluster = warp.block.cluster
    return cluster[0].meet("cluster", len(cluster) * warp.block.warps)


def read_in_block(bits: str, warp: Warp, pointer: Pointer, rank: int) -> Array:
    memory = warp.block.cluster[warp.scalar(rank)].memory["shared"].memory
    return pointer.into(memory).read(f"uint{bits}", 1, warp.active)[:, 0]


def draw(warp: Warp, pointer: Pointer) -> Array:
    require(warp.active.sum() == 1, "several lanes draw one ticket")
    old = pointer.read("int32", 1, warp.active)
    pointer.write(old + 1, warp.active)
    return old[:, 0]


def prefetch_bytes(warp: Warp, pointer: Pointer, size: Array) -> None:
    require(warp.scalar(size) > 0 and warp.scalar(size) % 16 == 0, "a prefetch of an odd size")
    pointer.read("uint8", warp.scalar(size), warp.active, alignment=1)


INSTRUCTIONS: Models = {
    r"release_dependents": lambda warp: None,
    r"await_predecessor": lambda warp: True,
    r"prefetch_bytes": prefetch_bytes,
    r"draw": draw,
    r"read_in_block_(\d+)": read_in_block,
    r"publish|tma_warm|wgmma_fence|hold_\w+|setmaxnreg_\w+": lambda warp, *_: None,
    r"runtime\.cuTensorMapEncodeTiled": encode_tensor_map,
    r"uniform": Warp.scalar,
    r"descriptor_base": lambda warp, pointer: warp.scalar(pointer.offset) >> 4,
    r"group_barrier": lambda warp, _: warp.block.meet(warp.number // 4, 4),
    r"cluster_barrier": cluster_barrier,
    r"mbarrier_init": init,
    r"mbarrier_(?:arrive|expect)": arrive,
    r"mbarrier_arrive_in_block": arrive_in_block,
    r"mbarrier_wait": wait,
    r"cp_async_signal": signal_after_copies,
    r"tma_load_\dd_to_(\d)(?:_evict_first)?": tma_load,
    r"tma_(store|add)_\dd": tma_store,
    r"tma_wait_(\d)": lambda allowed, warp: complete(warp.stores, allowed),
    r"wgmma_mma_async(?:_sp)?_sync_aligned_m64n(\d+)k(\d+)_(\w+?)_(\w+?)_(\w+?)_t(\d+)(_fresh)?": (
        wgmma
    ),
    r"wgmma_commit": Warp.commit,
    r"wgmma_wait_(\d)": lambda allowed, warp: warp.complete(allowed),
}
