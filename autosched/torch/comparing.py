"""Running a region as our kernels or as PyTorch's own operators, whichever is faster."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from autosched.logs import Device
from autosched.logs.comparisons import Comparison, add_comparison, comparison_key, logged_comparison
from autosched.torch.division import Region
from autosched.torch.nodes import copy_into, name_of
from autosched.torch.options import Options
from autosched.torch.precision import is_deterministic, may_use_tf32
from autosched.torch.sizes import computing_sizes
from autosched.torch.timing import time_side_by_side


class Faster:
    """If the log has no comparison and the options measure, its first call makes one."""

    def __init__(
        self,
        region: Region,
        ours: Callable[..., Any],
        schedules: Sequence[str],
        device: Device,
        options: Options,
    ) -> None:
        """`schedules` tells the kernels' from any others, so that new ones are compared anew."""
        self.__name__ = "autosched_region"
        self._region, self._ours, self._device, self._log = region, ours, device, options.log
        self._run = ours
        self.times: Comparison | None = None
        has_tf32 = may_use_tf32(region.nodes)
        varies = device.kind != "cpu" and not is_deterministic(None)
        promises_less = (has_tf32 and options.tf32 is False) or (varies and options.deterministic)
        if promises_less or not options.compare:
            return
        threads = torch.get_num_threads() if device.kind == "cpu" else 0
        facts = [*_described(region), *schedules, has_tf32, varies, threads]
        self._key = comparison_key(facts, device)
        if times := logged_comparison(self._log, self._key):
            self._choose(times)
        elif options.measures:
            self._run = self._compare

    def __call__(self, *given: Any) -> Any:
        return self._run(*given)

    @property
    def is_ours(self) -> bool:
        """Whether our kernels run it from now on."""
        return self._run is self._ours

    def __getstate__(self) -> dict[str, Any]:
        """Of one that `is_ours`, and so needs its operators no longer."""
        return vars(self) | {"_region": None}

    def _compare(self, *given: Any) -> Any:
        if times := logged_comparison(self._log, self._key):  # An equal region has just made it.
            self._choose(times)
            return self._run(*given)
        place = self._region.outputs[0].meta["val"].device
        if place.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._ours(*given)
        changed = [self._region.inputs.index(node) for node in self._region.replaced.values()]
        copies = [each.clone() if n in changed else each for n, each in enumerate(given)]
        calls = [partial(each, *copies) for each in (self._ours, _as_written(self._region))]
        ours, theirs = time_side_by_side(
            calls, place, lambda: [copies[n].copy_(given[n]) for n in changed]
        )
        if ours == math.inf:
            return self._ours(*given)
        self._choose(times := Comparison(ours, theirs if theirs < math.inf else None))
        names = dict.fromkeys(name_of(node).partition(".")[0] for node in self._region.nodes)
        add_comparison(self._log, self._key, f"comparison({', '.join(names)})", self._device, times)
        return self._run(*given)

    def _choose(self, times: Comparison) -> None:
        self.times = times
        self._run = _as_written(self._region) if times.pytorch_wins else self._ours


def _as_written(region: Region) -> Callable[..., Any]:
    graph = fx.Graph()
    made = {node: graph.placeholder(f"given_{n}") for n, node in enumerate(region.inputs)}
    for node in region.nodes:
        made[node] = copy_into(graph, node, made.__getitem__)
    for new, old in region.replaced.items():
        made[new] = graph.call_method("copy_", (made[old], made[new]))
    graph.output([made[node] for node in region.outputs])
    return fx.GraphModule({}, computing_sizes(graph, region.sizes)).forward


def _described(region: Region) -> list[str]:
    examples = (node.meta["val"] for node in region.inputs)
    layouts = [
        f"{x.dtype}{list(x.shape)}{list(x.stride())}" if isinstance(x, torch.Tensor) else str(x)
        for x in examples
    ]
    return [*layouts, *map(name_of, region.nodes)]
