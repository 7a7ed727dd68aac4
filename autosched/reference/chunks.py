"""Working through large arrays a cache-sized piece at a time, on every core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

from autosched.hardware.cpu import usable_processors

Chunk = tuple[slice, ...]
CHUNK_ELEMENTS = 1 << 18


def for_each_chunk(
    shape: Sequence[int], work: Callable[[Chunk], None], elements: int = CHUNK_ELEMENTS
) -> None:
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        step = max(1, min(extent, elements))
        cuts.insert(0, [slice(at, min(at + step, extent)) for at in range(0, extent, step)])
        elements //= max(extent, 1)

    def quietly(chunk: Chunk) -> None:
        with np.errstate(all="ignore"):
            work(chunk)

    with ThreadPoolExecutor(min(8, usable_processors())) as pool:
        list(pool.map(quietly, product(*cuts)))
