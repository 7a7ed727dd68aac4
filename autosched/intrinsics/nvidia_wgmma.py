"""Hopper's wgmma: four warps multiply 64 rows by up to 256 columns, in the background."""

from functools import partial
from itertools import product

from autosched.intrinsics import hopper, ptx
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import dtypes, ir

_WIDTHS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 32)


def issue(
    shape_and_types: str, c: Fragment, a: Fragment, b: Fragment, positions: Fragment | None = None
) -> ir.Stmt:
    """`shape_and_types` is the instruction's name from its K on."""
    name = f"wgmma.mma_async{'.sp' * bool(positions)}.sync.aligned.m64n{8 * c.count}"
    name += shape_and_types
    from_registers = ir.element_type(a.buffer) != "int32"
    # After "add to c" come the signs of floats, and whether 16-bit tiles are transposed.
    options = [*["$3", "0"] * bool(positions), "p", *["1", "1"] * (".f32." in name)]
    in_memory = [b] if from_registers else [a, b]
    options += [str(int(each.transposed)) for each in in_memory if name.endswith("f16")]
    setup = f".reg .pred p; setp.eq.u32 p, 0, {int(c.fresh)}; .reg .b64 a, b; mov.b64 b, $2;"
    setup += "" if from_registers else " mov.b64 a, $1;"
    text = f"{name} $0, {'$1' if from_registers else 'a'}, b, {', '.join(options)};"
    arguments = [
        ptx.registers(c, 16 * c.count, "+"),
        ptx.registers(a, 16 if from_registers else 8),
        ptx.registers(b, 8),
    ]
    arguments += [ptx.register(positions)] if positions else []
    flags = "".join(str(int(each.transposed)) for each in in_memory)
    return ptx.instruction(
        f"{name}.t{flags}{'.fresh' * c.fresh}", f"{{ {setup} {text} }}", arguments
    )


def wgmma(a_type: str, b_type: str, total: str, from_registers: bool) -> Intrinsic:
    size = dtypes.size(a_type)
    in_word, depth = 4 // size, 32 // size
    inputs = ["tf32" if size == 4 else ptx.TYPE_NAMES[each] for each in (a_type, b_type)]
    types = ".".join([ptx.TYPE_NAMES[total], *inputs])

    def in_a(lane: int, value: int) -> tuple[int, int]:
        word, place = divmod(value, in_word)
        row = lane // 32 * 16 + lane % 32 // 4 + word % 2 * 8
        return row, (lane % 4 + word // 2 * 4) * in_word + place

    def in_c(lane: int, value: int) -> tuple[int, int]:
        return lane // 32 * 16 + lane % 32 // 4 + value // 2 * 8, lane % 4 * 2 + value % 2

    described = hopper.described(transposes=size == 2)
    factor = partial(Operand, scope=ptx.SHARED, rounded=ptx.to_tf32 if size == 4 else None)
    held = factor(a_type, Layout.of(128, 4 * in_word, in_a), ptx.ldmatrix(a_type, 4))
    dtype_names = "tf32" if size == 4 else a_type if a_type == b_type else f"{a_type}_by_{b_type}"
    return Intrinsic(
        name=f"nvidia.wgmma.{'registers' if from_registers else 'shared'}.{dtype_names}",
        shape=(64, 8, depth),
        a=held if from_registers else factor(a_type, described),
        b=factor(b_type, described),
        c=Operand(total, Layout.of(128, 4, in_c)),
        emit=partial(issue, f"k{depth}.{types}"),
        requires=frozenset({"sm_90a"}),
        rate=(3700 if from_registers else 4096) / size,
        lanes=128,
        copies=(ptx.CP_ASYNC,),
        lane_barrier=hopper.group_barrier,
        widths=_WIDTHS,
        asynchrony=hopper.WGMMA,
        roles=hopper.ROLES,
        short_sums=size == 1 and dtypes.is_float(total),
        approximate=size == 4,
        pair_fma=ptx.pair_fma,
        quick=ptx.QUICK,
        mnemonic=rf"wgmma.mma_async.sync.aligned.m64n\d+k{depth}.{types}",
    )


_TYPES = (
    ("float16", "float16", "float32"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "float32", "float32"),
    *((a, b, "float32") for a, b in product(("float8_e4m3fn", "float8_e5m2"), repeat=2)),
    *((a, b, "int32") for a, b in product(("int8", "uint8"), repeat=2)),
)

INTRINSICS = tuple(wgmma(*types, held) for types in _TYPES for held in (False, True))
