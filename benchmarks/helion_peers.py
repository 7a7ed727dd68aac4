"""Helion's own kernels, as peers. They are in its repository, and not in its wheel."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.timing import Call, in_its_turn

# Block sizes, warps and stages. From its default of 16 × 16 × 16, a short search gets nowhere near.
Tiles = Sequence[tuple[list[int], int, int]]
_PRODUCT: Tiles = [([128, 256, 64], 8, 3), ([128, 128, 64], 4, 4), ([64, 128, 128], 4, 4)]
_EIGHT_BITS: Tiles = [([m, n, 2 * k], warps, stages) for (m, n, k), warps, stages in _PRODUCT]
_BATCHED: Tiles = [([1, *sizes], warps, stages) for sizes, warps, stages in _PRODUCT]
_ATTENTION: Tiles = [([1, 128, 128], 8, 3), ([1, 128, 64], 8, 3), ([1, 64, 64], 4, 3)]


class Example(NamedTuple):
    file: str
    """Its kernel has the same name."""
    arguments: Callable[..., tuple] = lambda *inputs: inputs
    """Theirs, from our inputs."""
    tiles: Tiles = ()
    """Where its search starts. Without them, it comes tuned for an H100."""


def _with_gelu(a: Tensor, b: Tensor, bias: Tensor) -> tuple:
    def epilogue(sums, tile):
        return torch.nn.functional.gelu(sums + bias[tile[1]])

    return a, b.T, epilogue


def _nt(a: Tensor, b: Tensor) -> tuple:
    return a, b.mT


def _with_unit_gain(x: Tensor) -> tuple:
    return x, torch.ones_like(x[0]), torch.zeros_like(x[0])


_matmul = partial(Example, "examples/matmul", tiles=_PRODUCT)
EXAMPLES = {
    **dict.fromkeys(("gemm_4k", "gemm_1k", "mlp_up", "decode"), _matmul(_nt)),
    **dict.fromkeys(("gemm_4k_nn", "ragged"), _matmul()),
    "gemm_4k_tn": _matmul(lambda a, b: (a.T, b)),
    "gemm_4k_tt": _matmul(lambda a, b: (a.T, b.T)),
    "bias_gelu": _matmul(_with_gelu),
    "bmm": Example("examples/bmm", _nt, _BATCHED),
    "float8": Example("examples/fp8_gemm", _nt, _EIGHT_BITS),
    "attention": Example("examples/attention", tiles=_ATTENTION),
    "softmax": Example("pretuned_kernels/softmax/softmax"),
    "rmsnorm": Example("pretuned_kernels/rms_norm/rms_norm", lambda x, weight: (x, weight, 1e-6)),
    "layer_norm": Example("pretuned_kernels/layer_norm/layer_norm", _with_unit_gain),
}


def call_of(checkout: Path, name: str, seconds: int, arguments: list[Tensor]) -> Call | None:
    """It must agree with our checked result, the last argument."""
    if (example := EXAMPLES.get(name)) is None:
        return None
    *inputs, ours = arguments
    call = partial(_kernel(checkout / f"{example.file}.py"), *example.arguments(*inputs))
    if example.tiles:
        _tune(call, example.tiles, seconds)
    difference = (call().float() - ours.float()).norm() / ours.float().norm()
    assert difference < 0.02, f"{name}: Helion's result differs by {difference:.1%}"
    return call


def _kernel(path: Path) -> Callable[..., Tensor]:
    spec = importlib.util.spec_from_file_location(f"helion_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, path.stem)


def _tune(call: partial, tiles: Tiles, seconds: int) -> None:
    from helion.autotuner import benchmark_provider

    settings = call.func.settings
    settings.autotune_effort, settings.autotune_budget_seconds = "quick", seconds
    settings.autotune_seed_configs = list(_seeds(tiles, call.func.bind(call.args).config_spec))
    settings.autotune_precompile_jobs = len(os.sched_getaffinity(0))
    settings.autotune_compile_timeout, settings.autotune_benchmark_subprocess = 10, False
    # Its check would refuse every fast float8 tile, for sums that differ from the slowest one's.
    settings.autotune_accuracy_check = False
    with (
        tempfile.TemporaryDirectory() as empty,
        patch.dict(os.environ, HELION_CACHE_DIR=empty),
        patch.object(benchmark_provider, "do_bench", in_its_turn(benchmark_provider.do_bench)),
    ):
        call()


def _seeds(tiles: Tiles, space) -> list[dict[str, object]]:
    """Each tile with and without TMA, and with and without persistent blocks."""
    ways = product(tiles, space.valid_indexing_types(), ("flat", "persistent_interleaved"))
    return [
        {
            "block_sizes": [
                min(x, most.max_size) for x, most in zip(sizes, space.block_sizes, strict=True)
            ],
            "num_warps": warps,
            "num_stages": stages,
            "indexing": [indexing] * space.indexing.length,
            "pid_type": blocks,
            "l2_groupings": [8] * len(space.l2_groupings),
        }
        for (sizes, warps, stages), indexing, blocks in ways
    ]
