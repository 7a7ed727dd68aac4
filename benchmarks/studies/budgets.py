"""How near small budgets come to a long search, on workloads that the prior never saw.

python -m benchmarks.studies.budgets [WORKLOAD ...] [--together 3] [--logs FOLDER]
"""

import argparse
import statistics
import tempfile
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

import autosched
from autosched.analysis import accept
from autosched.hardware import describe_local
from autosched.intrinsics.catalog import SHIPPED
from autosched.logs import Workload
from autosched.measure import LocalMeasurer, Pool
from autosched.measure.services import Job
from benchmarks import searches
from benchmarks.functions.unseen import UNSEEN
from benchmarks.prior_training import data
from benchmarks.tables import ROOT, write_table

BUDGETS = {
    "full": {},
    "trials": {"trials": 16, "time_limit": None},
    "short": {"time_limit": 10},
}
HEADER = ("workload", "long search, µs", "its trials", "no measurement", "with the suite's log")
HEADER += ("16 trials", "10 s", "its trials")


def _built(name: str, log: Path):
    warnings.simplefilter("ignore", autosched.AutoschedWarning)
    return autosched.build(UNSEEN[name](), "cuda", log=log)._binary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(UNSEEN), help=", ".join(UNSEEN))
    searches.add_options(parser, time_limit=40)
    parser.add_argument("--logs", type=Path, default=Path(tempfile.mkdtemp()))
    parser.add_argument("--keep-full", action="store_true", help="reuse the long searches' logs")
    options = parser.parse_args()
    funcs = {name: accept(UNSEEN[name]()) for name in options.workloads}
    trained_on = data.read(data.FOLDER.iterdir()).workloads
    assert not any(Workload.of(func).key in trained_on for func in funcs.values())

    logs = {(n, b): options.logs / f"{n}-{b}.jsonl" for b in BUDGETS for n in funcs}
    fresh = {key: log for key, log in logs.items() if not (options.keep_full and key[1] == "full")}
    own = {log: BUDGETS[budget] for (_, budget), log in fresh.items()}
    searches.tune_all({log: funcs[name] for (name, _), log in fresh.items()}, options, own)

    hardware, rows, shares = describe_local("cuda"), {}, []
    with ExitStack() as stack, searches.processes() as processes:
        untuned = options.logs / "none.jsonl", ROOT / "tuning_logs"
        sources = {
            n: [logs[n, "full"], *untuned, logs[n, "trials"], logs[n, "short"]] for n in funcs
        }
        built = {n: [processes.submit(_built, n, log) for log in sources[n]] for n in funcs}
        pool = Pool(hardware, builders=1)
        measurers = {
            n: LocalMeasurer(Job(f, hardware, SHIPPED, seed=1), pool) for n, f in funcs.items()
        }
        for measurer in measurers.values():
            stack.enter_context(closing(measurer)).wake()
        stack.callback(pool.close)
        binaries = {name: [future.result() for future in built[name]] for name in funcs}
        for measurer in measurers.values():
            measurer.wake().result()
        for name, measurer in measurers.items():
            outcomes = measurer.compare(binaries[name], seconds=0.7)
            assert all(each.status == "ok" for each in outcomes), (name, outcomes)
            full, *others = (each.latency for each in outcomes)
            shares.append([full / each for each in others])
            counts = [str(_trials(logs[name, budget])) for budget in ("full", "short")]
            cells = [f"{share:.0%}" for share in shares[-1]]
            rows[name] = [f"{full * 1e6:.1f}", counts[0], *cells, counts[1]]
    means = (statistics.geometric_mean(column) for column in zip(*shares, strict=True))
    rows["geometric mean"] = ["", "", *(f"**{mean:.1%}**" for mean in means), ""]
    write_table("budgets", HEADER, rows)


def _trials(log: Path) -> int:
    return sum(not record.supersedes for record in data.read([log]).records)


if __name__ == "__main__":
    main()
