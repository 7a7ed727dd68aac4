"""A kernel as a `torch.library` custom operator."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from autosched.errors import ArgumentError
from autosched.runtime.binary import Parameter
from autosched.runtime.kernel import Kernel
from autosched.tir import dtypes
from autosched.tir.symbolic import evaluate
from autosched.torch.placement import prepared


def custom_op(name: str, kernel: Kernel, *, mutates: Collection[str] = ()) -> Any:
    """Register the kernel as `torch.ops.<namespace>.<op>`, for a name like "namespace::op".

    The operator takes the kernel's inputs in order, and returns its outputs as new tensors. It also
    takes, and changes in place, those that the kernel updates or that `mutates` names.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"custom_op takes a Kernel from autosched.build, not a {type(kernel).__name__}."
        )
    if not (isinstance(name, str) and [x.isidentifier() for x in name.split("::")] == [True] * 2):
        raise ArgumentError(f'An operator is named as in "namespace::op", not {name!r}.')
    parameters = kernel._binary.parameters
    mutates = [mutates] if isinstance(mutates, str) else mutates
    written = [each.name for each in parameters if each.written]
    if unknown := [each for each in mutates if each not in written]:
        raise ArgumentError(f"mutates names {unknown[0]}, but the kernel writes {written}.")
    is_new = [x.written and not x.updated and x.name not in mutates for x in parameters]
    taken = [each for each, new in zip(parameters, is_new, strict=True) if not new]
    made = [each for each, new in zip(parameters, is_new, strict=True) if new]
    _check_sizes(taken, made)

    def allocate(*given: Any) -> list[torch.Tensor]:
        tensors = (each for each in given if isinstance(each, torch.Tensor))
        device = next((each.device for each in tensors), kernel._binary.hardware.kind)
        sizes = _sizes(taken, given)
        shapes = ([evaluate(extent, sizes) for extent in each.shape] for each in made)
        return [
            torch.empty(shape, dtype=getattr(torch, each.dtype), device=device)
            for shape, each in zip(shapes, made, strict=True)
        ]

    def run(*given: Any) -> Any:
        results = allocate(*given)
        ready = [prepared(x) if isinstance(x, torch.Tensor) else x for x in given]
        inputs, outputs = iter(ready), iter(results)
        kernel(*(next(outputs if new else inputs) for new in is_new))
        for parameter, original, copy in zip(taken, given, ready, strict=True):
            if parameter.written and copy is not original:
                original.copy_(copy)
        return _packed(results)

    declared = ", ".join(_declared(n, each) for n, each in enumerate(taken))
    operator = torch.library.custom_op(
        name,
        run,
        mutates_args=[f"x{n}" for n, each in enumerate(taken) if each.written],
        schema=f"({declared}) -> ({', '.join(['Tensor'] * len(made))})",
    )
    operator.register_fake(lambda *given: _packed(allocate(*given)))
    return operator


def _declared(number: int, parameter: Parameter) -> str:
    if parameter.is_scalar:
        return f"{'float' if dtypes.is_float(parameter.dtype) else 'SymInt'} x{number}"
    return f"Tensor(a{number}!) x{number}" if parameter.written else f"Tensor x{number}"


def _packed(results: list[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _sizes(taken: Sequence[Parameter], given: Sequence[Any]) -> dict[str, Any]:
    """Each extent by its spelling, which for a symbolic size is its name."""
    sizes = {}
    for parameter, each in zip(taken, given, strict=True):
        if parameter.is_size:
            sizes[parameter.name] = each
        elif not parameter.is_scalar:
            if each.ndim != len(parameter.shape):
                raise ArgumentError(
                    f"Argument {parameter.name} has shape {tuple(each.shape)}, but this kernel was "
                    f"built for {parameter.shape}."
                )
            sizes |= dict(zip(map(str, parameter.shape), each.shape, strict=True))
    return sizes


def _check_sizes(taken: Sequence[Parameter], made: Sequence[Parameter]) -> None:
    names = [x.name for x in taken if x.is_size] + [str(n) for x in taken for n in x.shape]
    for parameter in made:
        try:
            [evaluate(extent, dict.fromkeys(names, 1)) for extent in parameter.shape]
        except KeyError as error:
            raise ArgumentError(
                f"No input tells the size {error} of the output {parameter.name}, so the operator "
                "cannot allocate it. Name that output in mutates, and pass it in."
            ) from None
