"""2:4 sparse linear layers, beside dense cuBLAS and PyTorch's semi-structured tensors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from autosched import workloads
from benchmarks import timing
from benchmarks.suites.case import Arguments, Case


def case(m: int, n: int, k: int) -> Case:
    def weights() -> Tensor:
        """Two of every four are kept, at random."""
        random = {"generator": torch.Generator().manual_seed(0)}
        kept = torch.rand(n, k // 4, 4, **random).argsort(2) < 2
        return (torch.randn(n, k, **random) * kept.flatten(1)).half()

    def checked(kernel: Callable[..., None]) -> Arguments:
        a, _, _, out = timing.make_arguments(workloads.sparse_linear(m, n, k))
        dense = weights()
        compressed = (torch.from_numpy(x).to(a.device) for x in workloads.compress(dense.numpy()))
        kernel(*(arguments := [a, *compressed, out]))
        timing.check(linear, (a, dense.to(a.device)), out)
        return arguments

    def peers(arguments: Arguments) -> dict[str, timing.Call]:
        a, dense = arguments[0], weights().to(arguments[0].device)
        sparse = torch.sparse.to_sparse_semi_structured(dense)
        return {"dense": partial(linear, a, dense), "semi-structured": partial(linear, a, sparse)}

    return Case(partial(workloads.sparse_linear, m, n, k), checked, peers, f"{m}×{n}×{k}")


CASES = {"sparse": case(4096, 8192, 8192)}
