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


def custom_op(
    name: str, kernel: Kernel, *, mutates: Collection[str] = (), backward: Kernel | None = None
) -> Any:
    """Register the kernel as `torch.ops.<namespace>.<op>`, for a name like "namespace::op".

    The operator takes the kernel's inputs in order, and returns its outputs as new tensors. It also
    takes, and changes in place, those that the kernel updates or that `mutates` names.

    The parameters of a `backward` kernel are matched by their names. It reads any of the kernel's
    own, and dY for the gradient of an output Y. It writes dX, the gradient of an input X.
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
    if backward is not None:
        _check_backward(backward, taken, made)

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
    if backward is not None:
        _differentiate(operator, custom_op(f"{name}_backward", backward), backward, taken, made)
    return operator


def _check_backward(
    backward: object, taken: Sequence[Parameter], made: Sequence[Parameter]
) -> None:
    if not isinstance(backward, Kernel):
        raise ArgumentError(
            f"backward takes a Kernel from autosched.build, not a {type(backward).__name__}."
        )
    if changed := [
        x.name
        for x in (*taken, *backward._binary.parameters)
        if x.updated or (x.written and x in taken)
    ]:
        raise ArgumentError(f"An operator with a gradient cannot change {changed[0]} in place.")
    readable = {x.name: x for x in (*taken, *made)} | {f"d{x.name}": x for x in made}
    writable = {f"d{x.name}": x for x in taken if not x.is_scalar}
    for each in backward._binary.parameters:
        known, verb = (writable, "writes") if each.written else (readable, "reads")
        if each.name not in known:
            raise ArgumentError(
                f"The backward kernel {verb} {each.name}, which is none of {', '.join(known)}."
            )
        own, theirs = (
            f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in (each, known[each.name])
        )
        if own != theirs:
            raise ArgumentError(
                f"The backward kernel's {each.name} is {own}, but {known[each.name].name} is "
                f"{theirs}."
            )


def _differentiate(
    operator: Any,
    gradient: Any,
    backward: Kernel,
    taken: Sequence[Parameter],
    made: Sequence[Parameter],
) -> None:
    read = [each.name for each in backward._binary.parameters if not each.written]
    written = [each.name for each in backward._binary.parameters if each.written]

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        named = {x.name: y for x, y in zip((*taken, *made), (*inputs, *outputs), strict=True)}
        ctx.numbers = {name: x for name, x in named.items() if not isinstance(x, torch.Tensor)}
        ctx.names = [name for name in read if name in named and name not in ctx.numbers]
        ctx.save_for_backward(*(named[name] for name in ctx.names))
        # To pass over an output's gradient would be quietly wrong.
        ctx.mark_non_differentiable(*(named[x.name] for x in made if f"d{x.name}" not in read))

    def differentiate(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        named = ctx.numbers | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        named |= {f"d{x.name}": each for x, each in zip(made, gradients, strict=True)}
        needed = (x.name for x, needs in zip(taken, ctx.needs_input_grad, strict=True) if needs)
        if missing := [name for name in needed if f"d{name}" not in written]:
            raise ArgumentError(
                f"{missing[0]} needs a gradient, but the backward kernel writes no d{missing[0]}."
            )
        results = gradient(*(named[name] for name in read))
        found = dict(zip(written, results if len(written) > 1 else [results], strict=True))
        return tuple(found.get(f"d{each.name}") for each in taken)

    operator.register_autograd(differentiate, setup_context=keep)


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
