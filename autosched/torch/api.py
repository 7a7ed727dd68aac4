"""`tune` and `build`: from a PyTorch function to its kernels in one call."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
import tvm
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only

from autosched.errors import ArgumentError
from autosched.logs import DEFAULT_LOG, LogPath
from autosched.runtime.library import Unit, write_library
from autosched.torch.compiling import compile_graph
from autosched.torch.exporting import Recorder, refuse
from autosched.torch.listing import FusedKernel, explain
from autosched.torch.options import Options, read_options
from autosched.tuning.api import LONGEST_BY_DEFAULT

_numbers = count()


def tune(
    function: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    trials: int | None = None,
    log: LogPath = DEFAULT_LOG,
    **options: Any,
) -> "CompiledFunction":
    """Tune the kernels of a function or a module for these arguments, resuming from `log`.

    The search takes `time_limit` seconds or `trials` trials, and with neither, a minute. Other
    options are the backend's. If an argument needs gradients, or with `backward=True`, the backward
    pass is tuned too.
    """
    if time_limit is None and trials is None:
        time_limit = LONGEST_BY_DEFAULT
    backward = options.pop("backward", None)
    chosen = read_options({"time_limit": time_limit, "trials": trials, "log": log, **options})
    chosen.resumes = True
    return CompiledFunction(function, args, kwargs or {}, chosen, backward)


def build(
    function: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    log: LogPath = DEFAULT_LOG,
    **options: Any,
) -> "CompiledFunction":
    """As `tune`, but it measures nothing: kernels that `log` lacks are untuned, with a warning."""
    backward = options.pop("backward", None)
    chosen = read_options({"log": log, **options})
    if chosen.measures or chosen.search:
        name = next(iter(chosen.search), "trials" if chosen.time_limit is None else "time_limit")
        raise ArgumentError(f"build measures nothing, so {name} is for autosched.torch.tune.")
    return CompiledFunction(function, args, kwargs or {}, chosen, backward)


class CompiledFunction:
    """Call it as the function. Print it to see what became of the arguments that it was made for.

    Arguments of other shapes get kernels from the log, or untuned ones: a call never measures.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        backward: bool | None = None,
    ) -> None:
        _check(function, kwargs)
        if not isinstance(backward, bool | None):
            raise ArgumentError(f"backward must be True or False, not {backward!r}.")
        self._function, self._options = function, options
        self._examples = tree_map_only(torch.Tensor, _Example.of, (tuple(args), dict(kwargs)))
        options.arguments = _positional_names(function)
        self._call = torch.compile(_wrapped(function), backend=partial(compile_graph, options))
        tensors, weights = _state_of(function, args, kwargs)
        # Dynamo compiles again when the mode changes, so it stays as it is if it can.
        learns = any(each.requires_grad for each in (*tensors, *weights))
        if backward is None:
            backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        mode = torch.set_grad_enabled(backward) if learns or backward else nullcontext()
        try:
            with mode, _undone(tensors):
                self._listing = explain(partial(self._call, *args, **kwargs))
        finally:
            options.time_limit = options.trials = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property
    def kernels(self) -> list[FusedKernel]:
        return self._listing.kernels

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a library whose "main" takes the function's tensors, and then its results.

        It has the examples' shapes and other arguments, and the weights as they are now.
        """
        write_library({"main": self._unit()}, path)

    def _unit(self) -> Unit:
        if obstacle := self._listing._obstacle():
            refuse(obstacle)
        recorder = Recorder()
        options = replace(self._options, compare=False, watch=recorder.watch)
        args, kwargs = tree_map_only(_Example, _Example.zeros, self._examples)
        names = self._options.arguments
        given = {names[n] if n < len(names) else f"args{n}": x for n, x in enumerate(args)} | kwargs
        tensors = {
            name + keystr(path): leaf
            for name, each in given.items()
            for path, leaf in tree_leaves_with_path(each)
            if isinstance(leaf, torch.Tensor)
        }
        with torch.no_grad(), _undone(_state_of(self._function, args, kwargs)[0]):
            again = CompiledFunction(self._function, args, kwargs, options)
            if obstacle := again._listing._obstacle():
                refuse(obstacle)
            unit = recorder.unit(partial(again, *args, **kwargs), tensors)
        written = sum(each.written for each in unit.binary.parameters[: len(tensors)])
        if written < again._listing._graphs[0].inputs_written:
            refuse("it changes a tensor that is not among its arguments")
        return unit

    def __repr__(self) -> str:
        return str(self._listing)


@dataclass(frozen=True)
class _Example:
    """A tensor without its memory."""

    layout: torch.Tensor
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Example":
        return cls(tensor.detach().to("meta"), tensor.device)

    def zeros(self) -> torch.Tensor:
        return torch.zeros_like(self.layout, device=self.device)


def _state_of(
    function: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that a call may change, and the modules' parameters."""
    given = tree_leaves([args, dict(kwargs)])
    modules = [each for each in (function, *given) if isinstance(each, torch.nn.Module)]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    tensors += (each for module in modules for each in module.buffers())
    return tensors, [each for module in modules for each in module.parameters()]


def _check(function: object, kwargs: object) -> None:
    if isinstance(function, tvm.tirx.PrimFunc | tvm.IRModule):
        raise ArgumentError(
            "This call takes a PyTorch function or module. For a PrimFunc use autosched.tune, and "
            "for a Relax module autosched.relax.tune."
        )
    if isinstance(function, torch.export.ExportedProgram):
        raise ArgumentError("For an exported program, pass program.module().")
    if not callable(function):
        raise ArgumentError(
            f"Expected a function or a torch.nn.Module, not a {type(function).__name__}."
        )
    if not isinstance(kwargs, Mapping):
        raise ArgumentError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object, and gives up after a few. It also makes sizes symbolic
    that have differed under one name. So each wrapper gets code and a name of its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"autosched_{next(_numbers)}")
    return call


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    called = function.forward if isinstance(function, torch.nn.Module) else function
    with suppress(ValueError, TypeError):  # PyTorch's own functions have no signature.
        parameters = inspect.signature(called).parameters.values()
        return tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
    return ()


@contextmanager
def _undone(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Afterwards these tensors, and the random generators, are as they were."""
    saved = [(each, each.detach().clone()) for each in tensors if not each.is_sparse]
    with torch.random.fork_rng({each.device.index for each in tensors if each.is_cuda}):
        try:
            yield
        finally:
            for each, before in saved:
                if ((each != before) & ((each == each) | (before == before))).any():  # NaNs alike.
                    with torch.inference_mode(each.is_inference()), torch.no_grad():
                        each.copy_(before)
