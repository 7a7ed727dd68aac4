"""Timing calls side by side, in this process and on PyTorch's tensors."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from autosched.hardware.nvidia import device_identity
from autosched.measure.turns import turn_on

Call = Callable[[], object]

_SECONDS = 0.3
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_LEAST_FLUSH_BYTES = 128 << 20
_CYCLES_A_SECOND = 2e9


def time_side_by_side(
    calls: Sequence[Call], device: torch.device, reset: Call = lambda: None
) -> list[float]:
    """Each one's least time, which other work on the machine does not shorten. They take turns,
    so that the clock is alike for all. One that runs out of memory takes forever. `reset` comes
    before each call, and is not timed."""
    is_gpu = device.type == "cuda"
    timers = {}
    with torch.cuda.device(device) if is_gpu else nullcontext():
        make_timer = partial(_gpu_timer, _flush_buffer(device)) if is_gpu else _cpu_timer
        for number, call in enumerate(calls):
            try:
                reset()
                call()  # The first loads code, folds weights and picks algorithms.
                reset()
                timers[number] = make_timer(call)
            except torch.OutOfMemoryError:
                continue
        least = [math.inf] * len(calls)
        with turn_on(device_identity(device.index)) if is_gpu else nullcontext():
            end = time.monotonic() + _SECONDS
            for rounds in range(1, _MOST_ROUNDS + 1):
                for number, timer in timers.items():
                    reset()
                    least[number] = min(least[number], timer())
                if rounds >= _FEWEST_ROUNDS and time.monotonic() > end:
                    break
    return least


def _cpu_timer(call: Call) -> Callable[[], float]:
    return partial(_on_the_host, call)


def _on_the_host(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _flush_buffer(device: torch.device) -> torch.Tensor:
    size = max(_LEAST_FLUSH_BYTES, 2 * torch.cuda.get_device_properties(device).L2_cache_size)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _gpu_timer(flush: torch.Tensor, call: Call) -> Callable[[], float]:
    """The device's time from a cold cache, as in a CUDA graph: it waits until all is queued."""
    torch.cuda.synchronize()
    wait = int(2 * _on_the_host(call) * _CYCLES_A_SECOND)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        flush.zero_()
        torch.cuda._sleep(wait)
        start.record()
        call()
        end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)), 1e-6) / 1000

    return timer
