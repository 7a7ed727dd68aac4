import bz2
import codecs
import gzip
import json
import lzma
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest

from autosched import AutoschedWarning, LogError
from autosched.logs import (
    Device,
    LogWriter,
    Record,
    Trial,
    best_first,
    best_record,
    read_log,
    records_for,
)
from autosched.tir.relaxations import RELAXED, Relaxations

H100 = Device("cuda", "sm_90", "NVIDIA H100", 132)


def record(latency, run="a", status="ok", device=H100, supersedes=(), step=None):
    trial = Trial(status, latency, {"0.x": 1}, [["unroll", step or latency]])
    return Record("key", device, run, trial, {"tvm": "0"}, supersedes)


RECORDS = [record(3.0), record(1.0), record(None, status="crash"), record(2.0)]


@pytest.fixture
def text(log):
    LogWriter(log, H100).append(*RECORDS)
    return log.read_bytes()


def read_quietly(log):
    """Whole, and through the index."""
    with warnings.catch_warnings(action="error"):
        assert read_log(log, ["key"]) == read_log(log)
        return read_log(log).records


@pytest.mark.parametrize(
    ("change", "copies"),
    [
        pytest.param(lambda text: text, 1, id="as written"),
        pytest.param(lambda text: text + text[:70], 1, id="torn last line"),
        pytest.param(lambda text: text.rstrip(), 1, id="no final newline"),
        pytest.param(lambda text: b"\n" + text.replace(b"\n", b"\n \n"), 1, id="blank lines"),
        pytest.param(lambda text: text.replace(b"\n", b"\r\n"), 1, id="CRLF"),
        pytest.param(lambda text: codecs.BOM_UTF8 + text, 1, id="BOM"),
        pytest.param(lambda text: text.decode().encode("utf-16"), 1, id="UTF-16"),
        pytest.param(lambda text: 2 * (codecs.BOM_UTF8 + text), 2, id="joined"),
        pytest.param(lambda text: 2 * (codecs.BOM_UTF8 + text.rstrip()), 2, id="joined in a line"),
    ],
)
def test_a_log_reads_whole_however_it_was_saved(log, text, change, copies):
    log.write_bytes(change(text))
    assert read_quietly(log) == RECORDS * copies


@pytest.mark.parametrize("kept", [3, 70, -1])
def test_writing_goes_on_after_a_torn_line(log, text, kept):
    log.write_bytes(text[:kept])
    LogWriter(log, H100).append(record(9.0))
    assert read_quietly(log) == RECORDS * (kept == -1) + [record(9.0)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:50],
        lambda line: b"\xff\x00 rubbish",
        lambda line: b"[1, 2]",
        lambda line: b"[" * 100_000,
        lambda line: line.replace(b'"latency":1.0', b'"latency":NaN'),
        lambda line: line.replace(b'"latency":1.0', b'"latency":-1'),
        lambda line: line.replace(b'"latency":1.0', b'"latency":"1"'),
        lambda line: line.replace(b'[["unroll",1.0]]', b"[3]"),
        lambda line: line.replace(b'"version":1,', b""),
    ],
)
def test_a_damaged_line_is_skipped_and_named(log, text, damage):
    lines = text.split(b"\n")
    log.write_bytes(b"\n".join([lines[0], damage(lines[1]), *lines[2:]]))
    with pytest.warns(AutoschedWarning, match="line 2 is damaged"):
        assert read_log(log).records == [RECORDS[0], *RECORDS[2:]]
    with pytest.warns(AutoschedWarning, match="line 2 is damaged"):
        assert best_record(log, "key", H100) == RECORDS[3]


def test_a_newer_format_is_an_error(log, text):
    log.write_bytes(text + json.dumps({"version": 2}).encode())
    with pytest.raises(LogError, match=r"line 5 has format version 2.*Upgrade"):
        read_log(log)
    for _ in range(2):
        with pytest.raises(LogError, match="line 5 has format version 2"):
            best_record(log, "another key", H100)


