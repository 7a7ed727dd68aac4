"""The backend for `torch.compile`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

from autosched.errors import ArgumentError
from autosched.garbage import without_collection
from autosched.measure.apart import is_worth_workers, tree_started_early
from autosched.torch.describing import break_in, input_names
from autosched.torch.graphs import CompiledGraph
from autosched.torch.listing import reported
from autosched.torch.options import Options, read_options
from autosched.torch.partitioning import partition
from autosched.torch.pieces import traced_whole
from autosched.torch.stored import StoredGraph
from autosched.torch.training import TrainingStep

_NODES_PER_KERNEL = 30
"""A guess at a graph's distinct kernels, before it has been divided."""


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """With the option `time_limit`, the kernels that `log` lacks are first tuned for so long.
    `frozen` promises that the weights never change, so that they can be folded."""
    if mode:
        raise ArgumentError(f"The backend takes options, such as time_limit, not mode={mode!r}.")
    return compile_graph(read_options(options or {}), module, examples)


def compile_graph(
    options: Options, module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    graphs: list[CompiledGraph] = []
    names, broken_by = input_names(module, options.arguments), break_in(module)
    stored = StoredGraph(module, examples, options, (names, broken_by))
    with without_collection():
        if (loaded := stored.load()) is not None:
            return loaded
    early = ExitStack()
    if is_worth_workers(len(module.graph.nodes) // _NODES_PER_KERNEL) and not options.measures:
        early.enter_context(tree_started_early())
    step = TrainingStep(module, options, names, broken_by)

    def for_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        facts = TracingContext.get().fw_metadata
        weights = {n for n in facts.static_input_indices if not facts.input_info[n].mutates_data}
        stored.learn_from(facts)
        graphs.append(CompiledGraph(graph, weights, options, names, broken_by))
        return make_boxed_func(graphs[-1])

    with traced_whole(), without_collection():
        compiled = aot_autograd(
            inference_compiler=for_inference,
            fw_compiler=step.compile_forward,
            bw_compiler=step.compile_backward,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, examples)
    if step.is_traced:
        compiled = partial(step, compiled)
    run: Callable[..., Any]

    def first_call(*inputs: Any) -> Any:
        nonlocal run
        with early:
            results = compiled(*inputs)
        run = compiled
        if graphs and graphs[0].settled:
            stored.store(*graphs[0].settled)
        return results

    run = first_call

    def call(*inputs: Any) -> Any:
        if graphs and (idle := graphs[0].idle):
            # As the user wrote it, a graph updates in place and keeps PyTorch's fused operators.
            return reported(module.forward(*inputs), idle)
        return run(*inputs)

    return call
