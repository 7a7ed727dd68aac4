"""Compiling a function in two, so that what depends only on constant arguments runs once."""

from collections.abc import Mapping
from dataclasses import fields

from tvm import tirx

from autosched import ir
from autosched.analysis.constants import find_preparation
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.binary import compile_function
from autosched.runtime.binary import Binary
from autosched.runtime.prepared import PreparedBinary


def compile_with_constants(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    parts: Mapping[str, int] | None = None,
) -> Binary:
    """`compile_function`; a `PreparedBinary` if there is anything to prepare."""
    early, constants = find_preparation(func)
    if not early:
        return compile_function(func, hardware, intrinsics, parts)
    nests, allocated = ir.top_level_nests(func.body.block.body), func.body.block.alloc_buffers
    before = [nests[n] for n in early]
    after = [nest for n, nest in enumerate(nests) if n not in early]
    in_before, in_after = ir.variables(before), ir.variables(after)
    kept = [each for each in allocated if each in constants and each in in_after]
    sources = tuple(n for n, each in enumerate(func.params) if each in in_before)
    if not (kept and sources):
        return compile_function(func, hardware, intrinsics, parts)

    def half(params: list[ir.Buffer], body: list[ir.Stmt]) -> tirx.PrimFunc:
        used = ir.variables(body) - set(kept)
        own = [each for each in allocated if each in used]
        rooted = ir.with_root(func, body=ir.sequence(body), alloc_buffers=own)
        return tirx.PrimFunc([*params, *kept], rooted.body, attrs=func.attrs)

    first = compile_function(half([func.params[n] for n in sources], before), hardware, intrinsics)
    main = compile_function(half(list(func.params), after), hardware, intrinsics, parts)
    copied = (getattr(main, each.name) for each in fields(Binary))
    return PreparedBinary(*copied, prepare=first, sources=sources, given=len(func.params))
