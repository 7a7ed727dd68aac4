"""From a record to its kernel, through the cache."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tvm import tirx

from autosched.analysis.sizes import sizes_of
from autosched.building.fallback import compile_general
from autosched.errors import LogError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import by_name
from autosched.logs import Dispatch
from autosched.lowering import compile_variant, link
from autosched.lowering.binary import ENTRY
from autosched.lowering.cache import cached, intrinsics_in
from autosched.lowering.constants import compile_with_constants
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.runtime.prepared import kernel_of
from autosched.steps import Step, apply_steps

Variant = tuple[dict[str, int], list[Step]]
"""Steps, and the sizes that they were made for."""


def tuned_kernel(
    func: tirx.PrimFunc, steps: list[Step], hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> Kernel:
    return kernel_of(static_binary(func, steps, hardware, intrinsics), tuned=True)


def static_binary(
    func: tirx.PrimFunc, steps: list[Step], hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> Binary:
    known = by_name(intrinsics)
    return cached(
        [func, steps, hardware, intrinsics_in(steps, known)],
        lambda: compile_with_constants(apply_steps(func, steps).mod["main"], hardware, known),
    )


def dispatching_kernel(
    func: tirx.PrimFunc, dispatch: Dispatch, hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> Kernel:
    variants = variants_of(func, dispatch)
    binaries = [variant_binary(func, each, hardware, intrinsics) for each in variants]
    table = [(_renamed(box, func, dispatch), number) for box, number in dispatch.table]
    return Kernel(linked_binary(func, binaries, table, hardware, intrinsics), tuned=True)


def variants_of(func: tirx.PrimFunc, dispatch: Dispatch) -> list[Variant]:
    return [(_renamed(each["at"], func, dispatch), each["steps"]) for each in dispatch.variants]


def variant_binary(
    func: tirx.PrimFunc, variant: Variant, hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> Binary:
    (at, steps), known = variant, by_name(intrinsics)
    make = partial(compile_variant, func, steps, at, hardware, known)
    return cached([func, steps, at, hardware, intrinsics_in(steps, known)], make)


def linked_binary(
    func: tirx.PrimFunc,
    binaries: Sequence[Binary],
    table: Sequence[Any],
    hardware: Hardware,
    intrinsics: Sequence[Intrinsic],
    spares: Sequence[Binary] = (),
) -> Binary:
    """Sizes outside the table are mostly larger, so the general kernel suits its far end. It
    may be made of `spares`."""
    near = {name: max(box[name][1] for box, _ in table) for name in table[0][0]} if table else {}
    known = by_name(intrinsics)
    make = partial(compile_general, func, hardware, known, near, spares)
    general = cached([func, near, hardware, known, [each.entry for each in spares]], make)
    return link(binaries, table, general, str(func.attrs.get(ENTRY, "main")))


def _renamed(values: Mapping[str, Any], func: tirx.PrimFunc, dispatch: Dispatch) -> dict[str, Any]:
    """Names are no part of a workload's key, so sizes are matched by their order."""
    names = dict(zip(dispatch.shapes, sizes_of(func), strict=False))
    if len(dispatch.shapes) != len(sizes_of(func)) or values.keys() - names.keys():
        raise LogError(f"The log's dispatch record does not fit the sizes {sizes_of(func)}.")
    return {names[name]: value for name, value in values.items()}
