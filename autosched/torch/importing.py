"""TVM's importer for PyTorch's graphs, held to PyTorch's dtypes.

Left alone, it widens every product to float32, after which a float16 model no longer type-checks,
and it drops some arguments: attention's scale, `alpha`, and the fraction of a number that meets an
integer tensor.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from tvm import relax, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from autosched import dtypes
from autosched.errors import ArgumentError, WorkloadError, summary
from autosched.graph.nodes import widened

ATTENTIONS = frozenset({
    "scaled_dot_product_attention", "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
})  # fmt: skip
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
BINARY = {
    f"{theirs}.{kind}": ours
    for theirs, ours in (_ARITHMETIC | _COMPARISONS).items()
    for kind in ("Tensor", "Scalar")
}


def to_relax(program: torch.export.ExportedProgram) -> tvm.IRModule:
    """The program as a Relax module, with its weights as constants. `main` returns a tuple."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"to_relax takes what torch.export.export returns, not a {type(program).__name__}."
        )
    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default)
    program = program.run_decompositions(table)
    try:
        return Importer().from_exported_program(program, False, False, False, None)
    except (AssertionError, NotImplementedError) as error:
        raise WorkloadError(
            f"TVM cannot import the program: {summary(error)}. "
            'torch.compile(model, backend="autosched") leaves such parts to PyTorch.'
        ) from error


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def arguments(node: fx.Node) -> dict[str, Any]:
    """By their names in the operator's schema, defaults included."""
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


