"""Working through large arrays a cache-sized piece at a time, on every core."""

import threading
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
_thread = threading.local()
"""Each of a pool's threads knows its `share` of the cores, for the work that it starts."""


def map_chunks(
    shape: Sequence[int],
    work: Callable[[Chunk], Result],
    elements: int = CHUNK_ELEMENTS,
) -> list[Result]:
    """Work that maps chunks of its own gets its share of the cores."""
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
    cores = getattr(_thread, "share", None) or min(_MOST_THREADS, usable_processors())
    threads = min(cores, len(chunks))
    if threads <= 1:
        return list(map(quietly, chunks))
    with ThreadPoolExecutor(
        threads, initializer=setattr, initargs=(_thread, "share", cores // threads)
    ) as pool:
        return list(pool.map(quietly, chunks))


@cache
def _keep_temporaries_on_the_heap() -> None:
    """glibc maps and unmaps every large block, until it has seen a larger one freed."""
    np.empty(31 << 20, "uint8")
