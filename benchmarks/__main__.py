"""Tune a suite on the GPU, check each kernel against float64, and time it beside its peers.

python -m benchmarks SUITE [WORKLOAD ...]
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch

import autosched
from benchmarks import helion_peers, searches
from benchmarks.columns import OF_A_RACE, OF_A_SEARCH, Race
from benchmarks.suites import SUITES
from benchmarks.tables import ROOT, read_table, write_table
from benchmarks.timing import log_of


def run(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    """Rewrites the suite's table, a row at a time, and gives the ratios."""
    suite, ratios = SUITES[options.suite], {}
    cases = {name: suite.cases[name] for name in options.workloads or suite.cases}
    logs = {name: log_of(folder, name, suite.logged_as or "") for name in cases}
    searched = {}
    if not options.keep_logs:
        jobs = {logs[name]: case.func() for name, case in cases.items()}
        own = {logs[name]: dict(case.options) for name, case in cases.items()}
        searched = searches.tune_all(jobs, options, own)
    timed = [x for x in suite.columns if x in OF_A_RACE and x not in options.without]
    for name, case in cases.items():
        helion = [partial(helion_peers.calls, options.helion, name)] if options.helion else []
        race = Race(case, autosched.build(case.func(), "cuda", log=logs[name]), timed, *helion)
        earlier = zip(suite.columns, read_table(options.suite).get(name, ()), strict=False)
        cells = {column: cell for column, cell in earlier if column in OF_A_SEARCH}
        if search := searched.get(logs[name]):
            cells = {column: cell(search) for column, cell in OF_A_SEARCH.items()}
        cells |= {column: OF_A_RACE[column](race) for column in timed}
        row = [cells.get(column, "") for column in suite.columns]
        write_table(options.suite, ("workload", *suite.columns), {name: row})
        ratios[name] = race.ratio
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
        const=("torch.compile, µs", "its tuning, s"),
        default=(),
        help="leave torch.compile's columns empty",
    )
    parser.add_argument(
        "--helion", type=Path, metavar="CHECKOUT", help="of Helion, for its columns"
    )
    options = parser.parse_args()
    if options.helion and not (options.helion / "examples").is_dir():
        parser.error(f"{options.helion} has no examples; give a checkout of Helion's repository")
    suite = SUITES[options.suite]
    if unknown := set(options.workloads) - set(suite.cases):
        parser.error(f"{options.suite} has {', '.join(suite.cases)}, and no {min(unknown)}")
    if options.keep_logs and suite.logged_as is None and not options.logs:
        parser.error(f"tuning_logs has no logs of {options.suite}; give --logs")
    options.time_limit = options.time_limit or suite.time_limit
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.compiler.config.force_disable_caches = True
    with tempfile.TemporaryDirectory() as scratch:
        usual = Path(scratch) if suite.logged_as is None else ROOT / "tuning_logs"
        ratios = run(options, options.logs or usual)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {mean:.2f}×; least {ratios[worst]:.2f}×, {worst}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
