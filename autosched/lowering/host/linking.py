"""Several binaries of one function behind host code that picks one by the sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Var

from autosched.errors import ArgumentError
from autosched.lowering.binary import generate
from autosched.lowering.host.probes import SWITCH
from autosched.lowering.host.signature import Signature
from autosched.lowering.nests import full_target
from autosched.runtime.binary import Binary, Box, Parameter
from autosched.tir import ir


def link(
    binaries: Sequence[Binary],
    table: Sequence[tuple[Mapping[str, tuple[int, int]], int]],
    general: Binary,
    name: str = "main",
) -> Binary:
    """The first row runs whose box holds (ends too) and whose binary serves; else `general`."""
    rows: list[tuple[Box, Binary]] = []
    for box, number in table:
        if unknown := box.keys() - set(general.sizes):
            raise ArgumentError(f"The function has no size called {min(unknown)}.")
        rows += _rows({n: (int(a), int(b)) for n, (a, b) in box.items()}, binaries[number])
    rows += _rows({}, general)
    parameters = _own_parameters(general)
    for _, each in rows:
        if _own_parameters(each) != parameters or each.hardware != general.hardware:
            raise ArgumentError("Only binaries of one function, for one target, can be linked.")
    distinct = {each.entry: each for _, each in rows}
    rows = [(box, distinct[each.entry]) for box, each in rows]
    entry = _dispatcher(Signature(parameters, general.sizes), rows, list(distinct.values()))
    target = full_target(general.hardware)
    entry = entry.with_attr({"global_symbol": name, "tirx.noalias": True, "target": target})
    return replace(
        generate(entry, parameters, general.hardware),
        source="\n".join(each.source for each in distinct.values()),
        registers=max(each.registers for each in distinct.values()),
        rows=tuple(rows),
    )


def _own_parameters(binary: Binary) -> tuple[Parameter, ...]:
    return binary.parameters[:-1] if binary.probes else binary.parameters


def _rows(box: Box, binary: Binary) -> list[tuple[Box, Binary]]:
    """One that is linked already lends its own rows."""
    if not binary.rows and binary.coverage is None:
        raise ArgumentError("A binary that was compiled for fixed sizes cannot be linked.")

    def within(inner: Box) -> Box:
        both = box.keys() & inner.keys()
        ends = {n: (max(box[n][0], inner[n][0]), min(box[n][1], inner[n][1])) for n in both}
        return box | inner | ends

    return [(within(inner), each) for inner, each in binary.rows] or [(box, binary)]


def _dispatcher(
    signature: Signature, rows: list[tuple[Box, Binary]], binaries: list[Binary]
) -> tirx.PrimFunc:
    params = list(map(signature.declare, signature.parameters))
    numbers = {each.entry: n for n, each in enumerate(binaries)}
    serves = [Var("serves", "bool") for _ in binaries]
    chosen = ir.new_buffer("chosen", [1], "int32", "local")
    body = [tirx.AllocBuffer(chosen, {"disable_lower_builtin": tirx.const(1, "int32")})]
    for var, each in zip(serves, binaries, strict=True):
        assert each.coverage is not None
        body.append(tirx.Bind(var, signature.serves(each.coverage)))
    # The last one is called whatever the sizes, and so refuses those that none serves.
    body.append(tirx.BufferStore(chosen, ir.cast("int32", numbers[rows[-1][1].entry]), [0]))
    for box, each in reversed(rows[:-1]):
        number, tests = numbers[each.entry], []
        for name, ends in box.items():
            low, high = (ir.cast("int64", max(-1, min(end, 2**62))) for end in ends)
            tests += [signature.sizes[name] >= low, signature.sizes[name] <= high]
        choice = tirx.Select(
            ir.every([serves[number], *tests]), ir.cast("int32", number), chosen[0]
        )
        body.append(tirx.BufferStore(chosen, choice, [0]))
    for number, each in enumerate(binaries):
        switch = [ir.cast(SWITCH.dtype, 0)] * bool(each.probes)
        call = tirx.Evaluate(tirx.call_packed(each.entry, *params, *switch))
        body.append(tirx.IfThenElse(tirx.EQ(chosen[0], ir.cast("int32", number)), call, None))
    return tirx.PrimFunc(params, ir.sequence(body))
