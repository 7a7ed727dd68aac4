"""What `autosched calibrate` has found out about an architecture, kept for this user."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from autosched.errors import ArgumentError
from autosched.hardware.description import Hardware

VARIABLE = "AUTOSCHED_CALIBRATION"


def folder() -> Path:
    base = os.environ.get("XDG_DATA_HOME", "")
    default = os.path.join(base if os.path.isabs(base) else "~/.local/share", "autosched")
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or default))


def prior_path(hardware: Hardware) -> Path:
    return folder() / f"{hardware.arch}.ubj.gz"


def confirmed_path(hardware: Hardware) -> Path:
    return folder() / f"{hardware.arch}.json"


def confirmed_names(hardware: Hardware) -> set[str]:
    """Of the intrinsics that gave right results on such a device."""
    path = confirmed_path(hardware)
    if not os.path.isfile(path):
        return set()
    try:
        return set(json.loads(path.read_text())["confirmed"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ArgumentError(
            f"{path} cannot be read. Delete it, or run autosched calibrate again."
        ) from error


def save_confirmed(hardware: Hardware, names: Iterable[str]) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    content = {"device": hardware.name, "confirmed": sorted(names)}
    confirmed_path(hardware).write_text(json.dumps(content, indent=1))
