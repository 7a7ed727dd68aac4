"""CUDA's atomics, as exact as the operations that they stand for."""

from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from autosched.tir import dtypes, ir

_NAMES: dict[type | None, str] = {
    tirx.Add: "Add", tirx.Min: "Min", tirx.Max: "Max",
    tirx.BitwiseAnd: "And", tirx.BitwiseOr: "Or", tirx.BitwiseXor: "Xor",
}  # fmt: skip
_C_TYPES = {
    "int32": "int", "uint32": "unsigned", "int64": "long long", "uint64": "unsigned long long",
    "float32": "float", "float64": "double",
}  # fmt: skip
_IS_LARGE = "!(fabsf({}) < 0x1p-100f)"
"""The hardware's float32 addition flushes denormals, which cannot matter beside such a term."""


def combine(kind: type | None, place: ir.Expr, values: Sequence[ir.Expr]) -> ir.Stmt:
    """Combine neighbouring elements with the values. `place` loads the first, which is aligned to
    them all, and has their width."""
    operation, dtype, scope = _NAMES[kind], ir.dtype_of(values[0]), place.source.scope()
    is_shared, c_type = scope.startswith("shared"), _C_TYPES[dtype]
    pieces = []
    for first in range(0, len(values), 4):
        numbers = range(first, min(first + 4, len(values)))
        text = "".join(_one(operation, dtype, is_shared, f"(p + {n})", f"x{n}") for n in numbers)
        if (operation, dtype, is_shared, len(numbers)) == ("Add", "float32", False, 4):
            text = _vector_or(text, numbers)
        pieces.append(text)
    name = f"atomic_{operation.lower()}_{dtype}x{len(values)}{'_shared' * is_shared}"
    parameters = "".join(f", {c_type} x{n}" for n in range(len(values)))
    source = (
        f"__forceinline__ __device__ void {name}(void* place{parameters}) {{\n"
        f"  {c_type}* p = ({c_type}*)place;\n{''.join(pieces)}}}\n"
    )
    return tirx.Evaluate(cuda_func_call(name, tirx.address_of(place), *values, source_code=source))


def ticket(counter: ir.Expr) -> ir.Expr:
    """The value of an int32, which then grows by one."""
    source = "__forceinline__ __device__ int atomic_ticket(int* p) { return atomicAdd(p, 1); }\n"
    return cuda_func_call(
        "atomic_ticket", tirx.address_of(counter), source_code=source, return_type="int32"
    )


def _one(operation: str, dtype: str, is_shared: bool, p: str, x: str) -> str:
    if dtypes.is_float(dtype) and operation != "Add":
        # Positive floats order as signed integers do, and negative ones against unsigned ones.
        signed, unsigned = (_C_TYPES[dtype.replace("float", each)] for each in ("int", "uint"))
        opposite = "Min" if operation == "Max" else "Max"
        return (
            f"  if (*({signed}*)&{x} >= 0) atomic{operation}(({signed}*){p}, *({signed}*)&{x});\n"
            f"  else atomic{opposite}(({unsigned}*){p}, *({unsigned}*)&{x});\n"
        )
    if dtype == "float32" and not is_shared:
        return (
            f"  if ({_IS_LARGE.format(x)}) atomicAdd({p}, {x});\n"
            f"  else if ({x} != 0) for (int seen = 0, was = 1; seen != was;) {{\n"
            "    was = seen;\n"
            f"    seen = atomicCAS((int*){p}, was, __float_as_int(__int_as_float(was) + {x}));\n"
            "  }\n"
        )
    if (operation, dtype, is_shared) == ("Add", "uint64", True):
        # Shared memory adds only 32 bits without a loop.
        return (
            f"  {{ unsigned low = (unsigned){x}, was = atomicAdd((unsigned*){p}, low);\n"
            f"    atomicAdd((unsigned*){p} + 1, (unsigned)({x} >> 32) + (was + low < low)); }}\n"
        )
    return f"  atomic{operation}({p}, {x});\n"


def _vector_or(singly: str, numbers: range) -> str:
    large = " && ".join(_IS_LARGE.format(f"x{n}") for n in numbers)
    operands = "".join(f', "f"(x{n})' for n in numbers)
    return (
        f"#if __CUDA_ARCH__ >= 900\n  if ({large})\n"
        '    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"\n'
        f'      :: "l"(p + {numbers[0]}){operands} : "memory");\n'
        f"  else\n#endif\n  {{\n{singly}  }}\n"
    )
