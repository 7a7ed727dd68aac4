"""A tensor program autoscheduler on Apache TVM."""

# ruff: noqa: E402
from importlib import import_module
from types import ModuleType

from autosched import versions

versions.check_ffi()
versions.warn_of_clashes()

from autosched import workloads
from autosched.building.api import build, compile, replay, sample
from autosched.building.importing import import_metaschedule
from autosched.errors import (
    ArgumentError,
    AutoschedError,
    AutoschedWarning,
    LogError,
    ScheduleError,
    TargetError,
    TuningError,
    WorkloadError,
)
from autosched.inspection.explanation import Explanation, explain
from autosched.inspection.kit import IntrinsicError, IntrinsicReport, check_intrinsic
from autosched.logs import Trial
from autosched.rules import default_rules
from autosched.runtime.exporting import export
from autosched.runtime.kernel import Kernel
from autosched.tuning.api import tune
from autosched.tuning.task import TuningResult

__version__ = versions.VERSION
__all__ = [
    "ArgumentError",
    "AutoschedError",
    "AutoschedWarning",
    "Explanation",
    "IntrinsicError",
    "IntrinsicReport",
    "Kernel",
    "LogError",
    "ScheduleError",
    "TargetError",
    "Trial",
    "TuningError",
    "TuningResult",
    "WorkloadError",
    "build",
    "check_intrinsic",
    "compile",
    "default_rules",
    "explain",
    "export",
    "import_metaschedule",
    "replay",
    "sample",
    "tune",
    "workloads",
]


def __getattr__(name: str) -> ModuleType:
    """These are imported when they are first used, so that nobody else waits for PyTorch."""
    if name in ("relax", "torch"):
        return import_module(f"autosched.{name}")
    raise AttributeError(f"module 'autosched' has no attribute {name!r}")
