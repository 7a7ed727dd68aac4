"""Blackwell's tcgen05: one thread has 128 rows by up to 256 columns summed in tensor memory."""

from dataclasses import replace
from functools import cache, partial
from itertools import product

from tvm import tirx

from autosched.intrinsics import hopper, ptx
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.intrinsics.tensor_memory import TensorMemory
from autosched.layout import Layout
from autosched.tir import dtypes, ir

_ROWS, _COLUMNS = 128, 16
_FORMATS = {
    "float16": ("f16", 0), "bfloat16": ("f16", 1),
    "float8_e4m3fn": ("f8f6f4", 0), "float8_e5m2": ("f8f6f4", 1),
    "uint8": ("i8", 0), "int8": ("i8", 1),
}  # fmt: skip
"""The instruction's kind, and the dtype's number in its descriptor."""
_SUMS = {"float32": 1, "int32": 2}


def _allocate(group: str, into: ir.Expr, columns: int) -> ir.Stmt:
    text = (
        f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [$0], $1; "
        f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned;"
    )
    arguments = [ptx.shared_address(into), ptx.integer(columns)]
    return ptx.instruction(f"tcgen05.alloc.{group}", text, arguments)


def _free(group: str, address: ir.Expr, columns: int) -> ir.Stmt:
    name = f"tcgen05.dealloc.{group}"
    arguments = [ptx.integer(address), ptx.integer(columns)]
    return ptx.instruction(name, f"{name}.sync.aligned.b32 $0, $1;", arguments)


