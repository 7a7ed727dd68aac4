"""Hopper's wgmma with float16 sums, for autosched. They take half the registers of float32's."""

import numpy as np

from autosched.intrinsics import Intrinsic, Operand, hopper, ptx
from autosched.layout import Layout


def emit(c, a, b):
    """One instruction covers `c.count` tiles of 8 columns. a and b are matrix descriptors."""
    text = (
        f"{{ .reg .pred add; setp.eq.u32 add, 0, {int(c.fresh)}; "
        ".reg .b64 a, b; mov.b64 a, $1; mov.b64 b, $2; "
        f"wgmma.mma_async.sync.aligned.m64n{8 * c.count}k16.f16.f16.f16 "
        "$0, a, b, add, 1, 1, 0, 0; }"
    )
    arguments = [ptx.registers(c, 8 * c.count, "+"), ptx.registers(a, 8), ptx.registers(b, 8)]
    return ptx.instruction(f"half_wgmma_{8 * c.count}_{int(c.fresh)}", text, arguments)


def matrix(warp, descriptor, rows):
    """From the PTX manual: where the bytes of a swizzled matrix with K innermost are."""
    low, high = (warp.scalar(word) for word in descriptor.read("uint32", 2).T)
    row_bytes, (row, byte) = 256 >> (high >> 30), np.indices((rows, 32))
    at = (low & 0x3FFF) * 16 + row // 8 * (high & 0x3FFF) * 16 + row % 8 * row_bytes + byte
    return at ^ (at >> 7 & row_bytes // 16 - 1) << 4


def model(columns, fresh, warp, c, a, b):
    """Each warp has 16 of the rows. Nothing happens before the instruction is waited for."""
    places = matrix(warp, a, 64)[warp.number % 4 * 16 :][:16], matrix(warp, b, int(columns))
    lane, value = np.indices((32, int(columns) // 2))

    def multiply():
        left, right = (warp.shared[each].view("float16").astype("float64") for each in places)
        row, column = lane // 4 + value // 2 % 2 * 8, value // 4 * 8 + lane % 4 * 2 + value % 2
        before = 0 if int(fresh) else c.read("float16", int(columns) // 2, alignment=4)
        c.write((before + (left @ right.T)[row, column]).astype("float16"), alignment=4)

    warp.defer(multiply)


def in_sums(lane, value):
    return lane // 32 * 16 + lane % 32 // 4 + value // 2 * 8, lane % 4 * 2 + value % 2


TILE = Operand("float16", hopper.described(transposes=False), scope="shared.dyn")
HALF_WGMMA = Intrinsic(
    name="example.half_wgmma",
    shape=(64, 8, 16),
    a=TILE,
    b=TILE,
    c=Operand("float16", Layout.of(128, 4, in_sums)),
    emit=emit,
    requires=frozenset({"sm_90a"}),
    rate=2048,
    lanes=128,
    copies=(ptx.CP_ASYNC,),
    lane_barrier=hopper.group_barrier,
    widths=(2, 4, 8, 16, 32),
    asynchrony=hopper.WGMMA,
    roles=hopper.ROLES,
    confirmed=False,
    mnemonic=r"wgmma\.mma_async\S*\.f16\.f16\.f16",
    models={r"half_wgmma_(\d+)_(\d)": model},
)
