"""Helion's own example kernels, as peers. They are in its repository, and not in its wheel."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import Call


class Example(NamedTuple):
    file: str
    kernels: tuple[str, ...]
    """The fastest counts."""
    arguments: Callable[..., tuple] = lambda *inputs: inputs
    """Theirs, from our inputs."""


def _with_gelu(a: Tensor, b: Tensor, bias: Tensor) -> tuple:
    def epilogue(sums, tile):
        return torch.nn.functional.gelu(sums + bias[tile[1]])

    return a, b.T, epilogue


def _nt(a: Tensor, b: Tensor) -> tuple:
    return a, b.mT


_matmul = partial(Example, "matmul", ("matmul",))
EXAMPLES = {
    **dict.fromkeys(("gemm_4k", "gemm_1k", "mlp_up", "decode"), _matmul(_nt)),
    **dict.fromkeys(("gemm_4k_nn", "ragged"), _matmul()),
    "bias_gelu": _matmul(_with_gelu),
    "bmm": Example("bmm", ("bmm",), _nt),
    "float8": Example("fp8_gemm", ("fp8_gemm",), _nt),
    "softmax": Example("softmax", ("softmax", "softmax_two_pass")),
    "rmsnorm": Example("rms_norm", ("rms_norm_fwd",), lambda x, weight: (x, weight, 1e-6)),
    "attention": Example("attention", ("attention",)),
}


def calls(checkout: Path, name: str, arguments: list[Tensor]) -> list[Call]:
    """Tuned by their first call, which must agree with our checked result, the last argument."""
    if (example := EXAMPLES.get(name)) is None:
        return []
    path = checkout / "examples" / f"{example.file}.py"
    spec = importlib.util.spec_from_file_location(f"helion_{example.file}", path)
    spec.loader.exec_module(
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    )
    *inputs, ours = arguments
    given = example.arguments(*inputs)
    found = [partial(getattr(sys.modules[spec.name], each), *given) for each in example.kernels]
    for call in found:
        theirs = result[0] if isinstance(result := call(), tuple) else result
        difference = (theirs.float() - ours.float()).norm() / ours.float().norm()
        assert difference < 0.02, f"{name}: Helion's result differs by {difference:.1%}"
    return found