def _own_lanes(address: ir.Expr, lane: ir.Expr) -> ptx.Argument:
    """A warp reaches 32 of the memory's lanes, which the upper half of an address counts."""
    return ptx.integer(address + lane // 32 * (32 << 16))


def _load(into: Fragment, address: ir.Expr, lane: ir.Expr, columns: int) -> ir.Stmt:
    name = f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32"
    arguments = [ptx.registers(into, 4 * columns, "="), _own_lanes(address, lane)]
    return ptx.instruction(name, f"{name} $0, [$1]; tcgen05.wait::ld.sync.aligned;", arguments)


def _store(source: Fragment, address: ir.Expr, lane: ir.Expr, columns: int) -> ir.Stmt:
    name = f"tcgen05.st.sync.aligned.32x32b.x{columns}.b32"
    arguments = [ptx.registers(source, 4 * columns), _own_lanes(address, lane)]
    return ptx.instruction(name, f"{name} [$1], $0;", arguments)


def _elect() -> ir.Expr:
    text = "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
    body = f'[] {{ int y; asm volatile("{text}" : "=r"(y)); return y; }}()'
    return tirx.NE(ptx.function("elect", "int", body, tirx.const(0, "int32")), 0)


def _commit(group: str, barrier: ir.Expr, blocks: int) -> ir.Stmt:
    name = f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster"
    text = f"{name}.b64 [$0];"
    if blocks > 1:
        mask = f".reg .b16 mask; mov.b16 mask, {2**blocks - 1};"
        text = f"{{ {mask} {name}.multicast::cluster.b64 [$0], mask; }}"
    arguments = [ptx.shared_address(barrier)]
    return ptx.instruction(f"tcgen05.commit.{group}.to_{blocks}", text, arguments)


@cache
def tensor_memory(blocks: int) -> TensorMemory:
    group = f"cta_group::{blocks}"
    release = "tcgen05.wait::st.sync.aligned; tcgen05.fence::before_thread_sync;"
    return TensorMemory(
        columns=512,
        allocate=partial(_allocate, group),
        free=partial(_free, group),
        load=_load,
        store=_store,
        elect=_elect,
        commit=partial(_commit, group),
        release=partial(ptx.instruction, "tcgen05_release", release),
        acquire=partial(ptx.instruction, "tcgen05_acquire", "tcgen05.fence::after_thread_sync;"),
    )


def shape_bits(blocks: int, c: Fragment, a: Fragment, b: Fragment) -> int:
    """The fields that the instruction descriptors of all kinds share."""
    transposed = (a.address is None and a.transposed) << 15 | b.transposed << 16
    return transposed | _COLUMNS * c.count // 8 << 17 | _ROWS * blocks // 16 << 24


def issue(
    name: str, descriptor: ir.Expr, c: Fragment, a: Fragment, b: Fragment, *scales: ir.Expr
) -> ir.Stmt:
    """`scales` are addresses in tensor memory."""
    in_place = a.address is None
    setup = ".reg .pred add; setp.eq.s32 add, $4, 0; .reg .b64 a, b; mov.b64 b, $2;"
    setup += " mov.b64 a, $1;" * in_place
    operands = ["[$0]", "a" if in_place else "[$1]", "b", "$3", *["[$5]", "[$6]"][: len(scales)]]
    arguments = [
        ptx.integer(c.address),
        ptx.registers(a, 8) if in_place else ptx.integer(a.address),
        ptx.registers(b, 8),
        *map(ptx.integer, (descriptor, c.fresh, *scales)),
    ]
    text = f"{{ {setup} {name} {', '.join(operands)}, add; }}"
    return ptx.instruction(f"{name}.{'shared' if in_place else 'tensor'}", text, arguments)


def tcgen05(a_type: str, b_type: str, blocks: int = 1) -> Intrinsic:
    (kind, a_format), (_, b_format) = _FORMATS[a_type], _FORMATS[b_type]
    size, total = dtypes.size(a_type), "int32" if kind == "i8" else "float32"
    name = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}"

    def emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
        types = _SUMS[total] << 4 | a_format << 7 | b_format << 10
        return issue(name, types | shape_bits(blocks, c, a, b), c, a, b)

    described = hopper.described(transposes=True, version=1)
    dtype_names = a_type if a_type == b_type else f"{a_type}_by_{b_type}"
    return Intrinsic(
        name=f"nvidia.tcgen05.{'pair' if blocks > 1 else 'shared'}.{dtype_names}",
        shape=(_ROWS, _COLUMNS, 32 // size),
        a=Operand(a_type, described, scope=ptx.SHARED),
        b=Operand(b_type, described, scope=ptx.SHARED),
        c=Operand(total, _row_a_lane(_COLUMNS)),
        emit=emit,
        # sm_103 has no integer kind.
        requires=frozenset({"tcgen05.i8" if kind == "i8" else "tcgen05"}),
        rate=(8192 if blocks > 1 else 7600) / size,
        lanes=_ROWS,
        copies=(ptx.CP_ASYNC,),
        lane_barrier=hopper.group_barrier,
        widths=(2, 4, 6, 8, 10, 12, 14, 16)
        if blocks > 1
        else (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16),
        roles=hopper.ROLES,
        memory=tensor_memory(blocks),
        blocks=blocks,
        confirmed=False,
        pair_fma=ptx.pair_fma,
        quick=ptx.QUICK,
        mnemonic=name,
    )


def _from_registers(dtype: str) -> Intrinsic:
    """Each lane puts its row of a in tensor memory."""
    shared = tcgen05(dtype, dtype)
    a = Operand(dtype, _row_a_lane(shared.shape[2]), scope=ptx.SHARED)
    return replace(shared, name=f"nvidia.tcgen05.registers.{dtype}", a=a, rate=0.8 * shared.rate)


@cache
def _row_a_lane(columns: int) -> Layout:
    return Layout.of(_ROWS, columns, lambda lane, value: (lane, value))


_TYPES = (
    ("float16", "float16"),
    ("bfloat16", "bfloat16"),
    *product(("float8_e4m3fn", "float8_e5m2"), repeat=2),
    *product(("int8", "uint8"), repeat=2),
)

INTRINSICS = (
    *(tcgen05(a, b, blocks) for a, b in _TYPES for blocks in (1, 2)),
    *map(_from_registers, ("float16", "bfloat16")),
)
