"""Check randomly sampled schedules, not only winners, on the GPU. Exits with 1 if any fails.

python -m benchmarks.checks.schedules [--count 520] [--seed 0]
"""

import argparse
from collections import Counter
from contextlib import ExitStack, closing
from random import Random

from autosched import workloads
from autosched.hardware import describe_local
from autosched.hardware.cpu import usable_processors
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.measure import LocalMeasurer
from autosched.measure.services import Job
from autosched.search.setup import make_space
from autosched.tir.relaxations import Relaxations

# Large enough for persistent blocks and clusters, and odd enough for every kind of copy.
FUNCTIONS = {
    "nt": workloads.matmul(2100, 1800, 712, "float16", "nt"),
    "tn": workloads.matmul(1544, 2048, 500, "bfloat16", "tn"),
    "batched nn": workloads.batch_matmul(40, 250, 264, 136),
    "unaligned": workloads.matmul(1501, 1303, 333, "float16", "tt"),
    "deep": workloads.matmul(24, 328, 9000, "float16", "nt"),
    "int8": workloads.matmul(1800, 1600, 1040, "int8", "nt"),
    "float8": workloads.matmul(1800, 1600, 1040, "float8_e4m3fn", "nt"),
    "tf32": workloads.matmul(1200, 1500, 260, "float32", "nt"),
    "gelu": workloads.linear_gelu(2000, 1400, 200),
    "conv": workloads.conv2d(20, 29, 29, 64, 136),
    "int8 tn": workloads.matmul(1008, 912, 700, "int8", "tn"),
    "int4": workloads.quantized_linear(20, 3000, 1024),
}
TOGETHER = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=520)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    hardware, rng, names = describe_local("cuda"), Random(options.seed), list(FUNCTIONS)
    each, builders = -(-options.count // len(names)), max(1, usable_processors() // TOGETHER)
    statuses: Counter[str] = Counter()
    for first in range(0, len(names), TOGETHER):
        with ExitStack() as stack:
            pending = []
            for name in names[first : first + TOGETHER]:
                job = Job(
                    FUNCTIONS[name], hardware, SHIPPED, options.seed, Relaxations(name == "tf32")
                )
                measurer = stack.enter_context(closing(LocalMeasurer(job, builders)))
                space = make_space(job.func, hardware, None, select(None))
                for trace in (space.sample(rng) for _ in range(each)):
                    pending.append((name, trace, measurer.submit(trace.steps, lambda _: None)))
            for name, trace, future in pending:
                outcome = future.result()
                statuses[outcome.status] += 1
                if outcome.status != "ok":
                    print(
                        name, outcome.status, outcome.error, *trace.decisions.values(), flush=True
                    )
    print(dict(statuses))
    raise SystemExit(set(statuses) != {"ok"})


if __name__ == "__main__":
    main()
