"""Tune seeded random contractions, check them against float64, and time them beside PyTorch.

python -m benchmarks.contractions [NUMBER ...]     (0 to 19)
"""

import argparse
import statistics
import tempfile
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from random import Random

import torch
from tvm import tirx

import autosched
from benchmarks import searches
from benchmarks.operators import contraction
from benchmarks.tables import read_table, write_table
from benchmarks.timing import check, make_arguments, time_in_turns

COUNT = 20
HEADER = ("number", "contraction", "ours, µs", "PyTorch, µs", "ratio", "tuning, s", "cores")


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    dtype: str
    layout: str
    epilogue: str

    @classmethod
    def draw(cls, number: int) -> "Problem":
        rng = Random(number)
        dtype = rng.choice(["float16", "float16", "bfloat16", "bfloat16", "int8"])
        # PyTorch's int8 product takes only multiples of 8, in one layout and with no batch.
        is_int8 = dtype == "int8"
        batch = 1 if is_int8 else rng.choice([1, 1, 1, 3, 12])
        unit = 8 if is_int8 else rng.choice([1, 1, 2, 8, 8])
        sizes = (int(2 ** rng.uniform(7, 12.5) / batch**0.33) // unit * unit for _ in range(3))
        layout = "nt" if is_int8 else rng.choice(["nn", "nt", "tn", "tt"])
        epilogue = "none" if is_int8 else rng.choice(["none", "bias", "bias, relu", "residual"])
        return cls(batch, *sizes, dtype, layout, epilogue)

    def __str__(self) -> str:
        sizes = f"{self.batch} of {self.m}×{self.n}×{self.k}".removeprefix("1 of ")
        return f"{sizes}, {self.dtype}, {self.layout}, {self.epilogue}".removesuffix(", none")

    def func(self) -> tirx.PrimFunc:
        return contraction(*astuple(self))

    def peer(self, a: torch.Tensor, b: torch.Tensor, *extra: torch.Tensor) -> torch.Tensor:
        """With the addition fused, where PyTorch can."""
        a, b = (x.mT if letter == "t" else x for x, letter in zip((a, b), self.layout, strict=True))
        if a.dtype == torch.int8:
            return torch._int_mm(a[0], b[0])[None]
        if not extra:
            return a @ b
        if self.batch == 1:
            out = torch.addmm(extra[0].squeeze(0), a[0], b[0])[None]
        else:
            out = torch.baddbmm(extra[0], a, b)
        return out.relu_() if "relu" in self.epilogue else out


def measure(problem: Problem, log: Path, search: searches.Search) -> list[str]:
    func = problem.func()
    kernel = autosched.build(func, "cuda", log=log)
    *inputs, out = make_arguments(func)
    kernel(*inputs, out)
    check(problem.peer, inputs, out)
    ours, peer = time_in_turns(partial(kernel, *inputs, out), partial(problem.peer, *inputs))
    return [
        str(problem),
        f"{ours:.1f}",
        f"{peer:.1f}",
        f"{peer / ours:.2f}×",
        f"{search.seconds:.0f}",
        str(search.cores),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=range(COUNT))
    searches.add_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        logs = {Path(folder, f"{n}.jsonl"): Problem.draw(n) for n in options.numbers}
        done = searches.tune_all({log: problem.func() for log, problem in logs.items()}, options)
        rows = {log.stem: measure(problem, log, done[log]) for log, problem in logs.items()}
    write_table("random", HEADER, rows)
    ratios = [float(cells[3].removesuffix("×")) for cells in read_table("random").values()]
    print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    main()
