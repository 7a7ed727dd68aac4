"""The commands that work on logs alone."""

import os
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path

from autosched.building.importing import import_metaschedule
from autosched.cli import verifying
from autosched.cli.terminal import printable
from autosched.errors import ArgumentError, AutoschedWarning
from autosched.logs import upkeep
from autosched.logs.files import existing_files
from autosched.logs.lines import lines_of
from autosched.logs.reading import by_workload


def merge(options: Namespace) -> None:
    print(f"Added {upkeep.merge(options.sources, options.log)} records to {options.log}.")


def prune(options: Namespace) -> None:
    if options.keep < 1:
        raise ArgumentError(f"--keep must be at least 1, not {options.keep}.")
    before, after = upkeep.prune(options.log, options.keep, options.dry_run)
    print(f"{'Would keep' if options.dry_run else 'Kept'} {after} of {before} records.")


def import_(options: Namespace) -> None:
    added = import_metaschedule(options.database, log=options.log, device=options.device)
    print(f"Added {added} records to {options.log}.")


def verify(options: Namespace) -> int:
    files, counts = existing_files(options.log), Counter[str]()
    if damaged := sum(line.entry is None for path in files for line in lines_of(path)):
        counts[verifying.FAULT] += 1
        print(f"{verifying.FAULT:9}{damaged} damaged lines")
    with warnings.catch_warnings(action="ignore", category=AutoschedWarning):
        for key, contents in by_workload(options.log):
            workload = contents.workloads.get(key)
            for winner in verifying.winners_in(contents):
                outcome, reason = verifying.judge(workload, winner, not options.compile_only)
                counts[outcome] += 1
                line = f"{outcome:9}{workload.signature if workload else key}"
                line += "".join(f", {name}={value}" for name, value in winner.sizes.items())
                line += f" on {winner.device.name}" + f" with {winner.needs}" * any(winner.needs)
                print(printable(f"{line}. {reason}".rstrip()), flush=True)
    print(", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "The log has no winners.")
    return int(verifying.FAULT in counts)


def report(options: Namespace) -> None:
    from autosched.cli.report import render  # Its statistics are slow to import.

    output, files = Path(options.output).expanduser(), existing_files(options.log)
    if output.suffix == ".jsonl" or (output.exists() and any(map(output.samefile, files))):
        raise ArgumentError(f"{output} is the name of a log. Give the page another.")
    if not os.access(output.parent, os.W_OK):
        raise ArgumentError(f"Cannot write {output}: its folder is missing or read-only.")
    if options.bandwidth is not None and not 1e-3 <= options.bandwidth <= 1e9:
        raise ArgumentError(f"--bandwidth is in GB/s, as in 3350, not {options.bandwidth:g}.")
    page = render(options.log, not options.no_source, options.bandwidth and options.bandwidth * 1e9)
    output.write_bytes(page.encode(errors="replace"))
    print(f"Wrote {output}.")
