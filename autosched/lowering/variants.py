"""A schedule that was made at one sample of a function's sizes, compiled for as many as it can."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd, prod
from typing import Any, TypeVar

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis.sizes import named_shapes, sizes_of, specialise, with_sizes
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.binary import compile_function
from autosched.lowering.host.signature import Signature, parameters_of
from autosched.runtime.binary import Binary
from autosched.steps import Step, apply_steps, fingerprint
from autosched.tir import dtypes, ir, symbolic
from autosched.tir.symbolic import LARGEST, Domain, Size, divisor, evaluate

Result = TypeVar("Result")
_LARGEST_STEP = 128


def compile_variant(
    func: tirx.PrimFunc,
    steps: Sequence[Step],
    at: Mapping[str, int],
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    parts: Mapping[str, int] | None = None,
) -> Binary:
    """The `steps` are for `specialise(func, at)`. At worst, the binary serves those sizes alone."""
    # Binaries that are linked into one library must differ in their symbols.
    identity = [tvm_ffi.structural_hash(func), [int(at.get(x, 0)) for x in sizes_of(func)], parts]
    name = f"main_{fingerprint([*steps, identity])[:12]}"

    def compiled(scheduled: tirx.PrimFunc, signature: Signature) -> Binary:
        return compile_function(scheduled, hardware, intrinsics, parts, signature, name)

    return with_widest_domain(func, steps, at, hardware, compiled)


def with_widest_domain(
    func: tirx.PrimFunc,
    steps: Sequence[Step],
    at: Mapping[str, int],
    hardware: Hardware,
    lower: Callable[[tirx.PrimFunc, Signature], Result],
) -> Result:
    specialise(func, at)
    at = {name: int(at[name]) for name in sizes_of(func)}

    def attempt(ranges: dict[str, range], steps: Sequence[Step]) -> Result:
        domain, signature = Domain(ranges, at), Signature(parameters_of(func), at)
        with domain.assumed():
            sizes = {name: domain.size(name) for name in at}
            for shape in named_shapes(func).values():
                for extent in filter(symbolic.is_symbolic, (evaluate(x, sizes) for x in shape)):
                    symbolic.require(extent > 0, "a buffer is empty")
            sized = with_sizes(s_tir.renew_defs(func), sizes)
            # To TVM, a size is undefined unless it is a parameter or in the shape of one.
            shapes = [each.shape for each in sized.params if tirx.is_buffer_var(each)]
            others = [var for var in domain.known if var not in set(ir.find(shapes, Var))]
            sized = tirx.PrimFunc([*sized.params, *others], sized.body, attrs=sized.attrs)
            scheduled = apply_steps(sized, steps).mod["main"]
            params = list(scheduled.params)[: len(func.params)]
            return lower(tirx.PrimFunc(params, scheduled.body, attrs=scheduled.attrs), signature)

    for ranges, tried in _attempts(func, steps, at, hardware):
        try:
            return attempt(ranges, tried)
        except ScheduleError:
            continue
    return attempt({name: range(value, value + 1) for name, value in at.items()}, steps)


def _attempts(
    func: tirx.PrimFunc, steps: Sequence[Step], at: dict[str, int], hardware: Hardware
) -> Iterator[tuple[dict[str, range], Sequence[Step]]]:
    # A CPU's tiles take any alignment, but TVM's vectors turn into scalars under a predicate.
    aligns = hardware.is_gpu or any(step[0] == "vectorize" for step in steps)
    ranges = {name: _range(func, name, at, hardware.vector_bytes if aligns else 1) for name in at}
    if not all(at[name] in ranges[name] for name in at):
        return
    yield ranges, steps
    # Sums cannot rest in registers under a split that may have a remainder.
    cached = {step[-1] for step in steps if step[0] == "cache_write"}
    if cached:
        yield ranges, [x for x in steps if x[0] != "cache_write" and not _names(x, cached)]
    # Some size may be one that tiles must cover whole.
    for fixed in reversed(at) if len(at) > 1 else ():
        yield ranges | {fixed: range(at[fixed], at[fixed] + 1)}, steps


def _names(step: Step, handles: set[str]) -> bool:
    return isinstance(step[1], str) and step[1] in handles


def _range(func: tirx.PrimFunc, name: str, at: dict[str, int], vector: int) -> range:
    shapes = named_shapes(func)
    arguments = [(shapes[x], dtypes.size(ir.element_type(x))) for x in func.params if x in shapes]
    step = max(_step(shape, size, name, at, vector) for shape, size in arguments)
    low, high, least = at[name], LARGEST, dict.fromkeys(at, 1)
    while low < high:
        sizes = least | {name: (middle := (low + high + 1) // 2)}
        fits = all(evaluate(prod(shape), sizes) < ir.INT32_LIMIT for shape, _ in arguments)
        low, high = (middle, high) if fits else (low, middle - 1)
    return range(at[name] % step or step, min(low, LARGEST) + 1, step)


def _step(shape: Sequence[Any], size: int, name: str, at: dict[str, int], vector: int) -> int:
    """The least step of a size that keeps an argument's rows as well aligned as at the sample."""
    inner = max((n for n, extent in enumerate(shape) if isinstance(extent, Size)), default=0)
    if not inner:
        return 1
    row = prod(shape[inner:]) * size
    wanted, step = gcd(vector, evaluate(row, at)), 1
    while step <= _LARGEST_STEP:
        stepped = evaluate(row, at | {name: Size.named(name) * step + at[name] % step})
        if divisor(stepped) % wanted == 0:
            return step
        step *= 2
    return 1
