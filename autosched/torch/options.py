"""The options that the backend, `tune` and `build` share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from autosched.errors import ArgumentError
from autosched.intrinsics.catalog import IntrinsicsLike, select
from autosched.logs import DEFAULT_LOG, LogPath
from autosched.logs.files import as_path
from autosched.rules import DECISIONS
from autosched.runtime.kernel import Kernel
from autosched.tuning.api import check_budget

_FOR_THE_SEARCH = ("seed", "rules", "cluster", "rtol", "atol")
_NOT_OPTIONS = ("search", "resumes", "arguments", "watch")


@dataclass
class Options:
    log: LogPath = DEFAULT_LOG
    time_limit: float | None = None
    trials: int | None = None
    frozen: bool = False
    tf32: bool | None = None
    """None follows PyTorch's switches."""
    deterministic: bool | None = None
    """Likewise."""
    compare: bool = True
    require_tuned: bool = False
    intrinsics: IntrinsicsLike = None
    search: Mapping[str, Any] = field(default_factory=dict)
    """What goes to `autosched.tune` as it is."""
    resumes: bool = False
    """Whether kernels that the log has are searched further."""
    arguments: tuple[str, ...] = ()
    """The names of the positional arguments, where a wrapper hides them from Dynamo."""
    watch: Callable[[Kernel], Kernel] | None = None
    """Is given each kernel that is built, and gives the one to call."""

    @property
    def measures(self) -> bool:
        return self.time_limit is not None or self.trials is not None


def read_options(given: Mapping[str, Any]) -> Options:
    own = [each.name for each in fields(Options) if each.name not in _NOT_OPTIONS]
    known = [*own, *_FOR_THE_SEARCH]
    if unknown := sorted(given.keys() - {*known, *DECISIONS}):
        near = get_close_matches(unknown[0], [*known, *DECISIONS], 1)
        hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(known)}."
        raise ArgumentError(f"{unknown[0]} is neither an option nor a decision to pin. {hint}")
    search = {name: value for name, value in given.items() if name not in own}
    options = Options(**{name: given[name] for name in own if name in given}, search=search)
    for name in ("frozen", "tf32", "deterministic", "compare", "require_tuned"):
        value = getattr(options, name)
        if not (isinstance(value, bool) or value is getattr(Options, name)):
            raise ArgumentError(f"{name} must be True or False, not {value!r}.")
    check_budget(options.time_limit, options.trials)
    as_path(options.log)
    options.intrinsics = None if options.intrinsics is None else select(options.intrinsics)
    return options
