"""Dividing a program into the stages that may share a kernel."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from autosched.analysis import Contraction, Program, Stage
from autosched.analysis.chain import MOST_FIRSTS, NO_CHAIN, Chain, find_chain
from autosched.analysis.crossing import Crossing, find_crossings, may_cross, shares_matrix
from autosched.analysis.followers import find_followers
from autosched.analysis.fusion import Fusion, Reach, contraction_for, grow_fusion
from autosched.analysis.independence import find_independence, outer_loops
from autosched.analysis.indexed import IndexedGroup, find_indexed
from autosched.analysis.merging import merge_all
from autosched.analysis.sweep import Sweep
from autosched.analysis.sweep_growth import grow
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.chaining import fitting_pairs
from autosched.rules.draft import StageContext
from autosched.rules.in_order import carrying_stages
from autosched.rules.tile_choices import widest_strip
from autosched.rules.tiling import is_worth_tiling
from autosched.steps.replay import turned_handle
from autosched.tir import ir
from autosched.tir.relaxations import Relaxations

_FEW_KEYS = 8


class Policy(NamedTuple):
    """Which of the fusions that analysis finds are taken."""

    reach: Reach
    takes_chain: Callable[[Chain], bool] | None
    takes_segments: bool
    """And reductions down a sweep's rows."""
    widest: Callable[[Contraction], int] = lambda _: 0
    """The most columns that a reduction in a product's kernel can span."""
    unfused: Collection[Stage] = ()
    """Those that no product takes in."""
    takes_indexed: bool = False
    """Scatters and sorts."""
    encoded: Callable[[Stage], Contraction | None] = lambda _: None
    """A stage as a product that an instruction decodes."""
    takes_merged: Callable[[Chain], bool] | None = None
    """A chain with partners."""


class KernelStages(NamedTuple):
    stages: list[Stage]
    fusion: Fusion | None = None
    chain: Chain | None = None
    indexed: IndexedGroup | None = None
    crossings: tuple[Crossing, ...] = ()


def find_kernels(program: Program, stages: Sequence[Stage], policy: Policy) -> list[KernelStages]:
    """Chains claim their stages first, and then products, so that no sweep takes one of theirs."""
    free, kernels = set(stages), list[KernelStages]()

    def claim(kernel: KernelStages) -> None:
        kernels.append(kernel)
        free.difference_update(kernel.stages)

    def claim_products(may_share: bool) -> set[Stage]:
        """A matrix times a vector may rather join a sweep that reads the matrix anyway. If it
        `may_share`, those are left, and returned."""
        left = set()
        for stage in (each for each in stages if each in free):
            contraction = policy.encoded(stage) or contraction_for(program, stage, policy.reach)
            if contraction is None or not is_worth_tiling(contraction):
                continue
            if may_share and min(contraction.shape[:2]) == 1 and shares_matrix(program, stage):
                left.add(stage)
                continue
            widest = policy.widest(contraction) if policy.reach == Reach.REDUCTIONS else 0
            allowed = free.difference(policy.unfused)
            fusion = grow_fusion(program, stage, contraction, allowed, policy.reach, widest)
            claim(KernelStages(list(fusion.group.members), fusion))
        return left

    chains = list(_chains(program, stages, policy.takes_chain)) if policy.takes_chain else []
    for chain in merge_all(program, chains, policy.takes_merged) if policy.takes_merged else chains:
        claim(KernelStages(list(chain.stages), chain=chain))
    for stage in (each for each in stages if each in free and program.recurrence(each)):
        claim(KernelStages([stage, *find_followers(program, stage, free)]))
    vectors = claim_products(may_share=policy.takes_segments)
    for stage in (each for each in stages if each in free and policy.takes_segments):
        for sweep in grow(program, stage, free, True)[-1:] if may_cross(program, stage) else ():
            if crossings := tuple(find_crossings(program, sweep, free)):
                members = [x.stage for x in sweep.members]
                others = (x for each in crossings for x in each.stages)
                claim(KernelStages([*members, *others], crossings=crossings))
    for stage in (each for each in stages if each in free and vectors & free):
        for sweep in grow(program, stage, free, True)[-1:]:
            wide = {x.stage for x in sweep.members if sweep.is_wide(x)}
            if len(wide) > 1 and wide & vectors:
                claim(KernelStages([x.stage for x in sweep.members]))
    if vectors & free:
        claim_products(may_share=False)
    for stage in (each for each in stages if each in free and policy.takes_indexed):
        if indexed := find_indexed(program, stage, free):
            claim(KernelStages(indexed.stages, indexed=indexed))
    for stage in (each for each in stages if each in free):
        sweeps = grow(program, stage, free, policy.takes_segments)
        claim(KernelStages([member.stage for member in sweeps[-1].members] if sweeps else [stage]))
    return sorted(kernels, key=lambda kernel: program.position[kernel.stages[0]])


def _chains(
    program: Program, stages: Sequence[Stage], is_taken: Callable[[Chain], bool]
) -> Iterator[Chain]:
    """Of two that share a product, the one that keeps more out of memory gets it."""
    free = set(stages)

    def ending_in(second: Stage) -> Chain | None:
        most = MOST_FIRSTS if second in free else 0
        while most and (chain := find_chain(program, second, free, most)) != NO_CHAIN:
            if isinstance(chain, Chain) and is_taken(chain):
                return chain
            most = (len(chain.firsts) if isinstance(chain, Chain) else most) - 1
        return None

    for chain in sorted(filter(None, map(ending_in, stages)), key=lambda each: -each.scores):
        if left := chain if free.issuperset(chain.stages) else ending_in(chain.second):
            free.difference_update(left.stages)
            yield left


