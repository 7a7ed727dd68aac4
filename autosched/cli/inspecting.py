"""The commands `explain` and `check-intrinsic`."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import autosched
from autosched.cli.loading import chosen_target, load_from_file, load_workload
from autosched.errors import ArgumentError
from autosched.inspection.kit.layouts import draw_layouts
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import select


def add_commands(subparsers: Any) -> None:
    summary = "List the rules and intrinsics that apply, and why the others do not."
    command = subparsers.add_parser("explain", help=summary, description=summary)
    command.set_defaults(command=explain)
    command.add_argument("workload", help="file.py:function, or a built-in name")
    command.add_argument("--target", help="default: cuda if there is a GPU, else cpu")

    summary = "Check intrinsics' layouts, results and assembly."
    command = subparsers.add_parser("check-intrinsic", help=summary, description=summary)
    command.set_defaults(command=check_intrinsic)
    command.add_argument("intrinsic", nargs="+", help="a name, a family, or file.py:name")
    command.add_argument("--target", help="default: this machine, or else one that has it")
    command.add_argument("--draw", action="store_true", help="draw the layouts first")


def explain(options: Namespace) -> None:
    print(autosched.explain(load_workload(options.workload), chosen_target(options.target)))


def check_intrinsic(options: Namespace) -> None:
    chosen = select([each for name in options.intrinsic for each in _named(name)])
    if options.draw:
        print(*map(draw_layouts, chosen), sep="\n\n", end="\n\n")
    try:
        print(autosched.check_intrinsic(chosen, options.target))
    except autosched.IntrinsicError as error:
        print(error.report, flush=True)
        raise


def _named(name: str) -> list[Intrinsic | str]:
    if ":" not in name and not name.endswith(".py"):
        return [name]
    found = load_from_file(name, ArgumentError, "an intrinsic")
    records = list(found) if isinstance(found, Iterable) else [found]
    if not all(isinstance(each, Intrinsic) for each in records):
        raise ArgumentError(f"{name} is a {type(found).__name__}, not an Intrinsic or a list.")
    return records
