"""The function that a caller enters: its argument checks, its workspace and its nests."""

from collections import Counter
from collections.abc import Mapping

from tvm import tirx
from tvm.ir import Call, Var

from autosched import dtypes, ir
from autosched.analysis.stage import read_stage
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.checks import argument_checks
from autosched.lowering.names import c_name, with_c_names
from autosched.lowering.nests import full_target, lower_nest
from autosched.lowering.probes import SWITCH, probe
from autosched.lowering.scratch import with_scratch_placed
from autosched.lowering.tiles import is_tile_program
from autosched.lowering.workspace import plan_workspace
from autosched.runtime.binary import Parameter


def parameters_of(func: tirx.PrimFunc) -> tuple[Parameter, ...]:
    written = read_stage(func.body).writes
    return tuple(
        Parameter(param.name, ir.shape_of(param), ir.element_type(param), param in written)
        if tirx.is_buffer_var(param)
        else Parameter(param.name, (), ir.dtype_of(param), written=False, is_scalar=True)
        for param in func.params
    )


def lower_entry(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    probes: Mapping[int, int] | None = None,
) -> tuple[tirx.PrimFunc, int]:
    """The whole function lowered, and the bytes of workspace that it takes as a last argument."""
    described, probes = parameters_of(func), probes or {}
    params = list(map(_declare, func.params, described))
    root = with_c_names(ir.substitute(func.body, dict(zip(func.params, params, strict=True)))).block
    root = with_scratch_placed(root) if hardware.is_gpu else root
    nests = ir.top_level_nests(root.body)
    order = {var: n for n, var in enumerate((*params, *root.alloc_buffers))}
    mentioned = [
        sorted(filter(order.__contains__, ir.variables(nest)), key=order.__getitem__)
        for nest in nests
    ]
    private = _private(set(root.alloc_buffers), nests, mentioned)
    shared = set(root.alloc_buffers) - private
    plan = plan_workspace([[each for each in seen if each in shared] for seen in mentioned])

    workspace, switch = Var("workspace", "handle"), Var(SWITCH.name, SWITCH.dtype)
    body = list(argument_checks(params, described))
    for buffer, start in plan.starts.items():
        body.append(tirx.DeclBuffer(buffer, data=_pointer_into(workspace, start, buffer)))
    for position, about in enumerate(described):
        if not (about.is_scalar or about.bytes):
            buffer, params[position] = params[position], Var(c_name(about.name), "handle")
            body.append(tirx.DeclBuffer(buffer, data=_pointer_into(params[position], 0, buffer)))
    for position, (nest, seen) in enumerate(zip(nests, mentioned, strict=True)):
        outside = [each for each in seen if each not in private]
        own = [each for each in seen if each in private]
        lowered = lower_nest(nest, outside, own, hardware, intrinsics)
        if plan.reuses and not hardware.is_gpu:
            body.append(_fence(workspace))
        body += [probe(switch, probes[position]), lowered] if position in probes else [lowered]

    params += [switch] * bool(probes) + [workspace] * bool(plan.size)
    attrs = {"global_symbol": "main", "tirx.noalias": True, "target": full_target(hardware)}
    return tirx.PrimFunc(params, ir.sequence(body)).with_attr(attrs), plan.size


def _declare(param: Var, about: Parameter) -> Var:
    if not about.is_scalar:
        # Declared as aligned, an argument would have its alignment check optimised away.
        return ir.new_buffer(c_name(about.name), param.shape, about.dtype, alignment=1)
    # A launch takes few types, so the others travel in a wider one.
    carriers = ("float32", "float64") if dtypes.is_float(about.dtype) else ("int32", "int64")
    return Var(c_name(about.name), carriers[not dtypes.holds(carriers[0], about.dtype)])


def _private(
    allocated: set[ir.Buffer], nests: list[ir.Stmt], mentioned: list[list[Var]]
) -> set[ir.Buffer]:
    """The buffers that one nest can allocate for itself."""
    uses = Counter(var for seen in mentioned for var in seen)
    in_tiles = {
        var
        for nest, seen in zip(nests, mentioned, strict=True)
        if is_tile_program(nest)
        for var in seen
    }
    return {each for each in allocated - in_tiles if uses[each] == 1 and each.scope() != "global"}


def _fence(memory: Var) -> ir.Stmt:
    """TVM tells LLVM that buffers never alias, but those that take turns in the workspace do.
    LLVM moves no access across a call that it knows nothing of; this one does nothing."""
    return tirx.Evaluate(tirx.call_extern("int32", "pthread_equal", memory, memory))


def _pointer_into(memory: Var, start: int, buffer: ir.Buffer) -> ir.Expr:
    arguments = [memory, tirx.const(start, "int64")]
    pointer_type = tirx.buffer_data_pointer_type(buffer)
    return Call("tirx.handle_add_byte_offset", arguments, ret_ty=pointer_type)
