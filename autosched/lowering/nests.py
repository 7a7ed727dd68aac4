"""Lowering each top-level loop nest on its own, as far as plain statements."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod

import tvm
from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.errors import ScheduleError, WorkloadError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import quick_math_on
from autosched.lowering import arithmetic
from autosched.lowering.chunks import lower_chunks
from autosched.lowering.indexed import is_expanded
from autosched.lowering.reversals import forward_divisions
from autosched.lowering.scans import lower_scan
from autosched.lowering.sweeps import lower_sweep, vector_loops
from autosched.lowering.sweeps.shuffled import with_dense_loads
from autosched.lowering.tile_ir.reading import is_chain, is_tile_program
from autosched.lowering.tile_kernels import lower_tiles
from autosched.lowering.tiles.launch import launch
from autosched.lowering.tiles.packing import lower_packing
from autosched.lowering.truncations import floor_divisions
from autosched.steps import marks
from autosched.steps.pack_panels import PACKING
from autosched.tir import effects, ir, shields, symbolic

_STACK_ELEMENTS = 4096
_COPYING, _MOST_COPIES = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED), 1 << 13


def lower_nest(
    nest: ir.Stmt,
    outside: Sequence[ir.Buffer],
    private: Sequence[ir.Buffer],
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
) -> ir.Stmt:
    """`outside` are the buffers and scalars around the nest; it allocates the `private` ones."""
    check_host_calls(given := nest, hardware)
    if not hardware.is_gpu and is_tile_program(nest):
        nest = _as_vector_loops(nest, hardware, intrinsics)
    if quick := _quick_functions(nest, hardware, intrinsics):
        nest = arithmetic.with_shifts_marked(nest)
    if is_expanded(nest):
        body, passes = nest.block.body, _tile_passes(hardware, given)
    elif is_tile_program(nest):
        kinds = {
            marks.SWEEP: lower_sweep,
            PACKING: lower_packing,
            marks.SCAN: lower_scan,
            marks.CHUNKS: lower_chunks,
        }
        lower = kinds.get(_kind(nest), lower_tiles)
        # A scan reads its operators first, and shields its integers itself.
        marked = nest if lower is lower_scan else arithmetic.mark_wrapping(nest)
        body, passes = (
            lower(marked, hardware, intrinsics),
            _tile_passes(hardware, given),
        )
    else:
        _require_countable(nest)
        nest = arithmetic.with_wide_sums(nest)
        root = s_tir.SBlock([], [], [], "root", nest, alloc_buffers=list(private))
        body, passes = s_tir.SBlockRealize([], True, root), _loop_passes(hardware, nest, given)
    _require_room_to_unroll(body)
    attrs = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    func = tirx.PrimFunc(outside, body).with_attr(attrs).with_attr("target", full_target(hardware))
    lowered = tvm.transform.Sequential(passes)(tvm.IRModule({"main": func}))["main"]
    body = ir.substitute(lowered.body, dict(zip(lowered.params, outside, strict=True)))
    body = arithmetic.spell_out(body, hardware, quick)
    if symbolic.active():
        body = ir.rewrite(body, (tirx.FloorDiv, tirx.FloorMod), _with_positive_divisor)
    if not hardware.is_gpu:
        return ir.rewrite(with_dense_loads(body), tirx.AllocBuffer, _on_stack)
    if any(each.attr_key == "thread_extent" for each in ir.find(body, tirx.AttrStmt)):
        return body
    return launch("threadIdx.x", Var("thread", "int32"), 1, body)


def _quick_functions(
    nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]
) -> arithmetic.QuickFunctions | None:
    is_asked = any(x.annotations.get(marks.QUICK) for x in ir.find(nest, s_tir.SBlock))
    if is_asked and (quick := quick_math_on(hardware, intrinsics.values())):
        return arithmetic.QuickFunctions(quick, may_branch=_kind(nest) == marks.SWEEP)
    return None


def _as_vector_loops(
    nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]
) -> ir.Stmt:
    """A CPU's sweeps and chains become plain loops, which TVM's passes then vectorise."""
    if _kind(nest) == marks.SWEEP:
        return vector_loops(nest)
    return lower_tiles(nest, hardware, intrinsics) if is_chain(nest) else nest


def _kind(tile_program: ir.Stmt) -> str:
    return str(tile_program.block.annotations[marks.TILES])


def check_host_calls(body: ir.Stmt, hardware: Hardware) -> None:
    if hardware.is_gpu and (called := effects.host_calls(body)):
        raise WorkloadError(
            f"The function calls the packed function {called[0]}, which a GPU kernel cannot. "
            'Use target "cpu", or move that call out of the function.'
        )


def _require_room_to_unroll(body: ir.Stmt) -> None:
    copies: dict[ir.Stmt, int] = {}
    loops = [x for x in ir.find(body, tirx.For) if x.kind in _COPYING]
    for loop in loops:  # Parents come first.
        copies[loop] = copies.get(loop, 1) * getattr(loop.extent, "value", 1)
        if copies[loop] > _MOST_COPIES:
            raise ScheduleError(f"Unrolling would copy a statement {copies[loop]:,} times.")
        copies |= dict.fromkeys(ir.find(loop.body, tirx.For), copies[loop])


def _require_countable(nest: ir.Stmt) -> None:
    """TVM's passes count in 32 bits if the function does, however large a size may be."""
    if (domain := symbolic.active()) and domain.dtype == "int32":
        for loop in ir.find(nest, tirx.For):
            if (extent := ir.as_extent(loop.extent)) is not None:
                symbolic.most(extent)
        for buffer in filter(tirx.is_buffer_var, ir.variables(nest)):
            if symbolic.is_symbolic(*(shape := list(map(ir.as_extent, buffer.shape)))):
                symbolic.require(prod(shape) < ir.INT32_LIMIT, f"{buffer.name} is too large")


