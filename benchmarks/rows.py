"""One row of a suite's table: our search, then the peers' searches and the race."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

import autosched
from benchmarks import helion_peers, searches
from benchmarks.columns import OF_A_RACE, OF_A_SEARCH, Race
from benchmarks.suites import SUITES
from benchmarks.tables import read_table

Cells = dict[str, str]
"""By column."""


def search(name: str, log: Path, options: Namespace) -> Cells:
    """With `keep_logs`, the cells stay as the table has them."""
    suite = SUITES[options.suite]
    if options.keep_logs:
        earlier = zip(suite.columns, read_table(options.suite).get(name, ()), strict=False)
        return {column: cell for column, cell in earlier if column in OF_A_SEARCH}
    case, budget = suite.cases[name], {"time_limit": options.time_limit or suite.time_limit}
    found = searches.tune(case.func(), log, budget | dict(case.options))
    return {column: cell(found) for column, cell in OF_A_SEARCH.items()}


def race(name: str, log: Path, options: Namespace) -> tuple[Cells, float]:
    """Also its ratio."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.compiler.config.force_disable_caches = True
    suite = SUITES[options.suite]
    case = suite.cases[name]
    timed = [x for x in suite.columns if x in OF_A_RACE and x not in options.without]
    helion = partial(helion_peers.call_of, options.helion, name, options.helion_time_limit)
    kernel = autosched.build(case.func(), "cuda", log=log)
    times = Race(case, kernel, timed, helion if options.helion else None)
    return {column: OF_A_RACE[column](times) for column in timed}, times.ratio
