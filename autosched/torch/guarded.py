"""TVM's importer for PyTorch's graphs, held to PyTorch's dtypes and shapes.

Left alone, it widens every product to float32, after which a float16 model no longer type-checks,
it works on integers where PyTorch would first convert them, and it ignores some arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from tvm import relax
from tvm.error import InternalError
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from autosched.errors import WorkloadError, summary
from autosched.graph.nodes import widened
from autosched.relax.checks import Check, Span
from autosched.relax.operators import is_known, shape_of
from autosched.tir import dtypes, symbolic
from autosched.torch.nodes import (
    arguments,
    as_size,
    dtype_name,
    name_of,
    read_sympy,
    sizes_in,
    used_results,
)

_IGNORED_ARGUMENTS = ("divisor_override", "dropout_p", "train")
_WITH_CONDITIONS = ("where.self", "masked_fill.Scalar")
_ON_REALS = {
    "Add": relax.op.add, "Mul": relax.op.multiply, "IntTrueDiv": relax.op.divide,
    "FloatTrueDiv": relax.op.divide, "FloatPow": relax.op.power, "Pow": relax.op.power,
    "OpaqueUnaryFn_sqrt": relax.op.sqrt, "ToFloat": relax.op.astype,
}  # fmt: skip

Converter = Callable[["GuardedImporter", fx.Node], Any]


class GuardedImporter(ExportedProgramImporter):
    checks: list[Check] | None = None
    """What must hold of the data, if there is someone to see to it."""

    def check(self, tensor: Any, allowed: range | Span, fault: str) -> None:
        if self.checks is not None:
            self.checks.append(Check(tensor, Span(allowed.start, allowed.stop), fault))

    def _guarded(self, convert: Callable[[fx.Node], Any], node: fx.Node) -> Any:
        try:
            if reason := _refusal(node):
                raise NotImplementedError(reason)
            promoted = self._promoted(node)
            given = {each: self.env[each] for each in promoted}
            self.env |= promoted
            result = convert(node)
            self.env |= given
            return self._as_expected(result, node.meta.get("val"))
        except WorkloadError:
            raise
        except Exception as error:  # TVM refuses in every way that there is.
            raise WorkloadError(f"{name_of(node)}, at {node.name}: {summary(error)}") from error

    def _promoted(self, node: fx.Node) -> dict[fx.Node, Any]:
        """The operands that PyTorch converts before it starts."""
        name, result = name_of(node), node.meta.get("val")
        is_map = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (is_map and _is_float(result)) or name in _WITH_CONDITIONS:
            return {}
        return {
            each: self.cast(each, widened(dtype_name(result.dtype)))
            for each in node.all_input_nodes
            if isinstance(example := each.meta.get("val"), torch.Tensor) and not _is_float(example)
        }

    def _as_expected(self, result: Any, expected: Any) -> Any:
        if isinstance(result, list) and isinstance(expected, list | tuple):
            return [self._as_expected(*pair) for pair in zip(result, expected, strict=False)]
        is_tensor = isinstance(getattr(result, "ty", None), relax.TensorType)
        if not (is_tensor and isinstance(expected, torch.Tensor)):
            return result
        shape = tuple(sizes_in(expected.shape))
        is_ours = is_known(result.ty) and not any(isinstance(n, torch.SymInt) for n in shape)
        if is_ours and shape_of(result) != shape:
            raise NotImplementedError(f"TVM gives it the shape {shape_of(result)}")
        return self.cast(result, dtype_name(expected.dtype))

    @staticmethod
    def _convert_pytorch_tensor_to_tvm(tensor: torch.Tensor) -> Any:
        """TVM wants its constants on the host, and dense."""
        return tvm.runtime.from_dlpack(tensor.detach().to_dense().cpu().contiguous().clone())

    def emit(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if symbolic.active():
            args, options = _spelt(args), {name: _spelt(each) for name, each in options.items()}
        return self.block_builder.emit(op(*args, **options))

    def _retrieve_args(self, given: Any) -> Any:
        return _spelt(super()._retrieve_args(given))

    def cast(self, operand: Any, dtype: str) -> Any:
        operand = self.env[operand] if isinstance(operand, fx.Node) else operand
        if isinstance(operand, torch.SymFloat) and symbolic.active():
            operand = self._real(operand.node.expr)
        operand = _spelt(operand)
        if isinstance(operand, int | float):
            with np.errstate(over="ignore"):
                number = np.array(operand).astype(dtypes.as_numpy(dtype))
            return relax.const(tvm.runtime.tensor(number))
        if not isinstance(operand.ty, relax.TensorType):
            sizes = self.emit(relax.op.shape_to_tensor, relax.ShapeExpr([operand]))
            operand = self.emit(relax.op.reshape, sizes, ())
        is_same = str(operand.ty.dtype.dtype) == dtype
        return operand if is_same else self.emit(relax.op.astype, operand, dtype)

    def _real(self, expr: Any) -> Any:
        """Arithmetic on sizes in float64, as Python does it: `n / (n - 1)`, or `n ** -0.5`."""
        if expr.is_number or expr.is_integer:
            return self.cast(float(expr) if expr.is_number else read_sympy(expr), "float64")
        if (name := type(expr).__name__) not in _ON_REALS:
            raise NotImplementedError(f"{expr} cannot be worked out of the sizes")
        first, *others = map(self._real, expr.args)
        if not others:
            return first if name == "ToFloat" else self.emit(_ON_REALS[name], first)
        return reduce(partial(self.emit, _ON_REALS[name]), others, first)


def _spelt(given: Any) -> Any:
    """With Relax's expressions for symbolic sizes."""
    if isinstance(given, list | tuple):
        return (list if isinstance(given, list) else tuple)(map(_spelt, given))
    return symbolic.spell_outer(as_size(given)) if symbolic.active() else given


@contextmanager
def closed_on_failure(importer: ExportedProgramImporter) -> Iterator[None]:
    """Around one function. TVM leaves its block open, and says so on the terminal later."""
    try:
        yield
    except Exception:
        with suppress(InternalError):  # Its only way to say that none is open.
            while importer.block_builder is not None:
                importer.block_builder._end_block()
        raise


def _is_float(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype.is_floating_point


def _refusal(node: fx.Node) -> str | None:
    """Why TVM's importer would quietly compute something else."""
    if not hasattr(node.target, "_schema"):
        return None
    name, named = name_of(node), arguments(node)
    if ignored := [each for each in _IGNORED_ARGUMENTS if named.get(each)]:
        return f"{ignored[0]}={named[ignored[0]]} is not supported"
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    if is_random and not named.keys() & _IGNORED_ARGUMENTS:
        return "random numbers are not supported"
    if name.endswith("_aa.default"):
        return "antialiasing is not supported"
    if "_with_indices" in name and used_results(node) - {0}:
        return "its indices are not supported"
    return None
