"""Finding the function and the target that a command line names."""

import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any

import cloudpickle
import tvm
from tvm import tirx

from autosched.analysis import accept
from autosched.errors import AutoschedWarning, TargetError, WorkloadError, summary
from autosched.hardware import describe_local
from autosched.hardware.nvidia import NoGpu
from autosched.workloads import NAMED


def load_workload(name: str) -> tirx.PrimFunc:
    """A built-in one; or, in a file, a PrimFunc, an IRModule or a function that returns either."""
    if name in NAMED:
        return accept(NAMED[name]())
    if not name.rpartition(":")[0]:
        raise WorkloadError(
            f"Unknown workload {name!r}. Use file.py:function, or {', '.join(NAMED)}."
        )
    return accept(load_from_file(name, WorkloadError, "a function"), symbolic=True)


def chosen_target(given: str | None) -> str:
    """By default the GPU, if one can be tuned on."""
    if given:
        return given
    try:
        describe_local("cuda")
    except NoGpu:
        return "cpu"
    except TargetError as error:
        warnings.warn(f"The target is the CPU. {error}", AutoschedWarning, stacklevel=2)
        return "cpu"
    return "cuda"


def load_from_file(name: str, failure: type[Exception], wanted: str) -> Any:
    """What file.py:name is, or returns."""
    file, _, attribute = name.rpartition(":")
    if not file:
        raise failure(f"Say what to take from the file, as in {name}:name.")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"_autosched_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise failure(f"There is no Python file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # No worker can import it by that name.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
        found = getattr(module, attribute, None)
        if callable(found) and not isinstance(found, tirx.PrimFunc | tvm.IRModule):
            found = found()
    except Exception as error:
        raise failure(f"{name} raised {type(error).__name__}: {summary(error)}") from error
    if found is None:
        raise failure(f"{file} has nothing called {attribute!r} that gives {wanted}.")
    return found
