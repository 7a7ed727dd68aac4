"""The `autosched` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from autosched import __version__
from autosched.cli import calibrating, commands, inspecting, log_commands
from autosched.cli.terminal import printable
from autosched.errors import AutoschedError
from autosched.logs import DEFAULT_LOG
from autosched.workloads import NAMED


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII locale has no µ.
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            return int(options.command(options) or 0)
    except (AutoschedError, OSError) as error:
        _report("error", error)
        return 2
    except KeyboardInterrupt:
        return 130


def _report(kind: str, message: object) -> None:
    print(f"autosched: {kind}: {printable(str(message))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autosched", description="Tune TensorIR functions.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, workload_count: str | None = None) -> argparse.ArgumentParser:
        command = _add(subparsers, getattr(commands, name), summary)
        named = ", ".join(NAMED)
        command.add_argument("workload", nargs=workload_count, help=f"file.py:function, or {named}")
        command.add_argument(
            "--target", help="cpu, cuda or a TVM tag (default: cuda if there is a GPU, else cpu)"
        )
        return command

    tune = add("tune", "Search for a fast schedule, and log every trial.")
    tune.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="without it or --trials: until converged",
    )
    tune.add_argument("--trials", type=int, metavar="COUNT")
    tune.add_argument("--seed", type=int, default=0)
    tune.add_argument("--cluster", metavar="ADDRESS", help="use Ray: auto, or ray://HOST:PORT")
    tune.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="for each symbolic size, a range or likely values: m=1..4096 or m=1,8,64",
    )
    build = add("build", "Compile the best logged schedule, without measuring.")
    build.add_argument(
        "-o", "--output", metavar="FILE", help="a library if it ends in .so, else source; - prints"
    )
    build.add_argument("--require-tuned", action="store_true", help="fail without a record")
    add("show", "Summarise a log, or print one workload's best schedule.", "?")
    inspecting.add_commands(subparsers)
    calibrating.add_command(subparsers)
    report = _add(subparsers, log_commands.report, "Write a log up as one HTML page.")
    report.add_argument(
        "-o", "--output", metavar="FILE", default="report.html", help="(%(default)s)"
    )
    report.add_argument("--no-source", action="store_true", help="do not compile the winners")
    report.add_argument(
        "--bandwidth",
        type=float,
        metavar="GB/S",
        help="memory bandwidth, for devices whose own is unknown",
    )
    summary = "Merge, prune, verify or import logs."
    _add_log_commands(subparsers.add_parser("log", help=summary, description=summary))
    return parser


def _shape(text: str) -> tuple[str, tuple[int, ...] | list[int]]:
    name, _, values = text.partition("=")
    try:
        if ".." in values:
            return name, tuple(map(int, values.split("..")))
        return name, list(map(int, values.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like m=1..4096 or m=1,8,64") from None


def _add_log_commands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    merge = _add(subparsers, log_commands.merge, "Add other logs' records to the log.")
    merge.add_argument("sources", nargs="+", metavar="SOURCE", help="file or folder; not changed")
    prune = _add(subparsers, log_commands.prune, "Drop the records that build would never use.")
    prune.add_argument("--keep", type=int, default=1, metavar="COUNT", help="best schedules (1)")
    prune.add_argument("--dry-run", action="store_true", help="only count")
    verify = _add(subparsers, log_commands.verify, "Replay, compile and check the winners.")
    verify.add_argument("--compile-only", action="store_true", help="run no kernel")
    imported = _add(subparsers, log_commands.import_, "Add a MetaSchedule database to the log.")
    imported.add_argument("database", metavar="FOLDER", help="MetaSchedule's work_dir")
    imported.add_argument("--device", metavar="NAME", help="what it was timed on")


def _add(subparsers: Any, run: Callable[..., Any], summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = subparsers.add_parser(
        run.__name__.rstrip("_"), help=summary, description=summary
    )
    command.set_defaults(command=run)
    command.add_argument("--log", default=DEFAULT_LOG, help="file or folder (%(default)s)")
    return command
