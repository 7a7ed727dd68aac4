"""All that is needed of a region once it has been fused, which a later process finds on disk."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import fx
from tvm import tirx

from autosched.hardware import Hardware
from autosched.intrinsics.catalog import select
from autosched.lowering.cache import from_cache, to_cache
from autosched.tir import symbolic
from autosched.torch.describing import Names, launch_names
from autosched.torch.division import Region
from autosched.torch.nodes import numbers_of
from autosched.torch.precision import launch_may_use_tf32, tf32_switches
from autosched.torch.runner import Runner
from autosched.torch.running import RegionCall
from autosched.torch.taking import Operators


class PlannedLaunch(NamedTuple):
    func: tirx.PrimFunc
    """One object for all that are equal."""
    may_use_tf32: bool
    words: tuple[Names, Names, Names]
    operators: list[int]
    """Their places among the region's nodes."""


class PlannedRegion(NamedTuple):
    runner: Runner
    launches: list[PlannedLaunch]
    written: list[int]
    """The places of the inputs that its kernels write."""
    conditions: tuple[symbolic.Size, ...]
    """What it has assumed of the sizes."""


def planned(
    region: Region,
    weights: Collection[fx.Node],
    operators: Operators,
    names: Mapping[fx.Node, str],
    hardware: Hardware,
    on_missing: Callable[[], object],
    atomics: bool,
) -> PlannedRegion:
    """`on_missing` is called before it is fused anew."""
    sizes = [(name, *each[1:]) for name, each in symbolic.model_sizes().items()]
    setting = torch.__version__, tf32_switches(), [each.name for each in select(None)], sizes
    key = [hardware, repr([setting, atomics, _spelt_out(region, weights, operators, names)])]
    if (found := from_cache(key)) is not None:
        for condition in found.conditions:
            symbolic.require(condition >= 0, "its plan is for other sizes")
        return found
    on_missing()
    call = RegionCall(region, weights, operators, atomics)
    made = _planned(region, call, names)
    if not call.folds_inputs:
        to_cache(key, made)
    return made


def _planned(region: Region, call: RegionCall, names: Mapping[fx.Node, str]) -> PlannedRegion:
    places, distinct = {node: n for n, node in enumerate(region.nodes)}, dict[Any, Any]()
    launches = []
    for launch, words in zip(call.plan.launches, launch_names(call, names), strict=True):
        func = call.function_of(launch)
        func = distinct.setdefault(tvm_ffi.StructuralKey(func), func)
        own = [places[node] for node in call.operators_of(launch)]
        launches.append(PlannedLaunch(func, launch_may_use_tf32(call, launch), words, own))
    olds = filter(None, map(call.input_for, call.plan.in_place.values()))
    conditions = domain.coverage().conditions if (domain := symbolic.active()) else ()
    return PlannedRegion(call.runner, launches, list(map(region.inputs.index, olds)), conditions)


def _spelt_out(
    region: Region, weights: Collection[fx.Node], operators: Operators, names: Mapping[fx.Node, str]
) -> list[Any]:
    def layout(example: torch.Tensor) -> Any:
        return example.dtype, example.device, numbers_of(example)

    return [
        [(x, names.get(x), x in weights, layout(x.meta["val"])) for x in region.inputs],
        [(x, x.args, x.kwargs, operators.spelling_of(x)) for x in region.nodes],
        [(x, layout(region.example_of(x))) for x in region.outputs],
        region.replaced,
    ]
