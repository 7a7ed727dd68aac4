"""Hopper's wgmma.sp: wgmma with an a that keeps two of every four elements."""

from dataclasses import replace
from functools import partial

from autosched.intrinsics import ptx
from autosched.intrinsics.nvidia_mma_sp import positions
from autosched.intrinsics.nvidia_wgmma import issue, wgmma
from autosched.intrinsics.records import Intrinsic


def _wgmma_sp(dtype: str, total: str, from_registers: bool) -> Intrinsic:
    """It sums as many products as the dense instruction, and as fast, over twice the K."""
    dense = wgmma(dtype, dtype, total, from_registers)
    rest = ".".join(
        [f"k{2 * dense.shape[2]}", *map(ptx.TYPE_NAMES.__getitem__, (total, dtype, dtype))]
    )
    return replace(
        dense,
        name=dense.name.replace("wgmma", "wgmma_sp"),
        positions=positions(dtype, warps=4),
        emit=partial(issue, rest),
        mnemonic=rf"wgmma.mma_async.sp.sync.aligned.m64n\d+{rest}",
    )


_TOTALS = {"float16": "float32", "bfloat16": "float32", "float8_e4m3fn": "float32", "int8": "int32"}

INTRINSICS = tuple(_wgmma_sp(*types, held) for types in _TOTALS.items() for held in (False, True))
