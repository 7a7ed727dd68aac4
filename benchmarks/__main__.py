"""Tune a suite on the GPU, check each kernel against float64, and time it beside its peers.

python -m benchmarks SUITE [WORKLOAD ...]
"""

import argparse
import statistics
import tempfile
from itertools import repeat
from pathlib import Path

import torch

from benchmarks import rows, searches
from benchmarks.suites import SUITES
from benchmarks.tables import ROOT, write_table
from benchmarks.timing import log_of


def run(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    """Rewrites the suite's table, a row at a time, and gives the ratios."""
    suite, ratios = SUITES[options.suite], {}
    names = options.workloads or list(suite.cases)
    jobs = names, [log_of(folder, name) for name in names], repeat(options)
    with searches.sharing_cores(options.together) as pool:
        # Ours all end first: a peer's search may keep the GPU for most of a short one's time.
        searched = list(pool.map(rows.search, *jobs))
        raced = pool.map(rows.race, *jobs)
        for name, cells, (timed, ratio) in zip(names, searched, raced, strict=True):
            row, ratios[name] = [(cells | timed).get(x, "") for x in suite.columns], ratio
            write_table(options.suite, ("workload", *suite.columns), {name: row})
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("workloads", nargs="*", help="by default, all of the suite's")
    searches.add_options(parser, time_limit=None)
    parser.add_argument("--logs", type=Path, help="a folder; tuning_logs for suites that it has")
    parser.add_argument("--keep-logs", action="store_true", help="time the logged winners again")
    parser.add_argument(
        "--no-compile",
        dest="without",
        action="store_const",
        const=("torch.compile, µs",),
        default=(),
        help="leave torch.compile's column empty",
    )
    parser.add_argument("--helion", type=Path, metavar="CHECKOUT", help="of Helion, for its column")
    parser.add_argument("--helion-time-limit", type=int, default=40)
    options = parser.parse_args()
    if options.helion and not (options.helion / "examples").is_dir():
        parser.error(f"{options.helion} has no examples; give a checkout of Helion's repository")
    suite = SUITES[options.suite]
    if unknown := set(options.workloads) - set(suite.cases):
        parser.error(f"{options.suite} has {', '.join(suite.cases)}, and no {min(unknown)}")
    if options.keep_logs and not (suite.keeps_logs or options.logs):
        parser.error(f"tuning_logs has no logs of {options.suite}; give --logs")
    with tempfile.TemporaryDirectory() as scratch:
        usual = ROOT / "tuning_logs" if suite.keeps_logs else Path(scratch)
        ratios = run(options, options.logs or usual)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {mean:.2f}×; least {ratios[worst]:.2f}×, {worst}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
