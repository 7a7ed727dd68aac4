"""The values that a user allows a decision to take."""

from collections.abc import Callable, Iterable, Mapping, Set
from difflib import get_close_matches
from inspect import signature

from autosched.errors import ArgumentError
from autosched.rules import DECISIONS, forms


class Pins:
    """A pin names a decision without its stage, and holds for every stage."""

    def __init__(
        self, given: Mapping[str, object], call: Callable[..., object] | None = None
    ) -> None:
        """They may be misspelt options of the `call` whose keywords they were."""
        self._options = list(signature(call).parameters) if call else []
        self._allowed: dict[str, list[object]] = {}
        for name, value in given.items():
            values = list(value) if isinstance(value, list | tuple | range) else [value]
            if not values or not all(isinstance(each, int | str) for each in values):
                raise ArgumentError(
                    f"{name}={value!r} is no option of this call, and no value of a decision."
                )
            if name == forms.DECISION and not set(values) <= set(forms.NAMES):
                raise ArgumentError(f"{name} must be one of {list(forms.NAMES)}, not {value!r}.")
            self._allowed[name] = values

    @property
    def names(self) -> Set[str]:
        return self._allowed.keys()

    def allowed(self, decision: str) -> list[object] | None:
        return self._allowed.get(decision.partition(".")[2]) if self._allowed else None

    def among(self, decision: str, options: list[str]) -> list[str]:
        """Those that are allowed; or all, if the pin is meant for another part of the function."""
        return [each for each in options if each in (self.allowed(decision) or ())] or options

    def admit(self, decisions: Mapping[str, object]) -> bool:
        """Whether a finished trial keeps to the pins."""
        kept = (value in (self.allowed(name) or [value]) for name, value in decisions.items())
        return all(kept) and self.unmet(decisions) is None

    def unmet(self, decisions: Iterable[str]) -> str | None:
        """A pin that switches something on, though these decisions never came to it."""
        made = {name.partition(".")[2] for name in decisions}
        for name, values in self._allowed.items():
            is_off = any(value is False or (value == 1 and value is not True) for value in values)
            # A user's rule need not apply to the stages that are tiled.
            if name in DECISIONS - {forms.DECISION} and name not in made and not is_off:
                return f"{name}={values}"
        return None

    def refuse(self, unknown: Set[str], known: Set[str]) -> None:
        for name in sorted(unknown):
            near = get_close_matches(name, [*known, *self._options], 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise ArgumentError(f"{name} is neither an option nor a decision of the rules.{hint}")
