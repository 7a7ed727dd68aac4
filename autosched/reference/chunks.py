"""Working through large arrays a cache-sized piece at a time, on every core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import TypeVar

import numpy as np

from autosched.hardware.cpu import usable_processors

Chunk = tuple[slice, ...]
Result = TypeVar("Result")
CHUNK_ELEMENTS = 1 << 18
_MOST_THREADS = 16


def map_chunks(
    shape: Sequence[int],
    work: Callable[[Chunk], Result],
    elements: int = CHUNK_ELEMENTS,
    callers: int = 1,
) -> list[Result]:
    """The cores are shared among so many `callers` that may be at work at once."""
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        step = max(1, min(extent, elements))
        cuts.insert(0, [slice(at, min(at + step, extent)) for at in range(0, extent, step)])
        elements //= max(extent, 1)

    def quietly(chunk: Chunk) -> Result:
        with np.errstate(all="ignore"):
            return work(chunk)

    _keep_temporaries_on_the_heap()
    chunks = list(product(*cuts))
    threads = min(min(_MOST_THREADS, usable_processors()) // max(callers, 1), len(chunks))
    if threads <= 1:
        return list(map(quietly, chunks))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(quietly, chunks))


@cache
def _keep_temporaries_on_the_heap() -> None:
    """glibc maps and unmaps every large block, until it has seen a larger one freed."""
    np.empty(31 << 20, "uint8")