def test_a_file_that_is_no_log_is_left_alone(log):
    log.write_text("import numpy\n")
    with pytest.raises(LogError, match="not a tuning log"):
        LogWriter(log, H100)
    assert log.read_text() == "import numpy\n"


def test_a_folder_has_a_file_for_each_device_and_reads_as_one(tmp_path):
    other = H100._replace(name="NVIDIA H200")
    for device in (H100, other):
        LogWriter(tmp_path / "logs", device).append(record(1.0, device=device))
    assert len(list((tmp_path / "logs").glob("nvidia-h?00.jsonl"))) == 2
    assert [each.device for each in read_log(tmp_path / "logs").records] == [H100, other]


@pytest.mark.slow
def test_two_processes_share_a_log(log):
    script = f"""
from tests.logs.test_files import *
writer = LogWriter({str(log)!r}, H100)
print(flush=True); input()
for n in range(1, 301):
    writer.append(record(float(n), sys.argv[1], step="x" * 20_000))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, run], **pipes) for run in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [writer.communicate() and writer.returncode for writer in writers] == [0, 0]
    assert len({(each.run, each.trial.latency) for each in read_quietly(log)}) == 600


def test_times_taken_side_by_side_decide():
    lucky, steady = record(1.0), record(1.1)
    finals = [
        replace(each, trial=replace(each.trial, latency=latency), supersedes=("a",))
        for each, latency in ((lucky, 1.4), (steady, 1.2))
    ]
    assert best_first([lucky, steady, *finals])[0] == finals[1]
    later = record(1.3, "b", supersedes=("a", "b"))
    assert best_first([lucky, steady, *finals, later])[0] == later
    interrupted = record(0.9, "c")
    assert best_first([lucky, steady, *finals, later, interrupted])[0] == interrupted


def test_a_schedule_that_was_once_wrong_never_wins():
    refuted = record(None, status="wrong_result", step=1.0)
    assert best_first([record(1.0), record(2.0), refuted]) == [record(2.0)]


@pytest.mark.parametrize("name", Relaxations._fields)
def test_a_relaxed_record_is_used_only_when_asked_for(name, log):
    fast = replace(record(0.5), trial=replace(record(0.5).trial, **{name: True}))
    LogWriter(log, H100).append(fast, record(1.0))
    assert records_for(read_quietly(log), "key", H100) == [record(1.0)]
    assert best_record(log, "key", H100, RELAXED._replace(**{name: False})) == record(1.0)
    assert best_record(log, "key", H100, Relaxations(**{name: True})) == fast


def test_unlike_devices_are_never_compared():
    faster = record(0.5, device=H100._replace(name="NVIDIA H200"))
    older = record(0.1, device=H100._replace(arch="sm_80"))
    assert records_for([faster, older, record(1.0)], "key", H100) == [record(1.0)]
    assert records_for([faster, older], "key", H100) == [faster]
    assert records_for([older], "key", H100) == []


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("xz", lzma), ("bz2", bz2)])
def test_a_compressed_log_is_read_and_never_written(log, text, suffix, module):
    packed = log.rename(f"{log}.{suffix}")
    packed.write_bytes(content := module.compress(text))
    assert read_quietly(packed) == read_quietly(packed.parent) == RECORDS
    with pytest.raises(LogError, match="compressed"):
        LogWriter(packed, H100)
    packed.write_bytes(content[:-9])
    with pytest.raises(LogError, match="decompress"):
        read_log(packed)


def test_an_editors_files_are_no_part_of_a_folder(log, text):
    (log.parent / f".#{log.name}").symlink_to("editor.123")
    (log.parent / f"._{log.name}").write_bytes(b"\0\5\26\7")
    assert read_quietly(log.parent) == RECORDS


def test_a_pointer_of_git_lfs_is_named_and_left_alone(log):
    log.write_text(pointer := "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    for use in (read_log, lambda log: LogWriter(log, H100)):
        with pytest.raises(LogError, match="git lfs pull"):
            use(log)
    assert log.read_text() == pointer
