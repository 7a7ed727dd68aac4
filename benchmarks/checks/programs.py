"""Check sampled schedules of generated programs on the GPU. Exits with 1 if any fails.

python -m benchmarks.checks.programs [--count 1000] [--first 0] [--groups | --scans]
"""

import argparse
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import tvm

import autosched
from autosched.analysis import accept
from autosched.reference import Leeway, make_cases
from benchmarks.functions.generator import generate
from benchmarks.functions.groups import generate_group
from benchmarks.functions.scans import generate_scan

ELEMENTS = (2_000, 30_000, 400_000)


def first_fault(func, seed: int, run, leeway: Leeway | None = None) -> str | None:
    """`run` takes NumPy arrays. They are compared with the unscheduled function's results."""
    for case in make_cases(accept(func), seed, leeway):
        arrays = [argument.copy() for argument in case.arguments]
        run(*arrays)
        for position, (array, given) in enumerate(zip(arrays, case.arguments, strict=True)):
            name, bounds = func.params[position].name, case.bounds.get(position)
            if bounds is None and array.tobytes() != given.tobytes():
                return f"the input {name} changed"
            if bounds is not None and (miss := bounds.first_miss(array)) is not None:
                return bounds.describe(name, miss, array.flat[miss])
    return None


def on_device(kernel, *arrays) -> None:
    tensors = [tvm.runtime.tensor(array, tvm.cuda(0)) for array in arrays]
    kernel(*tensors)
    for array, tensor in zip(arrays, tensors, strict=True):
        array[...] = tensor.numpy()


def check(write, seed: int) -> str:
    func = write(seed, ELEMENTS[seed % len(ELEMENTS)])
    try:
        kernel = autosched.compile(autosched.sample(func, "cuda", 1, seed)[0], "cuda")
        status, detail = "wrong_result", first_fault(func, seed, partial(on_device, kernel))
    except Exception as error:
        # A search drops what ptxas would serialise, and `tune` asks for inputs that it can check.
        is_refusal = any(words in str(error) for words in ("serialized", "could be checked"))
        status, detail = "refused" if is_refusal else "error", repr(error)[-300:]
    if detail:
        print(seed, status, detail, flush=True)
    return status if detail else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--groups", action="store_true", help="of several products")
    parser.add_argument("--scans", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        write = generate_group if options.groups else generate_scan if options.scans else generate
        statuses = Counter(
            pool.map(partial(check, write), range(options.first, options.first + options.count))
        )
    print(dict(statuses))
    raise SystemExit(set(statuses) - {"refused"} != {"ok"})


if __name__ == "__main__":
    main()
