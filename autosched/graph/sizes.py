"""The symbolic sizes of a kernel's function, which it shares with the model's other kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.sizes import size_variables, specialise
from autosched.tir import ir, symbolic

Answer = TypeVar("Answer")


def sizes_in(root: Any) -> list[Var]:
    domain = symbolic.active()
    return [x for x in dict.fromkeys(ir.find(root, Var)) if x in domain.known] if domain else []


def with_size_arguments(func: tirx.PrimFunc, inputs: int) -> tuple[tirx.PrimFunc, tuple[Any, ...]]:
    """With a parameter after its inputs for each size that is no whole dimension; and those."""
    if not symbolic.active():
        return func, ()
    shaped = list(size_variables(func).values())
    # Only what shapes a buffer is a size to `tune`, which would make up any other scalar.
    if others := [var for var in sizes_in(func.body) if var not in set(shaped)]:
        unused = [ir.new_buffer(f"unused_{var.name}", [var], "uint8") for var in others]
        func = ir.with_root(func, alloc_buffers=[*func.body.block.alloc_buffers, *unused])
    params = list(func.params)
    whole = {extent for param in params for extent in param.shape}
    given = [var for var in (*shaped, *others) if var not in whole]
    func = tirx.PrimFunc([*params[:inputs], *given, *params[inputs:]], func.body, attrs=func.attrs)
    return func, tuple(map(ir.extent_of, given))


def at_the_sample(question: Callable[[tirx.PrimFunc], Answer], func: tirx.PrimFunc) -> Answer:
    sample = {name: each.sample for name, each in symbolic.model_sizes().items()}
    with symbolic.suspended():
        return question(specialise(func, sample) if sample else func)
