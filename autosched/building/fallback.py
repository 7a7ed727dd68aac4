"""The kernel for the sizes that nobody tuned for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod

from tvm import tirx

from autosched.analysis.sizes import sizes_of, specialise
from autosched.errors import AutoschedError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering import compile_plain, compile_variant, link
from autosched.rules.forms import UNTUNED
from autosched.runtime.binary import Binary
from autosched.search.setup import default_trace, make_space
from autosched.tir.symbolic import LARGEST, evaluate

_ODD, _LONGER = 1021, (2**14 + 1, 2**19 + 1)
"""A schedule that is made for an odd size relies on no alignment."""


def compile_general(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    near: Mapping[str, int] | None = None,
    spares: Sequence[Binary] = (),
) -> Binary:
    """Right for every size: a default schedule where one can serve, and plain loops elsewhere.

    That schedule suits sizes `near` these. The first of the `spares` may stand in for it, and
    all come before the plain loops.
    """
    at = {name: int((near or {}).get(name, _ODD)) | 1 for name in sizes_of(func)}
    variants = list(spares)
    with suppress(AutoschedError):
        is_covered = bool(spares) and _needs_no_alignment(spares[0]) and spares[0].serves(at)
        variants[:0] = [] if is_covered else [_default_variant(func, at, hardware, intrinsics)]
        # One that holds a row in registers serves no longer row.
        for longer in (at | {name: size} for size in _LONGER for name in at):
            counts = (evaluate(prod(each.shape), longer) for each in variants[0].parameters)
            if max(counts) < LARGEST and not any(each.serves(longer) for each in variants):
                variants.append(_default_variant(func, longer, hardware, intrinsics))
    return link(variants, [({}, n) for n in range(len(variants))], compile_plain(func, hardware))


def _needs_no_alignment(binary: Binary) -> bool:
    ranges = binary.coverage.ranges.values() if binary.coverage else ()
    return all(len(each) > 1 and each.step == 1 for each in ranges)


def _default_variant(
    func: tirx.PrimFunc, at: dict[str, int], hardware: Hardware, intrinsics: Mapping[str, Intrinsic]
) -> Binary:
    exact = tuple(each for each in intrinsics.values() if not each.approximate)
    space = make_space(
        specialise(func, at), hardware, None, exact, {**UNTUNED, "quick_math": False}
    )
    return compile_variant(func, default_trace(space).steps, at, hardware, intrinsics)
