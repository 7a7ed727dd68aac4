"""The kernel for the sizes that nobody tuned for."""

from collections.abc import Mapping

from tvm import tirx

from autosched.analysis.sizes import sizes_of, specialise
from autosched.errors import AutoschedError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering import compile_plain, compile_variant, link
from autosched.runtime.binary import Binary
from autosched.searching import default_trace, make_space

_ODD = 1021
"""A schedule that is made for an odd size relies on no alignment."""


def compile_general(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    near: Mapping[str, int] | None = None,
) -> Binary:
    """Right for every size: a default schedule where one can serve, and plain loops elsewhere.

    That schedule suits sizes `near` these.
    """
    plain = compile_plain(func, hardware)
    at = {name: int((near or {}).get(name, _ODD)) | 1 for name in sizes_of(func)}
    exact = tuple(each for each in intrinsics.values() if not each.approximate)
    try:
        space = make_space(specialise(func, at), hardware, None, exact, {"quick_math": False})
        variant = compile_variant(func, default_trace(space).steps, at, hardware, intrinsics)
    except AutoschedError:
        return link([], [], plain)
    return link([variant], [({}, 0)], plain)
