"""Where a schedule is far from what the hardware could do, why, and what would change that."""

from collections.abc import Iterator
from math import prod

from tvm import s_tir, tirx

from autosched.analysis import Program, Stage
from autosched.analysis.chain import NO_CHAIN, Chain, find_chain
from autosched.analysis.contraction import summed_term
from autosched.analysis.fusion import Reach, contraction_for
from autosched.rules.chunking import chunkable
from autosched.rules.forms import APART, AS_WRITTEN
from autosched.space.space import Space
from autosched.steps import marks
from autosched.tir import dtypes, ir

_LARGE_BYTES = 1 << 20
_HEAVY_TERMS = 1 << 27
_TERMS_A_BYTE = 16
"""With fewer, memory bounds a product even without matrix cores."""
_SLOWEST_CORE = 16
"""An instruction that is so many times slower than the fastest is plain arithmetic."""
_TOO_EXACT = (
    "give its factors and its results one dtype of 16 bits, with quick_math, or pass tf32=True"
)


def find_cliffs(space: Space, scheduled: tirx.PrimFunc) -> dict[str, str]:
    """By the block that each is at."""
    found: dict[str, list[str]] = {}
    for stage, text in (*_off_the_cores(space, scheduled), *_through_memory(space, scheduled)):
        found.setdefault(stage.name, []).append(text)
    return {name: " ".join(texts) for name, texts in found.items()}


def _through_memory(space: Space, scheduled: tirx.PrimFunc) -> Iterator[tuple[Stage, str]]:
    """An intermediate is large if it adds half again to the traffic that the arguments need."""
    program = space.program
    kept = {(each.name, ir.bytes_of(each)) for each in scheduled.body.block.alloc_buffers}
    arguments = sum(map(ir.bytes_of, filter(tirx.is_buffer_var, program.func.params)))
    for buffer in program.func.body.block.alloc_buffers:
        size, writers = ir.bytes_of(buffer), program.writers[buffer]
        readers = [each for each in program.readers[buffer] if each not in writers]
        if (
            (buffer.name, size) in kept
            and size >= max(_LARGE_BYTES, arguments / 4)
            and writers
            and readers
        ):
            cause = _why_unfused(space, writers[-1], readers)
            yield writers[-1], f"Its result, {size / 2**20:,.0f} MiB, goes through memory: {cause}."


def _why_unfused(space: Space, writer: Stage, readers: list[Stage]) -> str:
    program = space.program
    if form := _form_that_fuses(space, writer):
        return f'the search preferred that to the fused form, which fusion="{form}" pins'
    if carrying := next((x for x in (writer, *readers) if program.recurrence(x)), None):
        return (
            f"the recurrence {carrying.name} is fused only with elementwise stages that take each "
            "of its results once, or that compute a scan's terms"
        )
    if awkward := next((x for x in (writer, *readers) if not x.stores), None):
        return (
            f"block {awkward.name} cannot be fused, since {awkward.irregular}. Write it as plain "
            "loops around one store"
        )
    if not space.hardware.is_gpu and _is_product(program, writer):
        return "on a CPU, a product is fused only with gates and elementwise work, or in a chain"
    if reason := _why_no_chain(program, writer):
        return reason
    if product := next((x for x in readers if _is_product(program, x)), None):
        return (
            f"every tile of the product {product.name} needs it, so it is computed once. A "
            "narrower dtype would cost less"
        )
    names = ", ".join(each.name for each in readers)
    if any(each.reduces for each in readers):
        return (
            f"its readers ({names}) need it again after a reduction that is longer than a tile, or "
            "reduce it in an order that cannot be cut into parts. Return only the reduced values"
        )
    return f"its readers ({names}) take other elements of it than their own, or need a later result"


def _form_that_fuses(space: Space, writer: Stage) -> str | None:
    for part in space.forms():
        if any(context.stage.name == writer.name for context in part[AS_WRITTEN].contexts):
            others = (name for name in part if name != AS_WRITTEN or APART in part)
            return next((x for x in others if writer.name not in part[x].stored), None)
    return None


def _why_no_chain(program: Program, writer: Stage) -> str | None:
    """If its result lies between two products."""
    reached = set(writer.writes)
    for stage in (each for each in program.following(writer) if each.reads & reached):
        if not _is_product(program, stage):
            reached |= stage.writes
        elif isinstance(chain := find_chain(program, stage), Chain):
            return (
                f"no pair of instructions suits the chain that block {stage.name} ends. Give both "
                "products 16-bit factors, and keep the first's K and the second's width to 256"
            )
        elif chain != NO_CHAIN:
            return f"block {stage.name} is not fused with the product before it, since {chain}"
    return None


def _off_the_cores(space: Space, scheduled: tirx.PrimFunc) -> Iterator[tuple[Stage, str]]:
    hardware, program = space.hardware, space.program
    rates = {x.name: x.rate for x in space.intrinsics if x.requires <= hardware.features}
    cores = {name for name, rate in rates.items() if rate * _SLOWEST_CORE >= max(rates.values())}
    cores |= {x.name for x in space.intrinsics if x.pools_inputs}  # float64's are slow.
    missing = set()
    for nest in ir.top_level_nests(scheduled.body.block.body) if hardware.is_gpu else ():
        blocks = ir.find(nest, s_tir.SBlock)
        used = {str(block.annotations.get(marks.INTRINSIC)) for block in blocks}
        missing |= set() if used & cores else {block.name_hint for block in blocks}
    for stage in (each for each in program.stages if each.name in missing):
        if (found := program.recurrence(stage)) and found.sums:
            terms = found.step.extent * prod(axis.extent for axis in found.axes)
            why = chunkable(found, hardware, space.intrinsics)
            why = why if isinstance(why, str) else _TOO_EXACT
            if terms >= _HEAVY_TERMS:
                yield stage, f"This recurrence misses the matrix cores: {why}."
        moved = sum(map(ir.bytes_of, stage.reads | stage.writes))
        is_heavy = bool(stage.stores) and stage.iterations >= max(
            _HEAVY_TERMS, _TERMS_A_BYTE * moved
        )
        if is_heavy and _is_product(program, stage):
            yield stage, f"This product misses the matrix cores: {_why_no_cores(program, stage)}."


def _why_no_cores(program: Program, stage: Stage) -> str:
    contraction = contraction_for(program, stage, Reach.PRODUCTS)
    if contraction is None:
        return "its term is no product of two matrices. Compute each factor in a stage of its own"
    if min(contraction.shape[:2]) == 1:
        return (
            "both factors depend on the same axes of the result, so neither is reused. Pick a "
            "group of weights by a quotient, as in W[i // 128], or by an axis of its own"
        )
    types = sorted({contraction.a.dtype, contraction.b.dtype})
    if max(map(dtypes.size, types)) <= 2:
        return f"the schedule has no instruction for {' by '.join(types)} in {contraction.dtype}"
    allowed = ", or pass tf32=True" * ("float32" in types)
    return f"its factors are {' and '.join(types)}. Round them to 16 bits or fewer{allowed}"


def _is_product(program: Program, stage: Stage) -> bool:
    factors = ir.operands(term, tirx.Mul) if (term := summed_term(stage)) is not None else []
    return program.contraction(stage) is not None or sum(bool(ir.loads(x)) for x in factors) > 2
