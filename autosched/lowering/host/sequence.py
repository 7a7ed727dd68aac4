"""Host code that launches several binaries in turn, on parts of its arguments and its workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, StringImm, Var

from autosched.hardware import Hardware
from autosched.lowering.binary import generate
from autosched.lowering.host.checks import argument_checks
from autosched.lowering.host.entry import pointer_into
from autosched.lowering.host.signature import Signature
from autosched.lowering.host.workspace import held_natively, plan_workspace
from autosched.lowering.nests import full_target
from autosched.runtime.binary import Binary, Parameter
from autosched.runtime.library import CONSTANTS, Unit
from autosched.tir import dtypes, ir


class Temporary(NamedTuple):
    number: int
    bytes: int


class Slice(NamedTuple):
    memory: Parameter | Temporary | None
    """None is the constants."""
    start: int
    """In bytes."""
    shape: tuple[int, ...]
    dtype: str


Launch = tuple[Binary, Sequence[Slice | int | float]]


def join_launches(
    parameters: Sequence[Parameter],
    launches: Sequence[Launch],
    constants: bytes | bytearray,
    hardware: Hardware,
) -> Unit:
    declared = {each: Signature(parameters, []).declare(each) for each in parameters}
    used = [
        [x.memory for x in given if isinstance(x, Slice) and isinstance(x.memory, Temporary)]
        for _, given in launches
    ]
    rooms = {x: ir.new_buffer("room", [x.bytes], "uint8") for listed in used for x in listed}
    plan = plan_workspace([[rooms[x] for x in dict.fromkeys(listed)] for listed in used])
    workspace, fixed = Var("workspace", "handle"), Var("constants", "handle")
    bases: dict[object, tuple[ir.Expr, int]] = {None: (fixed, 0)}
    bases |= {x: (workspace, plan.starts[room]) for x, room in rooms.items()}
    bases |= {about: (buffer.data, 0) for about, buffer in declared.items()}

    body: list[ir.Stmt] = []

    def passed(given: Slice | int | float, parameter: Parameter) -> ir.Expr:
        if not isinstance(given, Slice):
            return tirx.const(given, "float64" if dtypes.is_float(parameter.dtype) else "int64")
        (base, start), view = bases[given.memory], ir.new_buffer("view", given.shape, given.dtype)
        body.append(tirx.DeclBuffer(view, data=pointer_into(base, start + given.start, view)))
        return view

    for binary, given in launches:
        arguments = list(map(passed, given, binary.parameters))
        body.append(tirx.Evaluate(tirx.call_packed(binary.entry, *arguments)))
    if plan.starts:
        body = held_natively(workspace, ir.cast("int64", plan.size), body, hardware)
    if constants:
        find = Call("tirx.tvm_call_packed", [StringImm(CONSTANTS)], ret_ty=fixed.ty)
        body.insert(0, tirx.Bind(fixed, find))
    params = list(declared.values())
    attrs = {"global_symbol": "main", "tirx.noalias": True, "target": full_target(hardware)}
    body = [*argument_checks(params, parameters, {}), *body]
    entry = tirx.PrimFunc(params, ir.sequence(body)).with_attr(attrs)
    whole = Unit.of(generate(entry, tuple(parameters), hardware), [x for x, _ in launches])
    return Unit(whole.binary, whole.callees, constants)
