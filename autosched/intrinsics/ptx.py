"""Inline PTX as statements, and the copy instructions that NVIDIA's families share."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from autosched.intrinsics.records import AsyncCopy, Fragment, MatrixLoad, QuickMath
from autosched.layout import Layout
from autosched.tir import dtypes, ir

TYPE_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
    "int32": "s32",
    "float4_e2m1fn": "e2m1",
    "int4": "s4",
    "uint4": "u4",
}
SCALE_NAMES = {"float8_e8m0fnu": "ue8m0", "float8_e4m3fn": "ue4m3"}
SHARED = "shared.dyn"


class Argument(NamedTuple):
    """An operand of an instruction."""

    value: ir.Expr
    declaration: str
    """Its C++ type."""
    bindings: tuple[str, ...]
    """Its constraints and C++ expressions, with {} for its name."""
    braces: bool = False


def registers(fragment: Fragment, total_bytes: int, access: str = "") -> Argument:
    """A fragment as a list of registers; `access` is "=" to write and "+" to update."""
    dtype = ir.element_type(fragment.buffer)
    is_sum = access == "+" and dtype == "float32"
    word = ("f", "float") if is_sum else ("r", "int")
    kind, ctype = ("d", "double") if dtype == "float64" else word
    words = range(total_bytes // max(4, dtypes.size(dtype)))
    bindings = tuple(f'"{access}{kind}"((({ctype}*){{}})[{n}])' for n in words)
    return Argument(fragment.pointer, "void*", bindings, braces=True)


def register(fragment: Fragment) -> Argument:
    """A fragment that is a single register, and no list."""
    return registers(fragment, 4)._replace(braces=False)


def shared_address(pointer: ir.Expr) -> Argument:
    return Argument(pointer, "const void*", ('"r"((unsigned)__cvta_generic_to_shared({}))',))


def global_address(pointer: ir.Expr) -> Argument:
    return Argument(pointer, "const void*", ('"l"({})',))


def integer(value: ir.Expr) -> Argument:
    return Argument(ir.cast("int32", value), "int", ('"r"({})',))


def instruction(name: str, text: str, arguments: Sequence[Argument] = ()) -> ir.Stmt:
    """A statement that runs `text`, in which $0, $1 and so on stand for the arguments.

    Arguments that are written come first. One name must always mean one text.
    """
    numbers = count()
    placeholders = []
    for argument in arguments:
        listed = ", ".join(f"%{next(numbers)}" for _ in argument.bindings)
        placeholders.append(f"{{{listed}}}" if argument.braces else listed)
    text = re.sub(r"\$(\d+)", lambda found: placeholders[int(found[1])], text)
    bound = [each.format(f"x{n}") for n, given in enumerate(arguments) for each in given.bindings]
    written = [binding for binding in bound if binding[1] in "=+"]
    parameters = ", ".join(f"{given.declaration} x{n}" for n, given in enumerate(arguments))
    function = re.sub(r"\W+", "_", name)
    source = (
        f"__forceinline__ __device__ void {function}({parameters}) {{\n"
        f'  asm volatile("{text}"\n'
        f"    : {', '.join(written)}\n"
        f'    : {", ".join(bound[len(written) :])}\n    : "memory");\n}}\n'
    )
    values = (argument.value for argument in arguments)
    return tirx.Evaluate(cuda_func_call(function, *values, source_code=source))


def function(name: str, parameter: str, body: str, argument: ir.Expr) -> ir.Expr:
    """An integer that a C++ expression makes of `x`."""
    source = f"__forceinline__ __device__ int {name}({parameter} x) {{ return {body}; }}\n"
    return cuda_func_call(name, argument, source_code=source, return_type="int32")


def pair_fma(dtype: str, a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
    kind = f"{TYPE_NAMES[dtype]}x2"
    source = (
        f"__forceinline__ __device__ unsigned fma_{kind}(unsigned a, unsigned b, unsigned c) {{\n"
        f'  asm("fma.rn.{kind} %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));\n'
        "  return c;\n}\n"
    )
    return cuda_func_call(f"fma_{kind}", a, b, c, source_code=source, return_type="uint32")


def _on_floats(text: str, *values: ir.Expr) -> ir.Expr:
    name, numbers = f"quick_{text.partition('.')[0]}", range(len(values))
    parameters, inputs = (
        ", ".join(form.format(n) for n in numbers) for form in ("float x{}", '"f"(x{})')
    )
    operands = ", ".join(f"%{n + 1}" for n in numbers)
    source = (
        f"__forceinline__ __device__ float {name}({parameters}) {{\n  float y;\n"
        f'  asm("{text}.f32 %0, {operands};" : "=f"(y) : {inputs});\n  return y;\n}}\n'
    )
    return cuda_func_call(name, *values, source_code=source, return_type="float32")


def _rounded(value: ir.Expr) -> ir.Expr:
    """As the upper half of a pair. A lone conversion would queue with the approximations."""
    source = (
        "__forceinline__ __device__ float quick_rounded(float x) {\n  unsigned y;\n"
        '  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(y) : "f"(x));\n'
        "  return __uint_as_float(y);\n}\n"
    )
    return cuda_func_call("quick_rounded", value, source_code=source, return_type="float32")


def to_tf32(value: ir.Expr) -> ir.Expr:
    """The matrix cores truncate, which would shrink every product by 0.07%."""
    source = (
        "__forceinline__ __device__ float to_tf32(float x) {\n  unsigned y;\n"
        "#if __CUDA_ARCH__ >= 900\n"
        '  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));\n#else\n'
        '  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));\n#endif\n'
        "  return __uint_as_float(y);\n}\n"
    )
    return cuda_func_call("to_tf32", value, source_code=source, return_type="float32")


QUICK = QuickMath(
    exp2=partial(_on_floats, "ex2.approx.ftz"),
    reciprocal=partial(_on_floats, "rcp.approx.ftz"),
    minimum=partial(_on_floats, "min.NaN"),
    log2=partial(_on_floats, "lg2.approx"),
    rounded=_rounded,
)


def warp_barrier() -> ir.Stmt:
    return instruction("warp_barrier", "bar.warp.sync 0xffffffff;")


def _emit_ldmatrix(name: str, matrices: int, fragment: Fragment, pointer: ir.Expr) -> ir.Stmt:
    arguments = [registers(fragment, 4 * matrices, "="), shared_address(pointer)]
    return instruction(name, f"{name} $0, [$1];", arguments)


def _ldmatrix(matrices: int, bits: int, transposing: bool, warps: int) -> MatrixLoad:
    """Matrices of eight 16-byte rows, one below the other; lane n of a warp points at row n."""
    in_row, in_word, rows = 128 // bits, 32 // bits, 8 * matrices

    def addressed(lane: int, value: int) -> tuple[int, int]:
        return lane // 32 * rows + lane % rows, value

    def delivered(lane: int, value: int) -> tuple[int, int]:
        row, column = lane % 32 // 4, lane % 4 * in_word + value % in_word
        row, column = (column, row) if transposing else (row, column)
        return lane // 32 * rows + value // in_word * 8 + row, column

    name = f"ldmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposing}.shared.b16"
    return MatrixLoad(
        name,
        addressed=Layout.of(32 * warps, in_row, addressed),
        delivered=Layout.of(32 * warps, matrices * in_word, delivered),
        emit=partial(_emit_ldmatrix, name, matrices),
    )


@cache
def ldmatrix(dtype: str, warps: int = 1) -> tuple[MatrixLoad, ...]:
    """Every form of ldmatrix for a dtype, widest first. It transposes 16-bit elements only."""
    bits = dtypes.bits(dtype)
    ways = (False, True) if bits == 16 else (False,)
    return tuple(_ldmatrix(matrices, bits, way, warps) for matrices in (4, 2) for way in ways)


def _emit_cp_async(
    destination: ir.Expr, source: ir.Expr, size: int, reads: ir.Expr, cached: bool = False
) -> ir.Stmt:
    name = f"cp.async.{'ca' if cached or size < 16 else 'cg'}.shared.global.L2::128B"
    return instruction(
        f"cp_async_{size}{'_cached' * cached}",
        f"{{ .reg .pred skip; setp.eq.s32 skip, $2, 0; {name} [$0], [$1], {size}, skip; }}",
        [shared_address(destination), global_address(source), integer(reads)],
    )


CP_ASYNC = AsyncCopy(
    name="cp.async",
    requires=frozenset({"sm_80"}),
    sizes=(4, 8, 16),
    emit=_emit_cp_async,
    emit_cached=partial(_emit_cp_async, cached=True),
    commit=lambda: instruction("cp_async_commit", "cp.async.commit_group;"),
    wait=lambda groups: instruction(f"cp_async_wait_{groups}", f"cp.async.wait_group {groups};"),
    signal=lambda barrier: instruction(
        "cp_async_signal",
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];",
        [shared_address(barrier)],
    ),
)
