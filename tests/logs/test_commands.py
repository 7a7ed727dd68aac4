"""`autosched log` and `autosched report`."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from random import Random

import pytest
from tvm import te
from tvm.script import tirx as T

from autosched import workloads
from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.cli import main
from autosched.hardware import describe
from autosched.hardware.nvidia import has_gpu
from autosched.intrinsics.catalog import select
from autosched.logs import Device, Dispatch, LogWriter, Record, Trial, Workload
from autosched.search.setup import make_space
from tests.logs.test_files import H100
from tests.logs.test_index import dispatch
from tests.logs.test_workload import scaled_product
from tests.support import awkward
from tests.support.logged import RELEASED_LOGS

HERE = Device.of(describe("cpu"))
MATMUL = accept(workloads.matmul(32, 32, 32, "float32"))
HOSTILE = '</pre></title><script>alert(1)</script><img src=x onerror="alert(2)">\ud800'


@T.prim_func(s_tir=True)
def running_sums(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("scan"):
            v = T.axis.spatial(64, i)
            Y[v] = X[v] + T.if_then_else(v > 0, Y[v - 1], T.float32(0))


@pytest.fixture
def run(log, capsys):
    return lambda line: (main([*line.split(), "--log", str(log)]), *capsys.readouterr())


def add(log, func, *trials, device=HERE, **changes):
    workload = replace(Workload.of(accept(func)), **changes)
    records = (Record(workload.key, device, "run", trial, {}) for trial in trials)
    LogWriter(log, device).append(workload, *records)


def sampled(count):
    space, rng = make_space(MATMUL, describe("cpu"), None, select(None)), Random(0)
    traces = enumerate((space.sample(rng) for _ in range(count)), 1)
    return [Trial("ok", 1e-6 * n, each.decisions, each.steps) for n, each in traces]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name, kind=None):
        return [x for tag, x in self.tags if tag == name and kind in (None, x.get("class"))]

    def dots(self, kind):
        paths = (each["d"] for each in self.all("path", kind))
        return [[tuple(map(float, x[:-2].split(","))) for x in d.split("M")[1:]] for d in paths]


def test_merge_prune_and_verify(run, log):
    add(other := log.with_name("other.jsonl"), MATMUL, *sampled(3))
    assert "Added 9 records" in run(f"log merge {other} {RELEASED_LOGS}/h100-gemm_1k.jsonl")[1]
    assert run("log prune")[1] == "Kept 2 of 9 records.\n"
    status, out, _ = run("log verify")
    assert status == 0 and out.startswith("correct  main(A: float32[32, 32]")
    assert has_gpu() or out.endswith("No such device is here to run it.\n1 correct, 1 compiled\n")


def test_verify_finds_a_winner_that_compiles_and_is_wrong(run, log):
    shuffled = [["loops", "0"], ["split", 0, [8, 8]], ["reorder", [2, 1]]]
    add(log, running_sums, Trial("ok", 1.0, {}, shuffled))
    assert run("log verify --compile-only")[0] == 0
    status, out, _ = run("log verify")
    assert status == 1 and out.startswith("FAULT") and "wrong_result" in out


@pytest.mark.parametrize(
    ("func", "steps", "changes", "status", "said"),
    [
        (MATMUL, [["loops", "7"]], {}, 1, "Step 1"),
        (MATMUL, [], {"program": [[], []]}, 1, "cannot be rebuilt"),
        (awkward.packed_call(), [], {}, 0, "1 skipped"),
    ],
)
def test_verify_says_what_it_cannot_replay(run, log, func, steps, changes, status, said):
    add(log, func, Trial("ok", 1.0, {}, steps), **changes)
    outcome = run("log verify --compile-only")
    assert outcome[0] == status and said in outcome[1]


def test_verify_and_report_take_a_function_with_symbolic_sizes(run, log):
    func = accept(scaled_product(te.var("m")), symbolic=True)
    workload, space = Workload.of(func), specialise(func, {"m": 16})
    steps = make_space(space, describe("cpu"), None, select(None)).sample(Random(0)).steps
    variants = [{"at": {"rows": 16}, "steps": steps}, {"at": {"rows": 8}, "steps": [["nothing"]]}]
    LogWriter(log, HERE).append(
        workload,
        Record(workload.key, HERE, "run", Trial("ok", 1.0, {}, steps, sizes={"m": 16}), {}),
        Dispatch(workload.key, HERE, "run", {}, variants, []),
    )
    status, out, _ = run("log verify --compile-only")
    assert status == 1 and re.search(r"^FAULT.*rows=8.*'nothing'.*\n2 compiled, 1 FAULT", out, re.M)
    assert run(f"report -o {log}.html")[0] == 0
    assert "T.Buffer((16, 32)" in Page(log.with_suffix(".jsonl.html")).text


def test_verify_counts_damage_as_a_fault(run, log):
    log.write_text("rubbish\n")
    status, out, err = run("log verify")
    assert status == 1 and "1 damaged lines" in out and "line 1 is damaged" in err


@pytest.mark.parametrize("line", ["log verify", "log prune", "report", "log import nowhere"])
def test_a_missing_log_gets_one_line(run, log, line):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and not log.exists()


def test_show_lists_a_dispatch(run, log):
    trial = Trial("ok", 1e-5, {}, [], sizes={"m": 8})
    LogWriter(log, H100).append(Record("key", H100, "run", trial, {}), dispatch(1))
    assert run("show")[1].splitlines()[1:] == [
        "  NVIDIA H100, 132 cores, m=8: best 10 µs; trials: 1 ok",
        "  NVIDIA H100 dispatches among 1 schedules:",
        "    m in 1..8: schedule 0",
    ]


def test_the_report_plots_each_trial_and_shows_the_winner(run, log):
    trials = [replace(each, predicted=2 * each.latency) for each in reversed(sampled(5))]
    add(log, MATMUL, *trials, Trial("timeout", None, {}, [], "took too long"))
    assert run(f"report -o {log}")[0] == 2
    assert run(f"report -o {log}.html")[0] == 0
    page = Page(log.with_suffix(".jsonl.html"))
    curve, guesses = page.dots("trial")
    assert len(curve) == 5 and curve == sorted(curve) == sorted(curve, key=lambda dot: dot[1])
    assert [len(guesses), *map(len, page.dots("failed")), len(page.all("circle"))] == [5, 1, 1]
    rate = f"{2 * 32**3 / 1e-6 / 1e12:.3g}"
    for said in ("Rank correlation 1.00", "1 × took too long", rate, "T.sblock", "define "):
        assert said in page.text


def test_without_predictions_the_report_estimates_or_says_so(run, log):
    add(log, MATMUL, *sampled(4))
    add(log, awkward.packed_call(), *[Trial("ok", 1.0, {}, [])] * 3)
    assert run(f"report --no-source -o {log}.html")[0] == 0
    page = Page(log.with_suffix(".jsonl.html"))
    assert [len(each) for each in page.dots("trial")] == [4, 4, 3]
    assert "by the roofline estimate" in page.text and "none can be made" in page.text


def test_names_from_a_log_stay_text_and_the_page_loads_nothing(run, log):
    good = Trial("ok", 1e300, {HOSTILE: HOSTILE}, [[HOSTILE]], predicted=1e-300)
    bad = Trial(HOSTILE, None, {}, [], HOSTILE, sizes={HOSTILE: 1})
    for device in (HERE._replace(name=HOSTILE), Device(HOSTILE, HOSTILE, HOSTILE, -1)):
        add(log, MATMUL, good, bad, device=device, signature=HOSTILE)
    assert run(f"report -o {log}.html")[0] == 0
    page = Page(log.with_suffix(".jsonl.html"))
    assert page.text.count(HOSTILE[:-1]) > 10
    for tag, attributes in page.tags:
        assert tag not in ("script", "img", "link") and not {"src", "onerror"} & set(attributes)
        assert attributes.get("href", "#").startswith("#")
