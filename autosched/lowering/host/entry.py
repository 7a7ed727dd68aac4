"""The function that a caller enters: its argument checks, its workspace and its nests."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tvm import s_tir, tirx
from tvm.ir import Call, Var

from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.cuda.dependent import Heads, heads_by_buffer, launched_early
from autosched.lowering.cuda.together import Nest, find_runs, launched_together
from autosched.lowering.host.checks import argument_checks
from autosched.lowering.host.names import c_name, with_c_names
from autosched.lowering.host.probes import SWITCH, probe
from autosched.lowering.host.scratch import with_scratch_placed
from autosched.lowering.host.signature import Signature, parameters_of
from autosched.lowering.host.workspace import held_natively, plan_workspace
from autosched.lowering.indexed import with_indexed_expanded
from autosched.lowering.nests import full_target, lower_nest
from autosched.lowering.tile_ir.reading import is_tile_program
from autosched.runtime.binary import Parameter
from autosched.steps import marks
from autosched.tir import effects, ir, symbolic


def lower_entry(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    probes: Mapping[int, int] | None = None,
    signature: Signature | None = None,
    takes_workspace: bool = True,
) -> tuple[tirx.PrimFunc, int]:
    """The whole function lowered, and the bytes of its workspace. If it `takes_workspace`, that is
    its last argument. With symbolic sizes, the `signature` is that of the function as written."""
    signature, domain = signature or Signature(parameters_of(func), []), symbolic.active()
    described, probes = signature.parameters, probes or {}
    declared = list(map(signature.declare, described))
    params = list(map(_inside, func.params, described, declared))
    root = with_c_names(ir.substitute(func.body, dict(zip(func.params, params, strict=True)))).block
    root = with_indexed_expanded(root, hardware)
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
    body = []
    for buffer, start in plan.starts.items():
        body.append(tirx.DeclBuffer(buffer, data=pointer_into(workspace, start, buffer)))
    for buffer, given, about in zip(params, declared, described, strict=True):
        if not buffer.same_as(given):
            data = pointer_into(given, 0, buffer) if about.is_empty else given.data
            body.append(tirx.DeclBuffer(buffer, data=data))
    sizes = list(domain.known) if domain else []
    lowered = []
    for nest, seen in zip(nests, mentioned, strict=True):
        outside = [*sizes, *(each for each in seen if each not in private)]
        own = [each for each in seen if each in private]
        lowered.append(lower_nest(nest, outside, own, hardware, intrinsics))
    marked = root.annotations.get(marks.DEPENDENT)
    if marked is not None and marks.DEPENDENT_FEATURE in hardware.features:
        # Buffers that take turns in the workspace count as one.
        memory = {x: workspace if plan.reuses and x in shared else x for x in order}
        uses = [
            Nest(each, {memory[x] for x in seen}, {memory[x] for x in _written(nest, seen)})
            for each, nest, seen in zip(lowered, nests, mentioned, strict=True)
        ]
        body += _without_gaps(uses, heads_by_buffer(str(marked), params), probes, switch, hardware)
    else:
        for position, each in enumerate(lowered):
            if plan.reuses and not hardware.is_gpu:
                body.append(_fence(workspace))
            body += [probe(switch, probes[position]), each] if position in probes else [each]

    if plan.starts and not takes_workspace:
        body = held_natively(workspace, ir.cast("int64", plan.size), body, hardware)
    checks = argument_checks(declared, described, signature.sizes)
    body = [*checks, *(signature.enter(domain) if domain else []), *body]
    declared += [switch] * bool(probes) + [workspace] * bool(plan.starts and takes_workspace)
    attrs = {"global_symbol": "main", "tirx.noalias": True, "target": full_target(hardware)}
    size = domain.outside(plan.size) if domain else plan.size
    return tirx.PrimFunc(declared, ir.sequence(body)).with_attr(attrs), size


def _written(nest: ir.Stmt, seen: Sequence[Var]) -> set[Var]:
    declared = (x.source for block in ir.find(nest, s_tir.SBlock) for x in block.writes)
    return {*effects.stored(nest), *effects.exposed(nest), *declared}.intersection(seen)


def _without_gaps(
    nests: Sequence[Nest],
    heads: dict[ir.Buffer, Heads],
    probes: Mapping[int, int],
    switch: Var,
    hardware: Hardware,
) -> Iterator[ir.Stmt]:
    """Kernels start early, and small ones share a launch unless probes are to time them apart."""
    for run in find_runs(nests, hardware):
        first_read = {
            x: heads.pop(x) for x in list(heads) if any(x in nests[n].touched for n in run)
        }
        apart = []
        for n in run:
            apart += [probe(switch, probes[n])] if n in probes else []
            apart.append(launched_early(nests[n].lowered, first_read, hardware))
        if len(run) < 2:
            yield from apart
            continue
        one = launched_early(
            launched_together([nests[n].lowered for n in run]), first_read, hardware
        )
        is_probing = tirx.NE(switch, tirx.const(0, SWITCH.dtype))
        yield tirx.IfThenElse(is_probing, ir.sequence(apart), one) if probes else one


def _inside(param: Var, about: Parameter, outside: Var) -> Var:
    """A parameter as the nests see it: in terms of the kernel's own variables for the sizes."""
    if about.is_scalar or not (about.is_empty or symbolic.is_symbolic(*about.shape)):
        return outside
    return ir.new_buffer(c_name(about.name), param.shape, about.dtype, alignment=1)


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


def pointer_into(memory: Var, start: int, buffer: ir.Buffer) -> ir.Expr:
    arguments = [memory, ir.cast("int64", start)]
    pointer_type = tirx.buffer_data_pointer_type(buffer)
    return Call("tirx.handle_add_byte_offset", arguments, ret_ty=pointer_type)
