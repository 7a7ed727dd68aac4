"""Small scheduled products that use an intrinsic, and a target that has it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from random import Random

from tvm import s_tir, te, tirx
from tvm.target import Target

from autosched.analysis import accept
from autosched.errors import ScheduleError, TargetError
from autosched.hardware import Hardware, TargetLike, amd, describe
from autosched.hardware.nvidia import has_gpu
from autosched.intrinsics import Intrinsic
from autosched.reference import Case, Leeway, make_cases
from autosched.rules import default_rules
from autosched.rules.forms import ENCODED
from autosched.search.setup import make_space
from autosched.steps import Step, apply_steps
from autosched.tir import ir
from autosched.workloads import encoded

_PROCESSORS = {
    "x86_64-linux-gnu": ("haswell", "alderlake", "cascadelake", "sapphirerapids", "graniterapids"),
    "aarch64-linux-gnu": ("neoverse-n1", "neoverse-v1", "neoverse-v2"),
}


@dataclass(frozen=True)
class Probe:
    intrinsic: Intrinsic
    hardware: Hardware
    func: tirx.PrimFunc
    title: str
    steps: list[Step]

    def schedule(self) -> s_tir.Schedule:
        return apply_steps(self.func, self.steps)

    def cases(self) -> list[Case]:
        """Inputs, and bounds on what the loop nest makes of them."""
        leeway = Leeway(self.intrinsic.approximate, flushes_bfloat16=not self.hardware.is_gpu)
        return make_cases(self.func, 0, leeway)


def hardware_for(intrinsic: Intrinsic, target: TargetLike | None) -> Hardware:
    """Unless one is given, this machine's own if it has the intrinsic."""
    for candidate in _candidates() if target is None else [target]:
        if intrinsic.requires <= (hardware := describe(candidate)).features:
            return hardware
    needs = f"{intrinsic.name} needs {', '.join(sorted(intrinsic.requires))}"
    if target is None:
        raise TargetError(
            f"{needs}, which no known target has. Correct requires, or name a target that does."
        )
    raise TargetError(f"{needs}, but the target is {hardware.name}.")


def probes_for(intrinsic: Intrinsic, hardware: Hardware) -> list[Probe]:
    """One of whole tiles with depth innermost; one that ends within tiles, with depth outermost."""
    rows, columns, depth = intrinsic.shape
    # On a GPU, rows of odd length take long to compile, and reach the same instruction.
    more = 16 if hardware.is_gpu else 1
    whole = 2 * rows, max(8, 2 * columns), max(8, 2 * depth)
    if intrinsic.is_encoded:  # Several words of scales, and a last one that is short.
        whole = *whole[:2], 8 * depth
    uneven = rows + more, max(8, columns) + more, depth + more
    return [_probe(intrinsic, hardware, whole, False), _probe(intrinsic, hardware, uneven, True)]


def _candidates() -> Iterator[TargetLike]:
    yield from ("cpu", *["cuda"] * has_gpu(), "nvidia/nvidia-a100", "nvidia/nvidia-h100")
    yield from ("sm_100", "sm_120")
    for triple, names in _PROCESSORS.items():
        yield from (Target({"kind": "llvm", "mtriple": triple, "mcpu": name}) for name in names)
    yield from amd.ARCHITECTURES


def _product(intrinsic: Intrinsic, shape: tuple[int, int, int], transposed: bool) -> tirx.PrimFunc:
    """Its arguments are the intrinsic's inputs, and then C."""
    (*sizes, k), total = shape, intrinsic.c.dtype
    r, arrays = te.reduce_axis((0, k), "k"), {}
    for role, axis, operand, depth in intrinsic.inputs:
        dtype, extents = operand.dtype, (sizes[axis], -(-k * depth // intrinsic.shape[2]))
        if role == "positions":
            dtype, extents = "int32", (extents[0], -(-k // 16))
        words = encoded.stored(*extents, dtype, role)
        arrays[role] = te.placeholder(
            words.shape[:: -1 if transposed else 1], words.dtype, role.title()
        )

    def load(role: str, own: ir.Expr, depth: ir.Expr) -> ir.Expr:
        return arrays[role](*(own, depth)[:: -1 if transposed else 1])

    def element(i: ir.Expr, j: ir.Expr) -> ir.Expr:
        along = (
            encoded.kept_index(load("positions", i, r // 16), r.var)
            if intrinsic.positions
            else r.var
        )
        factors = []
        for role, own, depth in (("a", i, r.var), ("b", j, along)):
            value = encoded.decoded(partial(load, role, own), depth, getattr(intrinsic, role).dtype)
            factors.append(ir.cast(total, value))
            if intrinsic.scales:
                scale = load(f"scale_{role}", own, depth // intrinsic.scales.block)
                factors[-1] *= encoded.decoded_scale(scale)
        return te.sum(factors[0] * factors[1], r)

    return te.create_prim_func([*arrays.values(), te.compute(sizes, element, "C")])


def _probe(
    intrinsic: Intrinsic, hardware: Hardware, shape: tuple[int, int, int], transposed: bool
) -> Probe:
    func, (m, n, k) = accept(_product(intrinsic, shape, transposed)), shape
    pins = {"intrinsic": intrinsic.name, "swap": False, "split_k": 1, "fusion": ENCODED}
    rules = [rule for rule in default_rules() if type(rule).__module__.startswith("autosched.")]
    trace = make_space(func, hardware, rules, (intrinsic,), pins).sample(Random(0))
    if intrinsic.name not in trace.decisions.values():
        raise ScheduleError(f"The rules do not use {intrinsic.name} for a product of its dtypes.")
    title = f"a {m} × {n} × {k} product{' of transposed operands' * transposed}"
    return Probe(intrinsic, hardware, func, title, trace.steps)
