"""What a scheduled stage asks of the hardware, tallied by the rules without building any IR."""

from dataclasses import dataclass, field

from autosched.hardware import Hardware

LAUNCH_CYCLES = 4000
LATENCY_CYCLES = 700
"""Of one of a block's `waits`."""


def streaming_cycles(size: float, hardware: Hardware) -> float:
    """For so many bytes of main memory, which is about four times slower than the cache."""
    return size / (hardware.cores * hardware.bytes_per_cycle / 4)


@dataclass
class ResourceEstimate:
    """Work is for one block, which on a CPU is one parallel task."""

    blocks: int = 1
    threads: int = 1
    registers: int = 0
    """For each thread."""
    tile_bytes: int = 0
    math_cycles: float = 0
    """With the core's arithmetic units kept busy."""
    move_cycles: float = 0
    """Of the core's load and store units, bank conflicts included."""
    loaded_bytes: float = 0
    stored_bytes: float = 0
    waits: float = 2
    """Round trips to memory whose latency the block does not hide by itself."""
    side_cycles: float = 0
    """Of its side kernels, as a whole."""
    slowdown: float = 1
    """A factor of its whole time, for what the roofline leaves out."""
    is_streaming: bool = False
    """Whether its time is that of reading weights once, for products of few rows."""
    bank_conflicts: int = 1
    """The worst of its accesses; 1 means none."""
    approximate: bool = False
    """Whether it uses an intrinsic that drops bits of its inputs."""
    nondeterministic: bool = False
    """Whether it adds floats by atomics."""
    notes: dict[str, float] = field(default_factory=dict)
    """Anything else that the cost model should see."""

    def excess(self, hardware: Hardware) -> str | None:
        """The limit that it exceeds, if any."""
        if self.threads > hardware.max_threads:
            return f"{self.threads} threads, of {hardware.max_threads}"
        if self.tile_bytes > hardware.tile_bytes:
            return f"{self.tile_bytes} bytes of tiles, of {hardware.tile_bytes}"
        if self.registers > (limit := hardware.register_limit(self.threads)):
            return f"{self.registers} registers, of {limit}"
        return None

    def resident(self, hardware: Hardware) -> int:
        """Blocks that fit on one core together."""
        threads = -(-self.threads // hardware.lanes) * hardware.lanes
        # Each of four schedulers has its own registers, and gives them to whole warps.
        each = -(-max(self.registers, 1) // 8) * 8 * hardware.lanes
        return max(
            1,
            min(
                hardware.threads_per_core // threads,
                hardware.registers_per_core // 4 // each * 4 * hardware.lanes // threads,
                hardware.tile_bytes_per_core // max(1, self.tile_bytes + hardware.reserved_bytes),
                16,
            ),
        )
