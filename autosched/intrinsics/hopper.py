"""What asynchronous families share from Hopper on: mbarriers, clusters, TMA and descriptors."""

from collections.abc import Sequence
from functools import partial

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.ir import PointerType, Var

from autosched.intrinsics import ptx
from autosched.intrinsics.ptx import instruction, integer, shared_address
from autosched.intrinsics.records import Asynchrony, Described, Fragment
from autosched.intrinsics.roles import BulkCopy, Roles, Window
from autosched.layout import Swizzle, TileMemory
from autosched.tir import dtypes, ir

_L2_PROMOTION_128_BYTES, _TFLOAT32 = 2, 11


def arrange(rows: int, columns: int, size: int, widest: int) -> TileMemory | None:
    """The swizzles that TMA and wgmma know: panels of 32, 64 or 128 bytes."""
    panel = min(columns & -columns, widest & -widest, 128 // size)
    bits = (panel * size // 16).bit_length() - 1
    if bits < 1 or rows % 8:
        return None
    return TileMemory(rows, columns, size, panel, swizzle=Swizzle(bits, 3 - bits))


def matrix_descriptor(
    into: Fragment, base: ir.Expr, offset: ir.Expr, memory: TileMemory, version: int = 0
) -> ir.Stmt:
    """Its two words. Addresses and strides count 16 bytes."""
    row_bytes = memory.panel * memory.element_bytes
    next_panel = memory.rows * row_bytes // 16 if into.transposed else 1
    low = descriptor_base(base) + (next_panel << 16)
    high = 8 * row_bytes // 16 | version << 14 | (4 - memory.swizzle.bits) << 30
    signed = tirx.const(high - (high >> 31 << 32), "int32")
    return ir.sequence([into.store(low + offset // 16), into.store(signed, 1)])


def descriptor_base(pointer: ir.Expr) -> ir.Expr:
    address = "(__cvta_generic_to_shared(x) & 0x3ffff) >> 4"
    return ptx.function("descriptor_base", "const void*", address, pointer)


def described(transposes: bool, version: int = 0) -> Described:
    """An operand behind a matrix descriptor: version 0 is wgmma's, and 1 is tcgen05's."""
    return Described(2, transposes, arrange, partial(matrix_descriptor, version=version))


def group_barrier() -> ir.Stmt:
    """Of a warpgroup."""
    # Barrier 0 is the block's.
    number = ptx.Argument(tirx.const(1, "int32"), "int", ('"r"(threadIdx.x / 128 + {})',))
    return instruction("group_barrier", "bar.sync $0, 128;", [number])


def _hold(fragment: Fragment) -> ir.Stmt:
    dtype = ir.element_type(fragment.buffer)
    return instruction(f"hold_{dtype}", "", [ptx.registers(fragment, 4 * dtypes.size(dtype), "+")])


def _describe(window: Window) -> tuple[ir.Stmt, ir.Expr]:
    handle = Var("tensor_map", PointerType(tirx.TensorMapType()))
    rank, memory = len(window.extents), window.memory
    dtype = "float32" if window.rounds else window.dtype or f"uint{8 * memory.element_bytes}"
    encode = tirx.call_packed(
        "runtime.cuTensorMapEncodeTiled", handle, dtype, rank,
        window.pointer, *window.extents, *(ir.cast("int64", each) for each in window.strides),
        memory.panel, window.rows, *[1] * (rank - 2), *[1] * rank,
        0, memory.swizzle.bits, _L2_PROMOTION_128_BYTES, 0, *[_TFLOAT32] * window.rounds,
    )  # fmt: skip
    allocate = tirx.Bind(handle, tirx.tvm_stack_alloca("tensormap", 1))
    return ir.sequence([allocate, tirx.Evaluate(encode)]), tirx.address_of(handle)


def _place(handle: ir.Expr, coordinates: Sequence[ir.Expr]) -> tuple[str, list[ptx.Argument]]:
    """The operand that names a place in a tensor map; its arguments come first."""
    listed = ", ".join(f"${n + 1}" for n in range(len(coordinates)))
    return f"[$0, {{{listed}}}]", [_tensor_map(handle), *map(integer, coordinates)]


def _tensor_map(handle: ir.Expr) -> ptx.Argument:
    return ptx.Argument(handle, "unsigned long long", ('"l"({})',))


def _load(
    handle: ir.Expr,
    coordinates: Sequence[ir.Expr],
    to: ir.Expr,
    barrier: ir.Expr,
    blocks: int,
    evict_first: bool = False,
) -> ir.Stmt:
    rank, (place, arguments) = len(coordinates), _place(handle, coordinates)
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[${rank + 1}], {place}, [${rank + 2}]"
    before = ""
    if blocks > 1:
        before += f".reg .b16 mask; mov.b16 mask, {2**blocks - 1}; "
        name, operands = f"{name}.multicast::cluster", f"{operands}, mask"
    if evict_first:
        before += ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
        name, operands = f"{name}.L2::cache_hint", f"{operands}, policy"
    text = f"{{ {before}{name} {operands}; }}" if before else f"{name} {operands};"
    arguments += [shared_address(to), shared_address(barrier)]
    return instruction(
        f"tma_load_{rank}d_to_{blocks}{'_evict_first' * evict_first}", text, arguments
    )


def _store(
    handle: ir.Expr, coordinates: Sequence[ir.Expr], source: ir.Expr, adds: bool = False
) -> ir.Stmt:
    rank, (place, arguments) = len(coordinates), _place(handle, coordinates)
    name = f"cp{'.reduce' * adds}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}"
    text = f"{name}.tile.bulk_group {place}, [${rank + 1}]; cp.async.bulk.commit_group;"
    return instruction(
        f"tma_{'add' if adds else 'store'}_{rank}d", text, [*arguments, shared_address(source)]
    )


def _on_barrier(name: str, text: str, barrier: ir.Expr, *values: ir.Expr) -> ir.Stmt:
    return instruction(f"mbarrier_{name}", text, [shared_address(barrier), *map(integer, values)])


def _read_in_block(load: ir.Expr, block: ir.Expr) -> ir.Expr:
    dtype = ir.dtype_of(load)
    bits = 8 * dtypes.size(dtype)
    name, word = f"read_in_block_{bits}", "unsigned" if bits == 32 else "unsigned long long"
    kind = "r" if bits == 32 else "l"
    source = (
        f"__forceinline__ __device__ {word} {name}(const void* x, int block) {{\n"
        f"  {word} y;\n"
        '  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %1, %2; "\n'
        f'    "ld.shared::cluster.b{bits} %0, [there]; }}" : "={kind}"(y)\n'
        '    : "r"((unsigned)__cvta_generic_to_shared(x)), "r"(block) : "memory");\n'
        "  return y;\n}\n"
    )
    arguments = tirx.address_of(load), ir.cast("int32", block)
    got = cuda_func_call(name, *arguments, source_code=source, return_type=f"uint{bits}")
    return tirx.reinterpret(dtype, got)


def _set_registers(count: int, more: bool) -> ir.Stmt:
    text = f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count}"
    return instruction(text, f"{text};")


TMA = BulkCopy(
    name="tma",
    max_dimensions=5,
    max_rows=256,
    arrange=arrange,
    describe=_describe,
    warm=lambda handle: instruction("tma_warm", "prefetch.tensormap [$0];", [_tensor_map(handle)]),
    expect=lambda barrier, size: _on_barrier(
        "expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size
    ),
    load=_load,
    store=_store,
    wait_for_stores=lambda n: instruction(f"tma_wait_{n}", f"cp.async.bulk.wait_group.read {n};"),
    plain_alignment=128,
    add=partial(_store, adds=True),
    load_evict_first=partial(_load, evict_first=True),
)

WGMMA = Asynchrony(
    begin=lambda: instruction("wgmma_fence", "wgmma.fence.sync.aligned;"),
    commit=lambda: instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;"),
    wait=lambda n: instruction(f"wgmma_wait_{n}", f"wgmma.wait_group.sync.aligned {n};"),
    hold=_hold,
)

ROLES = Roles(
    init=lambda barrier, count: _on_barrier(
        "init", "mbarrier.init.shared::cta.b64 [$0], $1;", barrier, count
    ),
    arrive=lambda barrier: _on_barrier(
        "arrive", "mbarrier.arrive.shared::cta.b64 _, [$0];", barrier
    ),
    arrive_in_block=lambda barrier, block: _on_barrier(
        "arrive_in_block",
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, $1; "
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }",
        barrier,
        block,
    ),
    wait=lambda barrier, parity: _on_barrier(
        "wait",
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1; "
        "@!over bra AGAIN; }",
        barrier,
        parity,
    ),
    # A plain cluster barrier would also wait for every store to global memory.
    cluster_barrier=lambda: instruction(
        "cluster_barrier",
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
        "barrier.cluster.wait; fence.acquire.sync_restrict::shared::cluster.cluster;",
    ),
    read_in_block=_read_in_block,
    draw=lambda counter: ptx.function("draw", "void*", "atomicAdd((int*)x, 1)", counter),
    publish=lambda: instruction("publish", "fence.proxy.async.shared::cta;"),
    set_registers=_set_registers,
    uniform=lambda value: ptx.function("uniform", "int", "__shfl_sync(~0u, x, 0)", value),
    bulk=TMA,
)
