"""The report's numbers: its roofline, a model's time, and its counts beside those of `show`."""

import re
import shutil
from collections import Counter
from html import unescape

import numpy as np
import pytest
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import autosched
from autosched.cli import main
from autosched.cli.report import render
from autosched.cli.report.bandwidth import memory_bandwidth
from autosched.logs import Device, LogWriter, Record, Trial, Workload
from autosched.logs.notes import add_model, models_in
from autosched.logs.upkeep import merge, prune
from tests.logs.test_commands import HERE, MATMUL, Page, add
from tests.support import jagged
from tests.support.logged import ROOT
from tests.support.stub_gpus import StubGpu, plug_in


def tables_of(html):
    """By the heading of its second column, each table's rows."""
    found = {}
    for table in re.findall(r"<table.*?</table>", html):
        rows = (re.findall(r"<t[dh]>(.*?)</t[dh]>", x) for x in table.split("<tr>")[1:])
        header, *rows = ([unescape(re.sub("<.*?>", "", x)) for x in row] for row in rows)
        found[header[1]] = [dict(zip(header, row, strict=True)) for row in rows]
    return found


def seconds(text):
    number, unit = text.split()
    return float(number) * {"µs": 1e-6, "ms": 1e-3, "s": 1}[unit]


def test_masked_kernels_count_their_pairs_and_lie_under_the_roofs(tmp_path):
    rng = np.random.RandomState(0)  # As for the batch that hstu was tuned on.
    lengths, targets = rng.randint(256, 2049, 128), rng.randint(1, 21, 128)
    history = lengths - targets
    pairs = {
        "causal": 64 * 2048 * 2049 // 2,
        "hstu": 4 * (history * (history + 1) // 2 + targets * (history + 1)).sum(),
        "window": 64 * np.minimum(np.arange(2048) + 1, 513).sum(),
    }
    for name in (*pairs, "softmax"):
        shutil.copy(ROOT / f"tuning_logs/h100-{name}.jsonl", tmp_path)
    (path := tmp_path / "page.html").write_text(render(tmp_path, with_source=False))
    rows = {row["workload"].split()[0]: row for row in tables_of(path.read_text())["workload"]}
    for name, count in pairs.items():
        rate = 4 * 128 * count / seconds(rows[name]["best"]) / 1e12
        assert float(rows[name]["TFLOP/s"]) == pytest.approx(rate, rel=0.01)
    moved = 2 * 8192 * 4096 * 2 / seconds(rows["softmax"]["best"])
    assert rows["softmax"]["of roof"] == f"{moved / 3.35e12:.0%}"

    page = Page(path)
    level, slope = (
        np.array([x.split(",") for x in each["points"].split()], float)
        for each in page.all("polyline", "roof")
    )
    assert "memory: 3.35 TB/s" in page.text and len(page.all("circle")) == 4
    for dot in page.all("circle"):  # Down the page is slower.
        assert float(dot["cy"]) > max(level[0, 1], np.interp(float(dot["cx"]), *slope.T))


def test_a_mask_on_unknown_integers_gives_a_bound_and_no_point(log):
    add(log, jagged.experts().func, Trial("ok", 1e-5, {}, []))
    page = render(log, with_source=False)
    assert tables_of(page)["workload"][0]["TFLOP/s"].startswith("≤") and "<circle" not in page


@pytest.mark.slow
def test_a_search_logs_the_work_of_its_inputs(log):
    case = jagged.experts()
    inputs = [None, None, np.array(case.integers, "int32")]
    result = autosched.tune(case.func, "cpu", trials=1, inputs=inputs, log=log)
    rate = 2 * sum(jagged.LENGTHS) * 64 * 80 / result.latency / 1e12
    (row,) = tables_of(render(log, with_source=False))["workload"]
    assert float(row["TFLOP/s"]) == pytest.approx(rate, rel=0.01)


def test_an_unlisted_devices_bandwidth_comes_from_its_driver_or_the_user(log, monkeypatch):
    device = Device("cuda", "sm_90", "NVIDIA New", 132)
    add(log, MATMUL, Trial("ok", 1e-6, {}, []), device=device)
    plug_in(monkeypatch, StubGpu(), here := StubGpu())
    assert memory_bandwidth(device) is None and "is not known" in render(log, False)
    command = [
        "report",
        "--no-source",
        "--log",
        str(log),
        "-o",
        str(page := log.with_suffix(".html")),
    ]
    assert main([*command, "--bandwidth", "0"]) == 2 and main([*command, "--bandwidth", "50"]) == 0
    assert tables_of(page.read_text())["workload"][0]["of roof"] == f"{3 * 4096 / 50e3:.0%}"
    here.name = device.name
    assert memory_bandwidth(device) == pytest.approx(3.35e12, rel=0.01)


def test_a_models_time_is_shared_by_launches_and_survives_upkeep(log, tmp_path):
    rows = autosched.workloads.softmax(8, 8, "float32")
    add(log, MATMUL, Trial("ok", 10e-6, {}, []))
    add(log, rows, Trial("ok", 3e-6, {}, []), Trial("ok", 4e-6, {}, [["loops", "0"]]))
    keys = [Workload.of(autosched.analysis.accept(each)).key for each in (MATMUL, rows)]
    for _ in range(2):
        add_model(log, HERE, {keys[0]: 1, keys[1]: 10, "absent": 2})
    assert log.read_text().count("launches") == 1
    merge([log], shared := f"{tmp_path}/shared/")
    prune(shared)
    page = render(shared, with_source=False)
    found = [(x["launches"], x["together"], x["share"]) for x in tables_of(page)["kernel"]]
    assert found == [("10", "30 µs", "75.0%"), ("1", "10 µs", "25.0%")]
    assert "13 launches of 3 kernels" in page and "no winner for 1" in page


@pytest.mark.parametrize("launches", [[], {}, {"a": "1"}, {"a": 0}, {"a": 10**400}])
def test_a_spoilt_models_line_is_passed_over(log, launches):
    program = {"launches": launches, "hardware": HERE._asdict()}
    LogWriter(log, HERE).append(Workload("key", "model", program))
    assert not list(models_in(log))


@pytest.mark.slow
def test_tuning_a_model_logs_its_launches(log):
    @I.ir_module
    class Thrice:
        @R.function
        def main(x: R.Tensor((16, 16), "float32"), w: R.Tensor((16, 16), "float32")):
            with R.dataflow():
                y = R.matmul(R.matmul(R.matmul(x, w), w), w)
                R.output(y)
            return y

    kernels = autosched.relax.tune(relax.transform.Normalize()(Thrice), "cpu", trials=2, log=log)
    total = sum(each.calls * each.result.latency for each in kernels)
    rows = tables_of(render(log, with_source=False))["kernel"]
    assert {x["kernel"].split()[0]: int(x["launches"]) for x in rows} == {
        each.name: each.calls for each in kernels
    }
    assert sum(seconds(x["together"]) for x in rows) == pytest.approx(total, rel=0.01)


def test_show_and_report_count_alike(log, capsys):
    good, bad = Trial("ok", 1e-5, {}, []), Trial("crash", None, {}, [["loops", "0"]])
    add(log, MATMUL, good, good, bad)
    finalists = [(Workload.of(MATMUL).key, good), (Workload.of(MATMUL).key, bad), ("pruned", good)]
    LogWriter(log, HERE).append(*(Record(k, HERE, "run", x, {}, ("run",)) for k, x in finalists))
    assert main(["show", "--log", str(log)]) == 0
    shown = []
    for line in capsys.readouterr().out.splitlines()[1::2]:
        counts = Counter()
        for noun, listed in re.findall(r"(trials|finalists): ([^;]*)", line):
            for count, status in re.findall(r"(\d+) (\w+)", listed):
                counts.update({noun: int(count), "failed": int(count) * (status != "ok")})
        shown.append([counts[noun] for noun in ("trials", "finalists", "failed")])
    rows = tables_of(page := render(log, with_source=False))["workload"]
    reported = [[int(row[noun]) for noun in ("trials", "finalists", "failed")] for row in rows]
    assert shown == reported == [[3, 2, 2], [0, 1, 0]] and "3 trials, 3 finalists" in page
