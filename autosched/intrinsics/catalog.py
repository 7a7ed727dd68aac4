"""The intrinsics that ship with the package, and those of installed plug-ins."""

import pkgutil
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import ModuleType

import cloudpickle

from autosched import plugins
from autosched.errors import ArgumentError, summary
from autosched.hardware import Hardware
from autosched.hardware.calibration import confirmed_names
from autosched.intrinsics.records import Intrinsic


def _families() -> list[ModuleType]:
    """The modules beside this one that list INTRINSICS, fastest first."""
    names = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (import_module(f"{__package__}.{name}") for name in names)
    families = (module for module in modules if hasattr(module, "INTRINSICS"))
    return sorted(families, key=lambda family: -max(each.rate for each in family.INTRINSICS))


FAMILIES = _families()
SHIPPED = {intrinsic.name: intrinsic for family in FAMILIES for intrinsic in family.INTRINSICS}

IntrinsicsLike = Iterable[Intrinsic | str] | Intrinsic | None


def available() -> dict[str, Intrinsic]:
    """The shipped ones, and the installed."""
    return SHIPPED | {each.name: each for each in plugins.installed("autosched.intrinsics", _admit)}


def select(wanted: IntrinsicsLike) -> tuple[Intrinsic, ...]:
    """Records as they are; a name stands for an available intrinsic or for a whole family."""
    known = available()
    if wanted is None:
        return tuple(known.values())
    chosen: dict[str, Intrinsic] = {}
    is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
    for each in [wanted] if is_one else wanted:  # type: ignore[union-attr]
        if isinstance(each, Intrinsic):
            chosen[each.name] = each
            continue
        named = {name: one for name, one in known.items() if f"{name}.".startswith(f"{each}.")}
        if not named:
            raise _unknown(each, known)
        chosen |= named
    return tuple(chosen.values())


def for_a_key(intrinsics: Iterable[Intrinsic]) -> list[Intrinsic | str]:
    """A cache's key holds the package's source, so that a shipped one is known by its name."""
    return [x.name if SHIPPED.get(x.name) is x else x for x in intrinsics]


def by_name(extra: Iterable[Intrinsic]) -> dict[str, Intrinsic]:
    """Everything that a schedule may name."""
    return available() | {intrinsic.name: intrinsic for intrinsic in extra}


def permitted(intrinsics: Iterable[Intrinsic], tf32: bool) -> tuple[Intrinsic, ...]:
    return tuple(each for each in intrinsics if tf32 or not each.approximate)


def trusted(intrinsics: Iterable[Intrinsic], hardware: Hardware) -> tuple[Intrinsic, ...]:
    """For a kernel that nothing will check: those that hardware has confirmed, if there are any."""
    present = tuple(each for each in intrinsics if each.requires <= hardware.features)
    if all(each.confirmed for each in present):
        return present
    names = confirmed_names(hardware)
    return tuple(each for each in present if each.confirmed or each.name in names) or present


def check_portable(intrinsics: Iterable[Intrinsic]) -> None:
    """Worker processes get their intrinsics pickled."""
    for intrinsic in intrinsics:
        try:
            if SHIPPED.get(intrinsic.name) is not intrinsic:
                cloudpickle.dumps(intrinsic)
        except Exception as error:
            raise ArgumentError(
                f"The intrinsic {intrinsic.name} cannot be sent to a worker process: "
                f"{summary(error)}. Its functions may use only what can be pickled."
            ) from error


def _admit(candidate: object, others: list[Intrinsic]) -> None:
    if not isinstance(candidate, Intrinsic):
        raise TypeError(f"it gives a {type(candidate).__name__}, not an Intrinsic")
    if candidate.name in SHIPPED or any(candidate.name == each.name for each in others):
        raise ValueError(f"there is an intrinsic called {candidate.name} already")
    check_portable([candidate])


def _unknown(name: object, known: Iterable[str]) -> ArgumentError:
    near = get_close_matches(str(name), known, 1, cutoff=0.8)
    families = dict.fromkeys(".".join(each.split(".")[:2]) for each in known)
    hint = f"Did you mean {near[0]}?" if near else f"The families are {', '.join(families)}."
    return ArgumentError(f"Unknown intrinsic {name!r}. {hint}")
