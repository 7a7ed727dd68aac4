"""Which plug-ins a record needs. It names their packages beside autosched's and TVM's versions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata

from autosched import plugins, versions
from autosched.errors import ScheduleError
from autosched.intrinsics.catalog import SHIPPED, available
from autosched.logs import LogPath, read_log
from autosched.lowering.cache import intrinsics_in
from autosched.steps import Step


def packages_in(steps: Sequence[Step]) -> dict[str, str]:
    """With their versions."""
    installed = {name: each for name, each in available().items() if name not in SHIPPED}
    used = map(plugins.package_of, intrinsics_in(steps, installed) if installed else ())
    return {name: version for package in used for name, version in package.items()}


@contextmanager
def naming_packages(log: LogPath, workload: str) -> Iterator[None]:
    """Around building a workload's record."""
    try:
        yield
    except ScheduleError as error:
        named = {x: y for r in read_log(log, [workload]).records for x, y in r.timed_with.items()}
        present = {each.name for each in metadata.distributions()} | versions.timed_with().keys()
        if not (missing := [f"{name} {named[name]}" for name in sorted(named.keys() - present)]):
            raise
        raise ScheduleError(
            f"{error} It was tuned with the package {' and '.join(missing)}, which is missing here."
        ) from error
