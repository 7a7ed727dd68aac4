"""From a region's operators to its launches, and to what runs those."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from tvm import relax, tirx

from autosched.analysis.constants import with_constant_positions
from autosched.analysis.sizes import sizes_of
from autosched.graph import Launch, Node
from autosched.hardware import describe
from autosched.relax.regions import plan_region
from autosched.runtime.kernel import Kernel
from autosched.runtime.openmp import on_openmp
from autosched.runtime.prepared import kernel_of
from autosched.torch.division import Region
from autosched.torch.guarded import closed_on_failure
from autosched.torch.nodes import memory_order
from autosched.torch.placement import Placement
from autosched.torch.runner import Runner
from autosched.torch.slices import as_put, assignments
from autosched.torch.taking import Operators, bindings_of
from autosched.torch.weights import Constants, FoldedWeights


def on_pytorchs_threads(kernel: Kernel) -> Kernel:
    binary = kernel._binary
    return kernel if binary.hardware.is_gpu else kernel_of(on_openmp(binary), kernel.tuned)


class RegionCall:
    """Tensors come and go in the order in which they lie in memory, such as channels last."""

    def __init__(
        self,
        region: Region,
        weights: Collection[fx.Node],
        operators: Operators,
        atomics: bool = False,
    ) -> None:
        """What comes of the `weights` alone is worked out ahead of time."""
        self.__name__ = "autosched_region"
        examples = list(map(region.example_of, region.outputs))
        self.device = examples[0].device
        placements = [Placement(node.meta["val"]) for node in region.inputs]
        params = [each.new_variable() for each in placements]
        self._region, legalizer = region, operators.legalizer
        self._owners, bindings, wanted = _imported(region, operators, placements, params)
        fixed = [var for var, node in zip(params, region.inputs, strict=True) if node in weights]
        replaced = {
            region.outputs.index(new): params[region.inputs.index(given)]
            for new, given in region.replaced.items()
        }
        hardware, checks = describe(str(self.device)), operators.importer.checks or ()
        self.plan = plan_region(
            bindings, wanted, legalizer, hardware, fixed, True, replaced, checks, atomics
        )
        self._places = {var: n for n, var in enumerate(params)}
        read = [x.node for launch in self.plan.launches for x in launch.inputs]
        origins = {
            x: x.origin for x in (*read, *self.plan.in_place.values()) if x.origin is not None
        }
        given = {x: self._places[var] for x, var in origins.items() if var in self._places}
        constants = [node for node in origins if node not in given]
        packable = {x.inputs[n].node for x in self.plan.launches for n in self._packable(x)}
        frozen = {x: given.pop(x) for x in list(given) if x in packable}
        held = [*constants, *frozen, *self.plan.folded]
        folded = FoldedWeights(self.plan, held, self.device, self._places, placements)
        self.folds_inputs = bool(folded.weights)
        unchanging = folded if self.folds_inputs else Constants(self.plan, held, self.device)
        self.runner = Runner(self.plan, placements, given, held, unchanging, examples)

    @property
    def kernels(self) -> Sequence[Kernel]:
        """One for each of the plan's launches, to be set before the first call."""
        return self.runner.launcher.kernels

    @kernels.setter
    def kernels(self, kernels: Sequence[Kernel]) -> None:
        self.runner.launcher.kernels = kernels

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        return self.runner(*given)

    def function_of(self, launch: Launch) -> tirx.PrimFunc:
        return with_constant_positions(launch.func, self._packable(launch))

    def _packable(self, launch: Launch) -> list[int]:
        """The frozen factors of its products, which a CPU reads faster as panels."""
        if self.device.type != "cpu" or sizes_of(launch.func):
            return []
        factors = {x for node in launch.nodes if node.is_product for x in node.sources.values()}
        nodes = (view.node for view in launch.inputs)
        return [n for n, node in enumerate(nodes) if node.is_fixed and node in factors]

    def operators_of(self, launch: Launch) -> list[fx.Node]:
        """The region's own, if it only copies."""
        return self.makers_of(launch.nodes) or self._region.nodes

    def makers_of(self, nodes: Sequence[Node]) -> list[fx.Node]:
        found = (self._owners.get(maker) for node in nodes for maker in node.makers)
        return [node for node in dict.fromkeys(found) if node is not None]

    def input_for(self, node: Node) -> fx.Node | None:
        place = None if node.origin is None else self._places.get(node.origin)
        return None if place is None else self._region.inputs[place]


def _imported(
    region: Region, operators: Operators, placements: Sequence[Placement], params: list[Any]
) -> tuple[dict[Any, fx.Node], list[Any], list[Any]]:
    """The node that each variable is for, the bindings, and the variable of each output."""
    importer, ends, among = operators.importer, {}, set(region.nodes)
    importer.block_builder, importer.env = (builder := relax.BlockBuilder()), {}
    importer.checks = []
    puts = {node for pair in region.replaced.items() for node in assignments(*pair)}

    def lying(node: fx.Node) -> Any:
        order = memory_order(region.example_of(node))
        return builder.emit(relax.op.permute_dims(importer.env[node], order))

    with closed_on_failure(importer), builder.function("main", params):
        for node, placement, param in zip(region.inputs, placements, params, strict=True):
            importer.env[node] = placement.value(importer, param)
        for node in region.nodes:
            value = as_put(importer, node, among) if node in puts else operators.convert(node)
            importer.env[node], ends[builder.emit(relax.Tuple([]))] = value, node
        wanted = list(map(lying, region.outputs))
        builder.emit_func_output(wanted)
    owners, bindings, waiting = dict[Any, fx.Node](), [], list[Any]()
    for binding in bindings_of(builder):
        if binding.var in ends:
            owners |= dict.fromkeys(waiting, ends[binding.var])
            waiting = []
        else:
            bindings.append(binding)
            waiting.append(binding.var)
    return owners, bindings, wanted
