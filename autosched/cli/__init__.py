"""The `autosched` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from autosched import __version__
from autosched.cli import commands, inspecting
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
            options.command(options)
    except (AutoschedError, OSError) as error:
        _report("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _report(kind: str, message: object) -> None:
    print(f"autosched: {kind}: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autosched", description="Tune TensorIR functions.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, workload_count: str | None = None) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(command=getattr(commands, name))
        named = ", ".join(NAMED)
        command.add_argument("workload", nargs=workload_count, help=f"file.py:function, or {named}")
        command.add_argument(
            "--target", help="cpu, cuda or a TVM tag (default: cuda if there is a GPU, else cpu)"
        )
        command.add_argument("--log", default=DEFAULT_LOG, help="file or folder (%(default)s)")
        return command

    tune = add("tune", "Search for a fast schedule, and log every trial.")
    tune.add_argument("--time-limit", type=float, metavar="SECONDS", help="60, without --trials")
    tune.add_argument("--trials", type=int, metavar="COUNT")
    tune.add_argument("--seed", type=int, default=0)
    build = add("build", "Compile the best logged schedule, without measuring.")
    build.add_argument("-o", "--output", metavar="FILE", help="write the source here; - prints it")
    add("show", "Summarise a log, or print one workload's best schedule.", "?")
    inspecting.add_commands(subparsers)
    return parser
