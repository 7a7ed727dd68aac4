import json
import os
from dataclasses import replace

import pytest

from autosched import AutoschedWarning
from autosched.logs import (
    Dispatch,
    LogWriter,
    Record,
    best_dispatch,
    best_first,
    best_record,
    lines,
    read_log,
    records_for,
    tuned_workloads,
)
from autosched.logs.files import as_lines
from autosched.tir.relaxations import RELAXED
from tests.logs.samples import H100, QUERIES, SIZES, random_entries
from tests.logs.test_files import record

SPELLINGS = {
    "as written": lambda line: line,
    "spaced": lambda line: json.dumps(json.loads(line)) + "\r\n",
    "sorted": lambda line: json.dumps(json.loads(line), sort_keys=True) + "\n",
    "on one line": str.strip,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", range(4))
def test_the_index_finds_what_reading_everything_does(tmp_path, seed, spelling):
    entries = random_entries(seed)
    for name, part in (("a.jsonl", entries[:50]), ("b.jsonl", entries[50:])):
        (tmp_path / name).write_text("".join(map(SPELLINGS[spelling], as_lines(part))))
    records = [each for each in entries if isinstance(each, Record)]
    assert read_log(tmp_path).records == records
    assert read_log(tmp_path).dispatches == [x for x in entries if isinstance(x, Dispatch)]
    assert read_log(tmp_path, ["b2"]).records == [x for x in records if x.workload == "b2"]
    for query in QUERIES:
        for sizes in SIZES:
            ranking = best_first(records_for(records, *query), sizes)
            assert best_record(tmp_path, *query, sizes) == next(iter(ranking), None)
    assert tuned_workloads(tmp_path) == {
        each: {x.device for x in records if x.workload == each.key and x.trial.latency}
        for each in entries[:2]
    }


def test_only_the_winner_is_parsed_and_only_new_lines_are_read(log, monkeypatch):
    writer, parsed = LogWriter(log, H100), []
    writer.append(*(record(float(n)) for n in range(500, 1, -1)))
    parse = lines.from_json
    monkeypatch.setattr(lines, "from_json", lambda line: parsed.append(line) or parse(line))
    assert best_record(log, "key", H100) == record(2.0)
    writer.append(record(1.0))
    assert best_record(log, "key", H100) == record(1.0)
    assert [line["latency"] for line in parsed] == [2.0, 1.0]


def test_a_file_that_was_rewritten_is_read_again(log):
    for latencies in ([2.0, 3.0], [4.0, 1.0], [5.0, 6.0, 7.0], [8.0]):
        log.write_text("".join(as_lines(map(record, latencies))))
        os.utime(log, (latencies[0], 0))
        assert best_record(log, "key", H100) == record(min(latencies))
    log.unlink()
    assert best_record(log, "key", H100) is None


def test_a_line_that_was_half_written_counts_once_it_is_whole(log):
    text = "".join(as_lines([record(2.0), record(1.0)]))
    for kept, best in ((-30, 2.0), (-1, 1.0), (None, 1.0)):
        log.write_text(text[:kept])
        assert best_record(log, "key", H100) == record(best)


def test_trials_are_ranked_among_those_of_their_sizes():
    small, large = (
        replace(each, trial=replace(each.trial, sizes={"m": m}))
        for each, m in ((record(1.0), 8), (record(2.0), 64))
    )
    assert best_first([small, large], {"m": 64}) == [large]
    assert best_first([small, large, record(3.0)]) == [record(3.0)]


def dispatch(step, device=H100, approximate=False, table=None):
    variants = [{"at": {"m": 8}, "steps": [["unroll", step]]}]
    table = table or [[{"m": [1, 8]}, 0]]
    return Dispatch("key", device, "run", {"m": [1, 8]}, variants, table, approximate)


def test_the_last_sound_dispatch_of_the_nearest_device_wins(log):
    writer, other = LogWriter(log, H100), H100._replace(name="NVIDIA H200")
    writer.append(dispatch(1), dispatch(2), dispatch(3, other), dispatch(4, approximate=True))
    assert best_dispatch(log, "key", H100) == dispatch(2)
    assert best_dispatch(log, "key", H100, RELAXED) == dispatch(4, approximate=True)
    assert best_dispatch(log, "key", H100._replace(arch="sm_80")) is None
    writer.append(record(None, status="wrong_result", step=2))
    writer.append(dispatch(5, table=[[{"m": [1, 8]}, 1]]))
    with pytest.warns(AutoschedWarning, match="line 6 is damaged.*table"):
        assert best_dispatch(log, "key", H100) == dispatch(1)
