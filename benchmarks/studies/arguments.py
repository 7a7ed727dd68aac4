"""The command line of a study that races named cases, tuned or not."""

import argparse
from collections.abc import Collection


def names_and_time_limit(description: str | None, known: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(known), metavar="NAME")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}")
    return options