def divide(
    program: Program,
    handles: dict[str, str],
    hardware: Hardware,
    intrinsics: tuple[Intrinsic, ...],
    reach: Reach,
    apart: bool = False,
    encoded: Mapping[str, Contraction] | None = None,
    merges: Relaxations | None = None,
) -> list[list[StageContext]]:
    """Each list has a stage and those that may be fused with it, in order. No draft absorbs a
    stage of another list. With `apart`, the chains that may be are left as two products.
    The `encoded` products are by their stages' names. With `merges`, chains share kernels as far as
    those relaxations let them."""
    intrinsics = tuple(each for each in intrinsics if each.requires <= hardware.features)

    def takes_chain(chain: Chain) -> bool:
        return not (apart and may_be_apart(chain, hardware)) and bool(
            fitting_pairs(chain, hardware, intrinsics)
        )

    def takes_merged(chain: Chain) -> bool:
        has_atomics = merges is not None and merges.nondeterministic
        return (has_atomics or not chain.crossing) and takes_chain(chain)

    policy = Policy(
        reach,
        takes_chain,
        hardware.is_gpu,
        lambda contraction: widest_strip(contraction, intrinsics, hardware),
        [x for x in program.stages if handles.get(x.name, "").endswith(turned_handle(""))],
        takes_indexed=hardware.kind == "cuda",
        encoded=lambda stage: (encoded or {}).get(stage.name),
        takes_merged=None if merges is None else takes_merged,
    )

    def contexts(kernel: KernelStages) -> Iterator[StageContext]:
        if kernel.indexed:
            first, *others = contexts(KernelStages(kernel.stages))
            yield from (replace(first, indexed=kernel.indexed), *others)
            return
        if kernel.crossings:
            apart = [each.stages for each in kernel.crossings]
            along = kernel.stages[: -sum(map(len, apart))]
            first, *others = (x for each in (along, *apart) for x in contexts(KernelStages(each)))
            yield from (replace(first, crossings=kernel.crossings), *others)
            return
        if kernel.chain:
            # The other contexts are for lists of rules that leave chains unfused.
            unchained = Policy(Reach.MAPS, None, hardware.is_gpu)
            first, *others = (
                x for y in find_kernels(program, kernel.stages, unchained) for x in contexts(y)
            )
            yield from (replace(first, chain=kernel.chain), *others)
            return
        for n, stage in enumerate(kernel.stages):
            sweeps = tuple(_unbroken(program, kernel.stages[n:], hardware.is_gpu))
            fusion = None if n else kernel.fusion
            context = StageContext(program, stage, handles, fusion, sweeps, hardware, intrinsics)
            is_followed = not n and program.recurrence(stage)
            yield replace(context, followers=tuple(kernel.stages[1:])) if is_followed else context

    named = [stage for stage in program.stages if stage.name in handles]
    return [list(contexts(kernel)) for kernel in find_kernels(program, named, policy)]


def may_be_apart(chain: Chain, hardware: Hardware) -> bool:
    """A CPU's matrix instructions, such as AMX, serve only products that are apart."""
    return not hardware.is_gpu or saves_little(chain)


def saves_little(chain: Chain) -> bool:
    """As two layers of a perceptron do. Apart, each product has more tiles to choose from."""
    widths = chain.depth + chain.column.extent
    is_plain = not chain.online.shift and len(chain.online.sums) == 1 and chain.batch.extent == 1
    return is_plain and chain.key.extent <= _FEW_KEYS * widths


def _unbroken(program: Program, stages: list[Stage], segments: bool) -> list[Sweep]:
    """The sweeps over the first few of these, so that what any leaves is the rest of the list."""
    sweeps = grow(program, stages[0], stages[1:], segments)
    return [x for x in sweeps if [member.stage for member in x.members] == stages[: len(x.members)]]


def serial_blocks(
    program: Program, hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> dict[str, str]:
    """The nests with loops that no rule may share among threads, by their first block, and why."""
    carrying = carrying_stages(program, hardware, intrinsics)
    reasons = {stage.name: why for stage, why in carrying.items() if why}
    on_threads = tirx.ForKind.THREAD_BINDING if hardware.is_gpu else tirx.ForKind.PARALLEL
    for number, (stage, nest) in enumerate(zip(program.stages, program.nests, strict=True)):
        sweep = Sweep.of(stage) if stage.reduces else None
        repeats = [x for x in ir.find(nest, tirx.For) if not ir.is_constant(x.extent, 1)]
        is_empty = any(ir.is_constant(loop.extent, 0) for loop in outer_loops(nest))
        if (
            (sweep and sweep.members[0].fold)
            or is_empty
            or stage in carrying
            or not (repeats or ir.find(nest, tirx.While))
        ):
            continue
        if hardware.kind == "cuda" and find_indexed(program, stage, ()):
            continue
        loops, obstacle = find_independence(nest)
        if not stage.name:
            reasons[f"nest {number}"] = "it has no block (T.sblock) to schedule"
        elif not loops and all(loop.kind != on_threads for loop in repeats):
            reasons[stage.name] = obstacle
    return reasons