class Importer(ExportedProgramImporter):
    def create_convert_map(self) -> dict[str, Callable[[fx.Node], Any]]:
        converters = super().create_convert_map()
        converters |= {name: partial(self._binary, op) for name, op in BINARY.items()}
        converters |= {f"{name}.default": self._attention for name in ATTENTIONS}
        converters |= dict.fromkeys(("mm.default", "bmm.default", "addmm.default"), self._product)
        converters["convolution.default"] = self._convolution_in_dtype
        converters["max_pool2d_with_indices.default"] = self._max_pool
        converters["where.self"] = self._choice
        return {name: partial(self._in_dtype, each) for name, each in converters.items()}

    @staticmethod
    def _convert_pytorch_tensor_to_tvm(tensor: torch.Tensor) -> Any:
        """TVM wants its constants on the host, and dense."""
        return tvm.runtime.from_dlpack(tensor.detach().to_dense().cpu().contiguous().clone())

    def _in_dtype(self, convert: Callable[[fx.Node], Any], node: fx.Node) -> Any:
        result, expected = convert(node), node.meta.get("val")
        is_tensor = isinstance(getattr(result, "ty", None), relax.TensorType)
        if is_tensor and isinstance(expected, torch.Tensor):
            return self._cast(result, dtype_name(expected.dtype))
        return result

    def _emit(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self.block_builder.emit(op(*args, **options))

    def _cast(self, operand: Any, dtype: str) -> Any:
        operand = self.env[operand] if isinstance(operand, fx.Node) else operand
        if isinstance(operand, int | float):
            return relax.const(tvm.runtime.tensor(np.array(operand).astype(dtypes.as_numpy(dtype))))
        if not isinstance(operand.ty, relax.TensorType):
            sizes = self._emit(relax.op.shape_to_tensor, relax.ShapeExpr([operand]))
            operand = self._emit(relax.op.reshape, sizes, ())
        is_same = str(operand.ty.dtype.dtype) == dtype
        return operand if is_same else self._emit(relax.op.astype, operand, dtype)

    def _binary(self, name: str, node: fx.Node) -> Any:
        examples = [each.meta["val"] if isinstance(each, fx.Node) else each for each in node.args]
        compares = name in _COMPARISONS.values()
        kind = torch.result_type(*examples[:2]) if compares else node.meta["val"].dtype
        dtype, alpha = dtype_name(kind), arguments(node).get("alpha", 1)
        if dtype == "bool" and not compares:
            dtype = "int32"
        elif not compares and not all(_fits(each, kind) for each in (*examples, alpha)):
            dtype = widened(dtype)  # PyTorch does not round a number to a small float.
        left, right = (self._cast(each, dtype) for each in node.args[:2])
        if alpha != 1:
            right = self._emit(relax.op.multiply, right, self._cast(alpha, dtype))
        return self._emit(getattr(relax.op, name), left, right)

    def _select(self, node: fx.Node) -> Any:
        x, axis, index = self.retrieve_args(node)
        return self._emit(
            relax.op.take, x, self._cast(index, "int64"), axis, "wrap" if index < 0 else "fast"
        )

    def _choice(self, node: fx.Node) -> Any:
        sides = (self._cast(each, dtype_name(node.meta["val"].dtype)) for each in node.args[1:])
        return self._emit(relax.op.where, self.env[node.args[0]], *sides)

    def _product(self, node: fx.Node) -> Any:
        named, dtype = arguments(node), dtype_name(node.meta["val"].dtype)

        def scaled(value: Any, factor: float) -> Any:
            if factor == 1:
                return value
            return self._emit(relax.op.multiply, value, self._cast(factor, dtype))

        total = self._emit(relax.op.matmul, *(self.env[each] for each in node.args[-2:]))
        total, beta = scaled(total, named.get("alpha", 1)), named.get("beta", 0)
        return (
            self._emit(relax.op.add, total, scaled(self.env[node.args[0]], beta)) if beta else total
        )

    def _convolution_in_dtype(self, node: fx.Node) -> Any:
        named = arguments(node)
        x, sides = self.env[named["input"]], named["weight"].meta["val"].ndim - 2
        steps = [list(named[each]) for each in ("stride", "padding", "dilation", "output_padding")]
        stride, padding, dilation, extra = (each * (sides // len(each)) for each in steps)
        options = {"strides": stride, "padding": padding, "dilation": dilation}
        name, dtype = f"conv{sides}d", dtype_name(node.meta["val"].dtype)
        if named["transposed"]:
            name, options = f"{name}_transpose", options | {"output_padding": extra}
        weight, op = self.env[named["weight"]], getattr(relax.op.nn, name)
        result = self._emit(op, x, weight, groups=named["groups"], **options)
        if named["bias"] is None:
            return result
        bias = self._emit(relax.op.reshape, self._cast(named["bias"], dtype), [-1, *[1] * sides])
        return self._emit(relax.op.add, result, bias)

    def _max_pool(self, node: fx.Node) -> Any:
        if any(user.args[1] and user.users for user in node.users):
            raise NotImplementedError("the indices of max_pool2d are not supported")
        named = arguments(node)
        size, x = named["kernel_size"], self.env[named["self"]]
        steps = size, named["stride"] or size, named["padding"], named["dilation"]
        pairs = (list(np.broadcast_to(each, 2).tolist()) for each in steps)
        return [self._max_pool2d_impl(x, *pairs, named["ceil_mode"])] * 2

    def _attention(self, node: fx.Node) -> Any:
        named, result = arguments(node), node.meta["val"]
        is_whole = isinstance(result, torch.Tensor)
        example = result if is_whole else result[0]
        lengths = {named[each].meta["val"].shape[-2] for each in ("query", "key")}
        lines_up_ends = name_of(node) == "_scaled_dot_product_flash_attention.default"
        if named["dropout_p"] or example.ndim > 4:
            raise NotImplementedError("attention with dropout or over five axes is not supported")
        if lines_up_ends and named["is_causal"] and len(lengths) > 1:
            raise NotImplementedError("causal flash attention must be square")

        def with_four_axes(value: Any) -> Any:
            return self._emit(relax.op.expand_dims, value, list(range(4 - value.ty.ndim)))

        def by_token(value: Any) -> Any:
            return self._emit(relax.op.permute_dims, with_four_axes(value), [0, 2, 1, 3])

        bias, dtype = named.get("attn_mask") or named.get("attn_bias"), dtype_name(example.dtype)
        if bias is not None and bias.meta["val"].dtype == torch.bool:
            sides = (self._cast(number, dtype) for number in (0.0, -inf))
            bias = self._emit(relax.op.where, self.env[bias], *sides)
        mixed = self._emit(
            relax.op.nn.attention,
            *(by_token(self.env[named[each]]) for each in ("query", "key", "value")),
            bias=None if bias is None else with_four_axes(self._cast(bias, dtype)),
            scale=None if named["scale"] is None else tirx.FloatImm("float32", named["scale"]),
            causal_mask="TopLeft" if named["is_causal"] else None,
        )
        mixed = self._emit(relax.op.squeeze, by_token(mixed), list(range(4 - example.ndim)))
        return mixed if is_whole else [mixed]


def _fits(example: Any, dtype: torch.dtype) -> bool:
    if isinstance(example, torch.Tensor):
        return example.dtype == dtype or not example.dtype.is_floating_point
    if not (dtype.is_floating_point and isinstance(example, int | float)):
        return True
    with np.errstate(over="ignore"):
        return float(dtypes.as_numpy(dtype_name(dtype)).type(example)) == example
