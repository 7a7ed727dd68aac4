"""Running a region's kernels on PyTorch's tensors, in PyTorch's memory and on its stream."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary
from tvm import relax, tirx

from autosched.analysis.constants import with_constant_positions
from autosched.graph import Launch, Node
from autosched.hardware import describe
from autosched.relax.regions import plan_region
from autosched.runtime.kernel import Kernel
from autosched.runtime.openmp import on_openmp
from autosched.runtime.prepared import PreparedKernel, kernel_of
from autosched.tir import dtypes
from autosched.torch.division import Region
from autosched.torch.guarded import closed_on_failure
from autosched.torch.nodes import dtype_name, memory_order
from autosched.torch.placement import Placement, prepared
from autosched.torch.scratch import Scratch
from autosched.torch.slices import as_put, assignments
from autosched.torch.taking import Operators, bindings_of


def on_pytorchs_threads(kernel: Kernel) -> Kernel:
    binary = kernel._binary
    return kernel if binary.hardware.is_gpu else kernel_of(on_openmp(binary), kernel.tuned)


class RegionCall:
    """Tensors come and go in the order in which they lie in memory, such as channels last."""

    def __init__(self, region: Region, weights: Collection[fx.Node], operators: Operators) -> None:
        """What comes of the `weights` alone is worked out ahead of time."""
        self.__name__ = "autosched_region"
        examples = list(map(region.example_of, region.outputs))
        self.device = examples[0].device
        self._placements = [Placement(node.meta["val"]) for node in region.inputs]
        params = [each.variable for each in self._placements]
        self._region, legalizer = region, operators.legalizer
        self._owners, bindings, wanted = _imported(region, operators, self._placements)
        fixed = [var for var, node in zip(params, region.inputs, strict=True) if node in weights]
        replaced = {
            region.outputs.index(new): params[region.inputs.index(given)]
            for new, given in region.replaced.items()
        }
        hardware, checks = describe(str(self.device)), operators.importer.checks or ()
        self.plan = plan_region(
            bindings, wanted, legalizer, hardware, fixed, True, replaced, checks
        )
        self.kernels: Sequence[Kernel] = ()
        """One for each of the plan's launches, to be set before the first call."""
        self._scratch = Scratch(self.plan, self.device)
        self._places = {var: n for n, var in enumerate(params)}
        self._layouts = [(each.shape, each.stride()) for each in examples]
        self._last_uses = {
            x.node: n for n, each in enumerate(self.plan.launches) for x in each.inputs
        }
        kept = *(view.node for view in self.plan.outputs), *self.plan.in_place.values()
        self._last_uses |= dict.fromkeys(kept, -1)
        origins = {x: x.origin for x in self._last_uses if x.origin is not None}
        self._given = {x: self._places[var] for x, var in origins.items() if var in self._places}
        self._constants = [node for node in origins if node not in self._given]
        packable = {x.inputs[n].node for x in self.plan.launches for n in self._packable(x)}
        self._frozen = {x: self._given.pop(x) for x in list(self._given) if x in packable}
        self._weights = [self._places[x] for x in self.plan.fold_origins if x in self._places]
        self._weights += self._frozen.values()
        self._folded = WeakIdKeyDictionary()
        """By the first weight, since equal modules share one graph."""

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        fixed, packed = self._fixed(tensors)
        held = fixed | {x: self._placements[n].memory(tensors[n]) for x, n in self._given.items()}
        in_place, faults = self.plan.in_place, self.plan.faults
        for n, (launch, kernel) in enumerate(zip(self.plan.launches, self.kernels, strict=True)):
            for node, shape in launch.outputs:
                old = in_place.get(node)
                held[node] = held[old] if old else self._scratch.tensor(node, shape)
            given = tuple(
                held[node].view(shape) for node, shape in (*launch.inputs, *launch.outputs)
            )
            if isinstance(kernel, PreparedKernel):
                kernel._call_keeping(packed, given, n)
            else:
                kernel(*given)
            for node, _ in launch.outputs:
                if node in faults:
                    _require(held[node], faults[node])
            for node, _ in launch.inputs:
                if self._last_uses[node] == n:
                    held.pop(node, None)
        pairs = zip(self.plan.outputs, self._layouts, strict=False)
        return [held[view.node].as_strided(*layout) for view, layout in pairs]

    def function_of(self, launch: Launch) -> tirx.PrimFunc:
        return with_constant_positions(launch.func, self._packable(launch))

    def _packable(self, launch: Launch) -> list[int]:
        """The frozen factors of its products, which a CPU reads faster as panels."""
        factors = {x for node in launch.nodes if node.is_product for x in node.sources.values()}
        nodes = (view.node for view in launch.inputs if self.device.type == "cpu")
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

    def _fixed(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[dict[Node, torch.Tensor], dict[Any, Any]]:
        """Folded once, and again if PyTorch has counted a change to a weight after all. Also what
        each launch has packed of them."""
        weights = [tensors[n] for n in self._weights]
        state = [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights]
        key = weights[0] if weights else self.plan

        def array(origin: Any) -> Any:
            if (n := self._places.get(origin)) is None:
                return origin.value.numpy()
            return _as_array(self._placements[n].memory(tensors[n]))

        if self._folded.get(key, [None])[0] != state:
            arrays = self.plan.fold(array) | {x: array(x.origin) for x in self._constants}
            held = {x: _as_tensor(y, self.device) for x, y in arrays.items()}
            for node, n in self._frozen.items():
                held[node] = self._placements[n].memory(tensors[n].detach())
            self._folded[key] = state, held, {}
        _, held, packed = self._folded[key]
        return held, packed


def _require(flag: torch.Tensor, faults: Sequence[str]) -> None:
    """A GPU reports it as it does PyTorch's own bad indices, without making the host wait."""
    message = f"In autosched's kernels, {', or '.join(faults)}."
    if flag.is_cuda:
        torch._assert_async(flag, message)
    elif not flag.item():
        raise (IndexError if "index" in message else RuntimeError)(message)


def _imported(
    region: Region, operators: Operators, placements: Sequence[Placement]
) -> tuple[dict[Any, fx.Node], list[Any], list[Any]]:
    """The node that each variable is for, the bindings, and the variable of each output."""
    importer, ends, among = operators.importer, {}, set(region.nodes)
    importer.block_builder, importer.env = (builder := relax.BlockBuilder()), {}
    importer.checks = []
    puts = {node for pair in region.replaced.items() for node in assignments(*pair)}

    def lying(node: fx.Node) -> Any:
        order = memory_order(region.example_of(node))
        return builder.emit(relax.op.permute_dims(importer.env[node], order))

    with closed_on_failure(importer), builder.function("main", [x.variable for x in placements]):
        for node, placement in zip(region.inputs, placements, strict=True):
            importer.env[node] = placement.value(importer)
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


def _as_array(tensor: torch.Tensor) -> Any:
    """By way of bytes, as NumPy has no bfloat16 of its own."""
    raw = tensor.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy()
    return raw.view(dtypes.as_numpy(dtype_name(tensor.dtype)))


def _as_tensor(array: Any, device: torch.device) -> torch.Tensor:
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return prepared(raw.view(getattr(torch, array.dtype.name)).to(device))
