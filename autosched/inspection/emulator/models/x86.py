"""x86's matrix instructions, as Intel's manual defines them."""

from typing import Any

import numpy as np

from autosched.tir import dtypes

_BYTES = {"s": np.int8, "u": np.uint8}
_SMALLEST_NORMAL = 2.0**-126


def _dot_bytes(warp: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    products = unsigned.view(np.uint8).astype(np.int64) * signed.view(np.int8)
    return (total + products.reshape(*total.shape, 4).sum(-1)).astype(np.int32)


def _dot_words(warp: Any, a: Any, b: Any) -> Any:
    products = a.view(np.int16).astype(np.int64) * b.view(np.int16)
    return products.reshape(len(products), -1, 2).sum(-1).astype(np.int32)


def _system_call(warp: Any, *arguments: Any) -> int:
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if tuple(map(warp.scalar, arguments)) != (arch_prctl, request_permission, tile_data):
        raise AssertionError("an unknown system call")
    warp.state["tiles permitted"] = True
    return 0


def _configure(warp: Any, pointer: Any) -> None:
    (config,) = pointer.read("uint8", 64, alignment=1)
    widths, heights = config[16:32].view("<u2"), config[48:56]
    reserved = np.concatenate([config[1:16], config[32:48], config[56:]])
    if config[0] != 1 or reserved.any() or widths.max() > 64 or heights.max() > 16:
        raise AssertionError("the configuration of the tiles is not one of palette 1")
    warp.state["tiles"] = [np.zeros(shape, np.uint8) for shape in zip(heights, widths, strict=True)]


def _release(warp: Any) -> None:
    warp.state.pop("tiles", None)


def _tile(warp: Any, number: Any) -> Any:
    if not (warp.state.get("tiles permitted") and "tiles" in warp.state):
        raise AssertionError("a tile is used without permission, or without a configuration")
    if not 0 <= warp.scalar(number) < 8:
        raise AssertionError(f"there is no tile {warp.scalar(number)}")
    return warp.state["tiles"][warp.scalar(number)]


def _load(warp: Any, number: Any, pointer: Any, stride: Any) -> None:
    for n, row in enumerate(_tile(warp, number)):
        row[:] = (pointer + n * warp.scalar(stride)).read("uint8", len(row), alignment=1)[0]


def _store(warp: Any, number: Any, pointer: Any, stride: Any) -> None:
    for n, row in enumerate(_tile(warp, number)):
        (pointer + n * warp.scalar(stride)).write(row[None], alignment=1)


def _zero(warp: Any, number: Any) -> None:
    _tile(warp, number).fill(0)


def _three_tiles(warp: Any, numbers: tuple[Any, ...]) -> list[Any]:
    c, a, b = tiles = [_tile(warp, number) for number in numbers]
    distinct = len(set(map(warp.scalar, numbers))) == 3
    if not distinct or (c.shape, a.shape[1]) != ((len(a), b.shape[1]), 4 * len(b)):
        raise AssertionError("a product needs three different tiles whose shapes fit")
    return tiles


def _by_words(a: Any, b: Any, in_word: int) -> Any:
    """Word k of a's row m meets word n of b's row k."""
    words = a.reshape(len(a), -1, in_word), b.reshape(len(b), -1, in_word)
    return np.einsum("mki,kni->mn", *words)


def _multiply_bytes(a_sign: str, b_sign: str, warp: Any, *numbers: Any) -> None:
    c, a, b = _three_tiles(warp, numbers)
    products = _by_words(a.view(_BYTES[a_sign]).astype(np.int32), b.view(_BYTES[b_sign]), 4)
    c.view(np.int32)[:] += products


def _multiply_bfloat16(warp: Any, *numbers: Any) -> None:
    c, *factors = _three_tiles(warp, numbers)
    a, b = (_flushed(x.view(dtypes.as_numpy("bfloat16")).astype(np.float32)) for x in factors)
    c.view(np.float32)[:] = _flushed(_flushed(c.view(np.float32)) + _by_words(a, b, 2))


def _dot_bfloat16(warp: Any, total: Any, *words: Any) -> Any:
    """The odd product is added first."""
    halves = (np.ascontiguousarray(x).view(dtypes.as_numpy("bfloat16")) for x in words)
    a, b = (_flushed(x.astype(np.float32)).astype(np.float64) for x in halves)
    for first in (1, 0):
        total = _flushed((_flushed(total) + (a * b)[..., first::2]).astype(np.float32))
    return total


def _flushed(values: Any) -> Any:
    return np.where(np.abs(values) < _SMALLEST_NORMAL, np.float32(0), values)


INSTRUCTIONS: dict[str, Any] = {
    r"llvm\.x86\.avx512\.vpdpbusd\.\d+": _dot_bytes,
    r"llvm\.x86\.avx2\.pmadd\.wd": _dot_words,
    r"autosched_dpbf16ps": _dot_bfloat16,
    r"llvm\.donothing": lambda warp: None,
    r"syscall": _system_call,
    r"llvm\.x86\.ldtilecfg": _configure,
    r"llvm\.x86\.tilerelease": _release,
    r"llvm\.x86\.tileloadd(?:t1)?64": _load,
    r"llvm\.x86\.tilestored64": _store,
    r"llvm\.x86\.tilezero": _zero,
    r"llvm\.x86\.tdpb([su])([su])d": _multiply_bytes,
    r"llvm\.x86\.tdpbf16ps": _multiply_bfloat16,
}
