"""A function as a log knows it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis.constants import constant_positions, with_constant_positions
from autosched.errors import LogError, summary
from autosched.logs import likeness
from autosched.logs.decoding import decode
from autosched.logs.encoding import Encoder, key_of
from autosched.tir import ir


@dataclass(frozen=True)
class Workload:
    key: str
    signature: str
    """For people to read."""
    program: Any = field(repr=False)
    size_names: tuple[str, ...] = ()
    """Of the symbolic sizes, in the order in which the arguments' shapes first have them."""
    owners: dict[str, int] = field(default_factory=dict)
    """For each buffer that an inner block allocates, by its number, the number of that block."""
    work: tuple[int, int] | None = None
    """Operations and bytes, if they depend on the integers that it was tuned with."""

    def __hash__(self) -> int:
        return hash(self.key)

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> "Workload":
        encoder = Encoder()
        program = [encoder.encode(func.params), encoder.encode(func.body)]
        if constants := constant_positions(func):
            program.append(["constants", *constants])
        name = func.attrs.get("global_symbol", "main") if func.attrs else "main"
        signature = f"{name}({', '.join(map(_described, func.params))})"
        shapes = [param.shape for param in func.params if tirx.is_buffer_var(param)]
        sizes = tuple(size.name for size in dict.fromkeys(ir.find(shapes, Var)))
        owners = {
            str(encoder.numbers[buffer]): number
            for number, block in enumerate(ir.find(func.body, s_tir.SBlock))
            for buffer in block.alloc_buffers
            if number and buffer in encoder.numbers
        }
        return cls(key_of(program), signature, program, sizes, owners)

    def function(self) -> tirx.PrimFunc:
        """A function with this key. Only its arguments and symbolic sizes have their old names."""
        names = re.findall(r"(?:\(|, )([^:,()]*): ", self.signature)
        try:
            func = decode(self.program and self.program[:2], names, self.size_names, self.owners)
            for _, *constants in self.program[2:]:
                func = with_constant_positions(func, constants)
            if Workload.of(func).key != self.key:
                raise ValueError("its program is not the one that its key was made from")
        except Exception as error:  # TVM's constructors refuse bad nodes with errors of any kind.
            raise LogError(
                f"Workload {self.key!r} cannot be rebuilt from the log: {summary(error)}."
            ) from error
        return func

    @cached_property
    def family(self) -> str:
        """The same for functions that differ only in their sizes and constants."""
        return likeness.family(self.program) or self.key

    @cached_property
    def extents(self) -> tuple[int | None, ...]:
        """Of every loop, in order. None stands for one that is not a constant."""
        return likeness.extents(self.program)


def _described(param: Var) -> str:
    if not tirx.is_buffer_var(param):
        return f"{param.name}: {ir.dtype_of(param)}"
    return f"{param.name}: {param.dtype}[{', '.join(map(_spelt, param.shape))}]"


def _spelt(size: ir.Expr) -> str:
    if isinstance(size, tirx.IntImm):
        return str(size.value)
    last_line = str(size).splitlines()[-1]
    return re.sub(r"T\.u?int\d+\((-?\d+)\)", r"\1", last_line).replace("T.", "")
