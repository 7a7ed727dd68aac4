"""Train the shipped prior on logs. It needs no GPU, and the same logs give the same trees.

python -m benchmarks.prior_training.fit [LOG ...]     (by default, benchmarks/prior_training/data/*)
"""

import argparse
from collections import defaultdict
from pathlib import Path

from autosched.analysis import accept
from autosched.cost_model import Prior, prior
from autosched.cost_model.trees import Group, Trees
from autosched.hardware import describe
from autosched.intrinsics.catalog import permitted, select
from autosched.logs import Log
from autosched.search.setup import make_space
from benchmarks.prior_training import data

ROUNDS = 450
SETTINGS = {
    "max_depth": 7,
    "eta": 0.055,
    "min_child_weight": 3,
    "colsample_bynode": 0.12,
    "subsample": 0.8,
}


def groups_of(log: Log, target: str) -> dict[tuple[str, bool], Group]:
    """By workload, and by whether it ran in tf32, beside which no exact instruction is offered.
    Trials that today's rules would not make are left out."""
    hardware, trials, groups = describe(target), defaultdict(list), {}
    for record in log.records:
        if not record.supersedes and record.device.arch == hardware.arch:
            trials[record.workload, record.trial.needs.approximate].append(record.trial)
    for (key, tf32), each in trials.items():
        func, intrinsics = accept(log.workloads[key].function()), permitted(select(None), tf32)
        space = make_space(func, hardware, None, intrinsics)
        measured = [(trace, t.latency) for t in each if (trace := space.recall(t.decisions))]
        if group := Prior().group(space, measured):
            groups[key, tf32] = group
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, default=sorted(data.FOLDER.iterdir()))
    parser.add_argument("--target", default="nvidia/nvidia-h100")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    groups = list(groups_of(data.read(options.logs), options.target).values())
    path = prior.FOLDER / f"{describe(options.target).arch}.ubj.gz"
    Trees.fit(groups, ROUNDS, SETTINGS | {"nthread": options.threads}).save(path)
    count = sum(len(group.measured) for group in groups)
    print(f"{path}: {count} trials in {len(groups)} groups, {path.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
