import json
import os
import threading

import pytest

from autosched import AutoschedWarning, LogError
from autosched.logs import (
    LogWriter,
    Workload,
    best_dispatch,
    best_record,
    read_log,
    upkeep,
)
from autosched.logs.files import as_lines
from autosched.logs.upkeep import merge, prune
from tests.logs.samples import H100, QUERIES, SIZES, random_entries
from tests.logs.test_files import record


def write(path, entries):
    path.write_text("".join(as_lines(entries)))
    return path


def choices(log):
    trials = [best_record(log, *query, sizes) for query in QUERIES for sizes in SIZES]
    return trials, [best_dispatch(log, *query) for query in QUERIES]


@pytest.mark.parametrize("seed", range(20))
def test_pruning_changes_no_choice_even_if_it_stops_halfway(tmp_path, seed):
    entries = random_entries(seed, 60 + 15 * seed)
    write(tmp_path / "a.jsonl", entries[:40])
    second = write(tmp_path / "b.jsonl", entries[40:])
    before, unpruned = choices(tmp_path), second.read_bytes()
    total, kept = prune(tmp_path)
    assert kept < total == len(entries) - 2 and choices(tmp_path) == before
    assert prune(tmp_path)[0] == kept and choices(tmp_path) == before
    second.write_bytes(unpruned)
    assert choices(tmp_path) == before


def test_a_refuted_schedule_stays_out_when_an_old_copy_is_merged_back(tmp_path, log):
    lucky, wrong = record(1.0), record(None, status="wrong_result", step=1.0)
    write(log, [lucky, record(2.0), record(3.0), record(None, status="crash"), wrong])
    assert prune(log) == (5, 2)
    merge([write(tmp_path / "old.jsonl", [lucky])], log)
    assert best_record(log, "key", H100) == record(2.0)


def test_pruning_keeps_as_many_as_asked_and_whatever_it_cannot_read(tmp_path, log):
    write(log, [Workload("new", "f()", None), *(record(float(n)) for n in range(1, 9))])
    unknown = '{"version":1,"kind":"future"}\nrubbish\n'
    log.write_text(text := log.read_text().replace('"run"', '"mine":1,"run"') + unknown)
    log.chmod(0o640)
    (link := tmp_path / "link.jsonl").symlink_to(log)
    with pytest.warns(AutoschedWarning, match="damaged"):
        assert prune(link, keep=3, dry_run=True) == (8, 3) and log.read_text() == text
        assert prune(tmp_path, keep=3) == (8, 3)
    assert link.read_text() == "".join(text.splitlines(True)[:4]) + unknown
    assert link.is_symlink() and log.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_the_logs_as_they_were(tmp_path, log):
    resource = pytest.importorskip("resource")
    other = write(tmp_path / "other.jsonl", random_entries(1))
    text = write(log, random_entries(0)).read_text()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(text) + 500, limits[1]))
        with pytest.raises(LogError, match="Cannot write"):
            merge([other], log)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        with pytest.raises(LogError, match="Cannot prune"):
            prune(log)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.read_text() == text and len(os.listdir(tmp_path)) == 2


def test_a_search_that_appends_during_pruning_loses_nothing(log, monkeypatch):
    writer = LogWriter(write(log, [record(2.0), record(3.0)]), H100)
    search = threading.Thread(target=writer.append, args=[record(1.0)])
    rewrite = upkeep._rewrite

    def once_the_search_waits(*arguments):
        search.start()
        search.join(0.3)
        rewrite(*arguments)

    monkeypatch.setattr(upkeep, "_rewrite", once_the_search_waits)
    prune(log)
    search.join()
    assert read_log(log).records == [record(2.0), record(1.0)]


@pytest.mark.parametrize("name", ["all.jsonl", "all"])
def test_merging_adds_each_record_once(tmp_path, name):
    entries, merged = random_entries(0), tmp_path / name
    first, second = write(tmp_path / "a.jsonl", entries[:80]), tmp_path / "b.jsonl"
    respelt = (json.dumps(json.loads(line), sort_keys=True) for line in as_lines(entries[50:]))
    second.write_text("\n".join(respelt), "utf-16")
    count = len(set(as_lines(entries))) - 2
    assert [merge([first, second], merged), merge([second, merged], merged)] == [count, 0]
    whole = write(tmp_path / "whole.jsonl", entries)
    assert choices(merged) == choices(whole)
    assert sorted(as_lines(read_log(merged).records)) == sorted(as_lines(read_log(whole).records))
    for file in merged.glob("*.jsonl"):
        assert len(read_log(file).devices) == 1 and len(read_log(file).workloads) == 2


def test_a_bad_source_stops_a_merge_before_it_writes(tmp_path, log):
    good, newer = write(tmp_path / "good.jsonl", [record(1.0)]), tmp_path / "newer.jsonl"
    newer.write_text('{"version": 2}\n')
    for source, cause in ((newer, "version 2"), (tmp_path / "missing", "no log at")):
        with pytest.raises(LogError, match=cause):
            merge([good, source], log)
    assert not log.exists()