def _with_positive_divisor(division: ir.Expr) -> ir.Expr:
    """The code generator does not know the sizes' signs, and would round for either."""
    domain, divisor = symbolic.active(), ir.as_extent(division.b)
    if domain is None or not symbolic.is_symbolic(divisor) or domain.bounds(divisor)[0] < 1:
        return division
    return type(division)(division.a, tirx.Max(division.b, ir.cast(ir.dtype_of(division), 1)))


def _on_stack(allocation: ir.Stmt) -> ir.Stmt:
    """TVM would put a local buffer on the heap, where LLVM cannot turn it into registers."""
    buffer = allocation.buffer
    sized = all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)
    if buffer.scope() != "local" or not sized or prod(ir.shape_of(buffer)) > _STACK_ELEMENTS:
        return allocation
    return tirx.AllocBuffer(
        buffer, {**allocation.annotations, "disable_lower_builtin": tirx.const(1, "int32")}
    )


def full_target(hardware: Hardware) -> tvm.target.Target:
    target = hardware.target
    return target.with_host(target.host or ("llvm" if hardware.is_gpu else target))


def _on_body(change: Callable[[ir.Stmt], ir.Stmt]) -> tvm.transform.Pass:
    return tirx.transform.prim_func_pass(
        lambda func, *_: func.with_body(change(func.body)), opt_level=0, name="autosched.OnBody"
    )


def _widen_small_floats(hardware: Hardware) -> list[tvm.transform.Pass]:
    if hardware.is_gpu:
        return []
    return [tirx.transform.BF16ComputeLegalize(), tirx.transform.FP8ComputeLegalize()]


def _short_circuits(hardware: Hardware, nest: ir.Stmt) -> list[tvm.transform.Pass]:
    """Before loops are vectorised, after which no lane can be spared a load."""
    return [] if hardware.is_gpu else [_on_body(partial(arithmetic.with_short_circuits, nest=nest))]


def _shielding(hardware: Hardware) -> tuple[tvm.transform.Pass, tvm.transform.Pass]:
    """Around passes that simplify. Those that widen small floats must see their casts."""
    widened = () if hardware.is_gpu else ("bfloat16", "float8")
    shield = partial(shields.shield_floats, but_casts_of=widened)
    return _on_body(shield), _on_body(shields.unshield)


def _tile_passes(hardware: Hardware, given: ir.Stmt) -> list[tvm.transform.Pass]:
    respell = _on_body(partial(arithmetic.respell, hardware=hardware))
    if hardware.is_gpu:
        return [respell]
    shield, unshield = _shielding(hardware)
    loops = (
        *_short_circuits(hardware, given),
        floor_divisions(),
        tirx.transform.VectorizeLoop(),
        tirx.transform.UnrollLoop(),
    )
    return [respell, shield, *_widen_small_floats(hardware), *loops, unshield]


def _loop_passes(hardware: Hardware, nest: ir.Stmt, given: ir.Stmt) -> list[tvm.transform.Pass]:
    """The part of TVM's s_tir pipeline that comes before host and device are split."""
    asked = {str(key) for block in ir.find(nest, s_tir.SBlock) for key in block.annotations}
    asked |= {each.scope() for each in filter(tirx.is_buffer_var, ir.variables(nest))}
    if hardware.is_gpu and "warp" in asked:  # Each lane would get a copy, and fill only its part.
        raise ScheduleError('Buffers of scope "warp" are not supported. Use "shared" or "local".')

    def if_asked(word: str, make: Callable[[], tvm.transform.Pass]) -> list[tvm.transform.Pass]:
        """For an annotation or a memory scope that only others' schedules have."""
        return [make()] if hardware.is_gpu and any(word in each for each in asked) else []

    shield, unshield = _shielding(hardware)
    on_threads = [
        s_tir.transform.ThreadSync("shared"),
        s_tir.transform.ThreadSync("shared.dyn"),
        s_tir.transform.InferFragment(),
        s_tir.transform.LowerThreadAllreduce(),
        s_tir.transform.MergeSharedMemoryAllocations(),
        tirx.transform.StmtSimplify(),  # Folds the offsets that merging adds to vector indices.
    ]
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        _on_body(lambda body: arithmetic.respell(arithmetic.mark_wrapping(body), hardware)),
        shield,
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        *if_asked("memory_local_stage", s_tir.transform.ManifestSharedMemoryLocalStage),
        s_tir.transform.CompactBufferAllocation(),
        *if_asked("auto_copy", s_tir.transform.LowerAutoCopy),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.StmtSimplify(),
        *if_asked("permuted_layout", s_tir.transform.InjectPermutedLayout),
        s_tir.transform.AnnotateIrregularLoop(),
        s_tir.transform.InjectSoftwarePipeline(),
        *if_asked("m16n8k8", s_tir.transform.TransformMmaBufferLayout),
        s_tir.transform.LowerOpaqueBlock(),
        forward_divisions(),
        *_short_circuits(hardware, given),
        tirx.transform.FlattenBuffer(),
        *_widen_small_floats(hardware),
        tirx.transform.NarrowDataType(32),
        floor_divisions(),
        tirx.transform.VectorizeLoop(),
        s_tir.transform.InjectVirtualThread(),
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        *(on_threads if hardware.is_gpu else []),
        unshield,
    ]
