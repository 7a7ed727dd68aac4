import io
import re

import pytest

from autosched import Trial, workloads
from autosched.analysis import Program
from autosched.analysis.work import count_work
from autosched.cli import main
from autosched.cli.peers import time_numpy
from autosched.logs import Device, LogWriter, Record, read_log
from autosched.tuning.progress import Progress, format_rate

SOURCE = """
from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def double(X: T.Buffer((64, 128), "float32"), Y: T.Buffer((64, 128), "float32")):
    for i, j in T.grid(64, 128):
        with T.sblock("double"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] * 2

def make():
    return double

def rows():
    from tvm import te
    x = te.placeholder((te.var("m"), 16), name="X")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * 2)])

def broken():
    return 1 / 0
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").write_text(SOURCE)
    return lambda line: (main([*line.split(), "--target", "cpu"]), *capsys.readouterr())


def test_a_plain_product_is_timed_beside_numpy():
    assert time_numpy(Program(workloads.matmul(64, 64, 64, "float32"))) > 0
    assert time_numpy(Program(workloads.matmul(64, 64, 64, "int8"))) is None
    assert time_numpy(Program(workloads.softmax(64, 64, "float32"))) is None


def test_tune_build_and_show(run, tmp_path):
    status, out, err = run("build ops.py:double")
    assert status == 0 and "default schedule" in out and "warning: The log" in err
    status, _, err = run("build ops.py:double --require-tuned -o kernel.so")
    assert status == 2 and "error: The log" in err and not (tmp_path / "kernel.so").exists()
    status, out, _ = run("tune ops.py:double --trials 3")
    assert status == 0 and "3 ok" in out and re.search(r"speed-up: [\d.]+×", out)
    assert "from the log, as tuned on" in run("build ops.py:make --require-tuned -o kernel.ll")[1]
    assert "define" in (tmp_path / "kernel.ll").read_text()
    assert run("build ops.py:make -o kernel.so")[0] == 0
    assert (tmp_path / "kernel.so").read_bytes().startswith(b"\x7fELF")
    assert re.search(r"double\(X: float32\[64, 128\].*\n.*3 ok", run("show")[1])
    assert 'T.sblock("double")' in run("show ops.py:double")[1]


@pytest.mark.slow
def test_a_range_of_sizes_is_tuned_pruned_shown_and_built(run):
    assert "geometric mean" in run("tune ops.py:rows --shape m=1..64 --trials 2")[1]
    assert main(["log", "prune"]) == main(["log", "verify", "--compile-only"]) == 0
    # Which schedule serves which sizes is up to the timings.
    shown, (dispatch,) = run("show ops.py:rows")[1], read_log("tuning_logs").dispatches
    rows = re.findall(r"m in (\d+)\.\.(\d+): schedule (\d+)", shown)
    assert [[{"m": [int(a), int(b)]}, int(n)] for a, b, n in rows] == dispatch.table
    assert (rows[0][0], rows[-1][1]) == ("1", "64")
    assert shown.count("def main(") == len(dispatch.variants) and "T.sblock" in shown
    assert "from the log" in run("build ops.py:rows")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune gemm", "Unknown workload 'gemm'"),
        ("tune missing.py:f", "no Python file missing.py"),
        ("tune ops.py:triple", "nothing called 'triple'"),
        ("tune ops.py:broken", "ZeroDivisionError"),
        ("tune ops.py:rows", "shapes"),
        ("tune matmul --trials 0", "trials"),
        ("show --log missing.jsonl", "no log at"),
    ],
)
def test_a_mistake_gets_one_line(run, line, cause):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_show_copes_with_an_ascii_terminal_and_odd_names(log, monkeypatch):
    device = Device("cuda", "sm_90", "\x1b[2JCafé", 1)
    LogWriter(log, device).append(Record("key", device, "run", Trial("ok", 1e-5, {}, []), {}))
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", "--log", str(log)]) == 0
    out.seek(0)
    assert out.read() == "key\n  [2JCaf?, 1 cores: best 10 ?s; trials: 1 ok\n"


def test_the_progress_bar_shows_trials_best_rate_and_failures(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    progress = Progress(Program(workloads.matmul(1000, 1000, 1000)), None, 4)
    for status, latency in (("ok", 4e-5), ("crash", None), ("ok", 1e-5)):
        progress.add(Trial(status, latency, {}, []))
    progress.close()
    assert "3 trials, best 10 µs, 200 TFLOP/s, 1 crash" in terminal.getvalue()


@pytest.mark.parametrize(
    ("mask", "rate"), [("", "4.19"), ("causal", "2.11"), ("padded", "at most 4.19")]
)
def test_a_rate_counts_what_a_mask_lets_through(mask, rate):
    func = workloads.attention(1, 1, 128, 128, 64, **{mask: True} if mask else {})
    assert format_rate(count_work(Program(func)), 1e-6) == f"{rate} TFLOP/s"
