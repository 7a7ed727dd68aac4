"""The description of a processor that every other part works from."""

import json
from dataclasses import dataclass

from tvm.target import Target


@dataclass(frozen=True)
class Hardware:
    """A core is a CPU core or a GPU multiprocessor. Rates are rough: they only order guesses."""

    kind: str
    """"cpu" or "cuda"."""
    name: str
    arch: str
    features: frozenset[str]
    cores: int
    lanes: int
    """Threads that execute an instruction together; 1 on a CPU."""
    max_threads: int
    """Threads in one block; 1 on a CPU."""
    threads_per_core: int
    register_bytes: int
    registers: int
    """Registers that one thread can name."""
    registers_per_core: int
    tile_bytes: int
    """Fast memory for one block's tiles: shared memory, or the core's own cache."""
    tile_bytes_per_core: int
    vector_bytes: int
    """The widest load of one thread."""
    cache_bytes: int
    """The last-level cache."""
    bytes_per_cycle: float
    """What one core can draw from the last-level cache."""
    target_json: str

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def aligns_vectors(self) -> bool:
        """Whether a vector access must start at a multiple of its size."""
        return self.is_gpu

    @property
    def target(self) -> Target:
        return Target(json.loads(self.target_json))
