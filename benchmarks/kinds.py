"""Tune one memory-bound operator of each kind, and time it beside PyTorch and a device copy.

python -m benchmarks.kinds [KIND ...]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from tvm import topi

import autosched
from autosched import workloads
from benchmarks import searches
from benchmarks.operators import laplacian, layer_norm, log_sum_exp, unary, widened
from benchmarks.tables import write_table
from benchmarks.timing import check, copy_of_as_many_bytes, make_arguments, time_in_turns

HEADER = ("kind", "shape", "ours, µs", "PyTorch, µs", "ratio", "of a copy's bandwidth", "kernels")


KINDS = {
    "map": (unary((1001, 30011), lambda x: x * 2 + 1), lambda x: torch.add(1, x, alpha=2)),
    "transpose": (unary((4096, 8192), topi.transpose), lambda x: x.T.contiguous()),
    "odd_transpose": (unary((4099, 4001), topi.transpose, "float32"), lambda x: x.T.contiguous()),
    "stencil": (
        unary((4096, 4096), laplacian, "float32"),
        lambda x: x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1],
    ),
    "max_pool": (
        unary(
            (32, 64, 112, 112), lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1,) * 4, "max")
        ),
        lambda x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "layer_norm": (
        unary((32768, 768), widened(layer_norm)),
        lambda x: functional.layer_norm(x, [768]),
    ),
    "log_sum_exp": (unary((2048, 16384), widened(log_sum_exp)), lambda x: x.logsumexp(1, True)),
    "long_softmax": (workloads.softmax(64, 262144), lambda x: x.softmax(1)),
    "argmax": (unary((1024, 32000), lambda x: topi.argmax(x, 1)), lambda x: x.argmax(1)),
    "column_sums": (unary((16384, 2048), widened(lambda x: topi.sum(x, 0))), lambda x: x.sum(0)),
    "long_rows": (unary((4, 1 << 22), lambda x: topi.max(x, 1), "float32"), lambda x: x.amax(1)),
    "gemv": (workloads.matmul(1, 8192, 4096, layout="nt"), lambda a, b: a @ b.T),
}


def measure(kind: str, log: Path) -> list[str]:
    func, peer = KINDS[kind]
    kernel = autosched.build(func, "cuda", log=log)
    *inputs, out = arguments = make_arguments(func)
    kernel(*arguments)
    check(peer, inputs, out)
    calls = partial(kernel, *arguments), partial(peer, *inputs), copy_of_as_many_bytes(arguments)
    ours, theirs, copy = time_in_turns(*calls)
    largest = max(inputs, key=torch.numel)
    shape = f"{'×'.join(map(str, largest.shape))}, {str(largest.dtype).removeprefix('torch.')}"
    times = [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×", f"{copy / ours:.0%}"]
    return [shape, *times, str(kernel.source.count("__global__") // 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    searches.add_options(parser, time_limit=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        logs = {kind: Path(folder, f"{kind}.jsonl") for kind in options.kinds}
        searches.tune_all({log: KINDS[kind][0] for kind, log in logs.items()}, options)
        write_table("kinds", HEADER, {kind: measure(kind, log) for kind, log in logs.items()})


if __name__ == "__main__":
    main()
