"""What Hopper's mbarriers, TMA and wgmma do, written from the PTX manual."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from autosched import dtypes
from tests.support.machine import LANES, complete

TYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "tf32": "float32", "s32": "int32",
    "s8": "int8", "u8": "uint8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2",
}  # fmt: skip


def scalar(warp, value):
    (only,) = set(np.broadcast_to(value, 32)[warp.active].tolist())
    return only


@dataclass
class Barrier:
    expected: int
    arrived: int = 0
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, more_bytes=0):
        self.arrived, self.bytes = self.arrived + arrivals, self.bytes + more_bytes
        assert self.arrived <= self.expected, "too many arrivals"
        if self.arrived == self.expected and not self.bytes:
            self.arrived, self.phase = 0, self.phase + 1


def barrier_at(warp, pointer, block=None):
    return (block or warp.block).barriers[scalar(warp, pointer.offset)]


def init(warp, pointer, count):
    warp.block.barriers[scalar(warp, pointer.offset)] = Barrier(count)


def arrive(warp, pointer, more_bytes=0):
    barrier_at(warp, pointer).update(int(warp.active.sum()), more_bytes)


def arrive_in_block(warp, pointer, ranks):
    for rank in ranks[warp.active]:
        barrier_at(warp, pointer, warp.block.cluster[rank]).update(1)


def wait(warp, pointer, parity):
    barrier, parity = barrier_at(warp, pointer), scalar(warp, parity)
    return lambda: barrier.phase % 2 != parity


def signal_after_copies(warp, pointer):
    copies, warp.copies[-1] = warp.copies[-1], []
    arrivals = partial(barrier_at(warp, pointer).update, int(warp.active.sum()))
    warp.block.background.extend([*copies, arrivals])


def swizzled(address, row_bytes):
    return address ^ (address >> 7 & row_bytes // 16 - 1) << 4


def encode_tensor_map(name, tensor_map, dtype, rank, pointer, *rest):
    size, rest = dtypes.size(dtype), [int(each) for each in rest]
    extents, strides, box = (
        rest[:rank],
        rest[rank : 2 * rank - 1],
        rest[2 * rank - 1 : 3 * rank - 1],
    )
    assert name == "runtime.cuTensorMapEncodeTiled" and rank <= 5 and max(box) <= 256
    assert not any(each % 16 for each in (*strides, pointer.offset)), "misaligned tensor map"
    assert box[0] * size == 16 << rest[-3], "the box is not as wide as its swizzle"
    tensor_map.update(size=size, at=pointer, extents=extents, strides=[size, *strides], box=box)


def box_bytes(warp, tensor_map, corner, shared):
    """For each byte of a box: where it is in shared memory and in global, and if it is inside."""
    size, box, start = tensor_map["size"], tensor_map["box"], scalar(warp, shared.offset)
    assert warp.active.sum() == 1 and start % (8 * box[0] * size) == 0
    corner = np.array([scalar(warp, each) for each in corner])
    assert corner[0] * size % 16 == 0
    places = np.indices(box[::-1]).reshape(len(box), -1)[::-1].T + corner
    inside = ((places >= 0) & (places < tensor_map["extents"])).all(1).repeat(size)
    elements = tensor_map["at"].offset + places @ tensor_map["strides"]
    here = swizzled(start + np.arange(inside.size), box[0] * size)
    return here, (elements[:, None] + np.arange(size)).ravel()[inside], inside


def tma_load(blocks, warp, tensor_map, *rest):
    *corner, shared, pointer = rest
    here, there, inside = box_bytes(warp, tensor_map, corner, shared)

    def land(memory, barrier):
        memory[here] = 0
        memory[here[inside]] = tensor_map["at"].memory[there]
        barrier.update(more_bytes=-here.size)

    for block in warp.block.cluster if int(blocks) > 1 else [warp.block]:
        memory = block.memory["shared"].memory
        memory[here] = 0xFF
        warp.block.background.append(partial(land, memory, barrier_at(warp, pointer, block)))


def tma_store(warp, tensor_map, *rest):
    *corner, shared = rest
    here, there, inside = box_bytes(warp, tensor_map, corner, shared)

    def land():
        tensor_map["at"].memory[there] = shared.memory[here[inside]]

    warp.stores[-1].append(land)
    warp.stores.append([])


def described(warp, descriptor, dtype, rows, depth, transposed):
    """A function that reads the (rows, depth) matrix at a descriptor."""
    low, high = (scalar(warp, word) for word in descriptor.read("uint32", 2).T)
    start, leading, stride = (low & 0x3FFF) * 16, (low >> 16 & 0x3FFF) * 16, (high & 0x3FFF) * 16
    row_bytes, size = {1: 128, 2: 64, 3: 32}[high >> 30], dtypes.size(dtype)
    own, k = np.indices((rows, depth))
    if transposed == "1":
        panel, within = np.divmod(own * size, row_bytes)
        offset = panel * leading + within + k // 8 * stride + k % 8 * row_bytes
    else:
        offset = own // 8 * stride + own % 8 * row_bytes + k * size
    elements = warp.block.memory["shared"].memory
    elements = elements[: elements.size // size * size].view(dtypes.as_numpy(dtype))
    return lambda: elements[swizzled(start + offset, row_bytes) // size]


def wgmma(columns, depth, total, a_type, b_type, flags, fresh, warp, c, a, b):
    columns, depth, first = int(columns), int(depth), warp.number % 4 * 16
    read_b = described(warp, b, TYPES[b_type], columns, depth, flags[-1])
    read_a = described(warp, a, TYPES[a_type], 64, depth, flags[0]) if len(flags) == 2 else None

    def held_a():
        packed, left = depth // 8, np.zeros((16, depth))
        for i, values in enumerate(a.read(TYPES[a_type], 4 * packed, alignment=4).T):
            column = LANES % 4 * packed + i % packed + depth // 2 * (i >= 2 * packed)
            left[LANES // 4 + 8 * (i // packed % 2), column] = values
        return left

    def multiply():
        left = read_a()[first : first + 16] if read_a else held_a()
        product = left.astype("float64") @ read_b().astype("float64").T
        i = np.arange(columns // 2)
        mine = product[
            LANES[:, None] // 4 + i // 2 % 2 * 8, i // 4 * 8 + LANES[:, None] % 4 * 2 + i % 2
        ]
        sums = c.read(TYPES[total], columns // 2, alignment=4)
        c.write((mine if fresh else sums + mine).astype(sums.dtype), alignment=4)

    warp.products[-1].append(multiply)


def cluster_barrier(warp):
    cluster = warp.block.cluster
    return cluster[0].meet("cluster", len(cluster) * warp.block.warps)


def read_in_block(bits, warp, pointer, rank):
    memory = warp.block.cluster[scalar(warp, rank)].memory["shared"].memory
    return pointer._replace(memory=memory).read(f"uint{bits}", 1, warp.active)[:, 0]


def draw(warp, pointer):
    assert warp.active.sum() == 1
    old = pointer.read("int32", 1, warp.active)
    pointer.write(old + 1, warp.active)
    return old[:, 0]


INSTRUCTIONS = {
    r"draw": draw,
    r"read_in_block_(\d+)": read_in_block,
    r"publish|tma_warm|wgmma_fence|hold_\w+|setmaxnreg_\w+": lambda warp, *_: None,
    r"uniform": scalar,
    r"descriptor_base": lambda warp, pointer: scalar(warp, pointer.offset) >> 4,
    r"group_barrier": lambda warp, _: warp.block.meet(warp.number // 4, 4),
    r"cluster_barrier": cluster_barrier,
    r"mbarrier_init": init,
    r"mbarrier_(?:arrive|expect)": arrive,
    r"mbarrier_arrive_in_block": arrive_in_block,
    r"mbarrier_wait": wait,
    r"cp_async_signal": signal_after_copies,
    r"tma_load_\dd_to_(\d)": tma_load,
    r"tma_store_\dd": tma_store,
    r"tma_wait_(\d)": lambda allowed, warp: complete(warp.stores, allowed),
    r"wgmma_mma_async_sync_aligned_m64n(\d+)k(\d+)_(\w+?)_(\w+?)_(\w+?)_t(\d+)(_fresh)?": wgmma,
    r"wgmma_commit": lambda warp: warp.products.append([]),
    r"wgmma_wait_(\d)": lambda allowed, warp: complete(warp.products, allowed),
}
