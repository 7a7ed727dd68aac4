"""One row of a suite's table: our search, the peers' searches, and the race."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

import autosched
from benchmarks import helion_peers, searches
from benchmarks.columns import OF_A_RACE, OF_A_SEARCH, Race
from benchmarks.suites import SUITES
from benchmarks.tables import read_table


def measure(name: str, log: Path, options: Namespace) -> tuple[list[str], float]:
    """Its cells and its ratio. With `keep_logs`, the cells about the search stay as they are."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.compiler.config.force_disable_caches = True
    suite = SUITES[options.suite]
    case = suite.cases[name]
    if options.keep_logs:
        earlier = zip(suite.columns, read_table(options.suite).get(name, ()), strict=False)
        cells = {column: cell for column, cell in earlier if column in OF_A_SEARCH}
    else:
        budget = {"time_limit": options.time_limit or suite.time_limit}
        search = searches.tune(case.func(), log, budget | dict(case.options))
        cells = {column: cell(search) for column, cell in OF_A_SEARCH.items()}
    timed = [x for x in suite.columns if x in OF_A_RACE and x not in options.without]
    helion = partial(helion_peers.call_of, options.helion, name, options.helion_time_limit)
    kernel = autosched.build(case.func(), "cuda", log=log)
    race = Race(case, kernel, timed, helion if options.helion else None)
    cells |= {column: OF_A_RACE[column](race) for column in timed}
    return [cells.get(column, "") for column in suite.columns], race.ratio
