"""Whole graphs on disk, so that a later process has only Dynamo's tracing left to do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import MutationType, OutputType

from autosched.hardware import describe
from autosched.intrinsics.catalog import for_a_key, select
from autosched.logs.files import as_path, state_of
from autosched.lowering.cache import from_cache, to_cache
from autosched.relax.kernels import warn_of_untuned
from autosched.torch.comparing import Faster
from autosched.torch.listing import GraphReport, reported
from autosched.torch.options import Options
from autosched.torch.precision import tf32_switches

_VERSIONED = {"torch", "_operator", "builtins", "math"}
"""Packages whose functions do what their names say, given the versions in a key."""
_PLAIN = torch.Tensor, torch.nn.Parameter


class _Entry(NamedTuple):
    source: str
    """Of the `forward` that FX generates."""
    regions: dict[str, Faster]
    """By their names there."""
    report: GraphReport
    written: list[int]
    device: str

    def loaded(self) -> Callable[..., Any]:
        scope = fx.Graph().python_code("self").globals | self.regions
        exec(self.source, scope)
        forward = scope["forward"]

        def call(*inputs: Any) -> Any:
            if self.written:
                torch.autograd.graph.increment_version([inputs[n] for n in self.written])
            return reported(forward(None, *inputs), self.report)

        return call


class StoredGraph:
    """Only one of fixed sizes, of PyTorch's own operators, and without gradients. AOTAutograd puts
    nothing around such a graph, so that it can be called as it is."""

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], options: Options, labels: Any
    ) -> None:
        """`labels` are the names and the graph break that its report shows."""
        self._options, self._facts = options, list[Any]()
        self._written: list[int] | None = None
        if options.frozen or options.resumes or options.watch or not _is_plain(module, examples):
            return
        self._inputs = len(examples)
        self._shares_memory = len({x.untyped_storage()._cdata for x in examples}) < len(examples)
        self._hardware = {x: describe(x) for x in sorted({str(x.device) for x in examples})}
        layouts = [(type(x), x.dtype, x.device, x.shape, x.stride()) for x in examples]
        others = [(each.storage_offset(), each.requires_grad) for each in examples]
        self._facts = [
            *self._hardware.values(),
            repr([module.code, layouts, others, self._shares_memory, labels, _switches(examples)]),
            replace(options, log=str(as_path(options.log)), intrinsics=None),
            for_a_key(select(options.intrinsics)),
        ]

    def load(self) -> Callable[..., Any] | None:
        if not self._facts or (found := from_cache(self._key())) is None:
            return None
        entry: _Entry = found
        kernels = [each for _, launches in entry.report.regions for each in launches]
        hardware = self._hardware[entry.device]
        warn_of_untuned(self._options.log, hardware, {x.name: x.tuned for x in kernels})
        return entry.loaded()

    def learn_from(self, traced: Any) -> None:
        """AOTAutograd's metadata tells which inputs are written, and whether it needs a wrapper."""
        kinds = [each.mutation_type for each in traced.input_info]
        written = [n for n, kind in enumerate(kinds) if kind is not MutationType.NOT_MUTATED]
        is_bare = (
            MutationType.MUTATED_OUT_GRAPH not in kinds
            and all(each.output_type is OutputType.non_alias for each in traced.output_info)
            and not (traced.tokens or traced.is_rng_op_functionalized)
            and traced.grad_enabled_mutation is None
        )
        if self._facts and is_bare and len(kinds) == self._inputs:
            self._written = None if written and self._shares_memory else written

    def store(self, compiled: fx.GraphModule, report: GraphReport, device: str) -> None:
        """Once it has run, and all that it had to measure is in the log."""
        if self._written is None or compiled.graph.find_nodes(op="get_attr"):
            return
        code, usual = (x.python_code("self") for x in (compiled.graph, fx.Graph()))
        regions = {name: x for name, x in code.globals.items() if name not in usual.globals}
        is_ours = all(isinstance(each, Faster) and each.is_ours for each in regions.values())
        if regions and is_ours and device in self._hardware:
            to_cache(self._key(), _Entry(code.src, regions, report, self._written, device))

    def _key(self) -> list[Any]:
        return [*self._facts, state_of(self._options.log)]


def _is_plain(module: fx.GraphModule, examples: Sequence[Any]) -> bool:
    are_dense = all(type(x) in _PLAIN and x.layout == torch.strided for x in examples)
    if not are_dense or any(x.is_conj() or x.is_neg() or x.is_nested for x in examples):
        return False
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in examples)
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    is_known = all(x.device.type in ("cpu", "cuda") for x in examples)
    if learns or is_transformed or torch._C._is_any_autocast_enabled() or not is_known:
        return False
    return all(map(_is_pytorchs, module.graph.nodes))


def _is_pytorchs(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    return str(getattr(node.target, "__module__", "")).partition(".")[0] in _VERSIONED


def _switches(examples: Sequence[torch.Tensor]) -> list[Any]:
    """All that Dynamo watches, and those that choose among PyTorch's operators."""
    cuda, on_gpu = torch.backends.cuda, any(each.is_cuda for each in examples)
    return [
        torch.__version__,
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        tf32_switches(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        [getattr(cuda, f"{x}_sdp_enabled")() for x in ("flash", "mem_efficient", "math", "cudnn")],
        on_gpu and torch.cuda.current_device(),
    ]
