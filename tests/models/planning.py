"""A PyTorch function as the backend plans it for an H100, run as plain loops on the CPU."""

from contextlib import suppress
from unittest import mock

import torch
import tvm
from torch import fx
from torch._functorch.aot_autograd import aot_function, make_boxed_func

from autosched.hardware import describe
from autosched.torch import running
from autosched.torch.division import Division
from autosched.torch.nodes import name_of
from autosched.torch.pieces import traced_whole
from autosched.torch.positions import spell_out_positions
from autosched.torch.softmaxes import respell_softmaxes
from autosched.torch.taking import Operators
from tests.support.checking import unscheduled

H100 = "nvidia/nvidia-h100"
QUICKLY = tvm.target.Target({"kind": "llvm", "opt-level": 0})


class _NotYet(Exception):
    pass


class PlannedGraph:
    """Nothing is compiled until it is called."""

    def __init__(self, module, operators=None, atomics=False):
        self._module, self._joined, graph = module, None, module.graph
        spell_out_positions(graph)
        respell_softmaxes(graph)
        operators = operators or Operators(torch.device("cpu"))
        self._division = Division(graph, (), operators)
        with mock.patch.object(running, "describe", lambda _: describe(H100)):
            regions = self._division.regions.items()
            self._calls = {n: running.RegionCall(x, (), operators, atomics) for n, x in regions}
        self.calls = list(self._calls.values())
        self.launches = [x for call in self.calls for x in call.plan.launches]
        self.taken_ops = {x.target for each in self._division.regions.values() for x in each.nodes}
        self.left_ops = {
            x.target for x in graph.nodes if hasattr(x.target, "tags")
        } - self.taken_ops
        working = (x for x in graph.nodes if hasattr(x.target, "is_view") and not x.target.is_view)
        self.left = {name_of(x): why for x in working if (why := operators.refusal_of(x))}
        self.left.pop("copy_.default", None)

    @staticmethod
    def kernel_for(func):
        return unscheduled(func, QUICKLY)

    def __call__(self, *inputs):
        if self._joined is None:
            for call in self._calls.values():
                call.kernels = [self.kernel_for(x.func) for x in call.plan.launches]
            self._joined = fx.GraphModule(self._module, self._division.joined(self._calls))
        return self._joined(*inputs)


class Planned(PlannedGraph):
    """No input is touched, until it is called."""

    class Untraceable(Exception):
        """By PyTorch, as when a size depends on data."""

    def __init__(self, function, *inputs, operators=None):
        self._is_planned = False
        self._call = aot_function(function, self._keep, keep_inference_input_mutations=True)
        try:
            with traced_whole(), torch.no_grad(), suppress(_NotYet):
                self._call(*inputs)
        except Exception as error:
            raise self.Untraceable from error
        super().__init__(self._module, operators)
        self._is_planned = True

    def _keep(self, module, _):
        def run(*inputs):
            if not self._is_planned:
                raise _NotYet
            return PlannedGraph.__call__(self, *inputs)

        self._module = module
        return make_boxed_func(run)

    def __call__(self, *inputs):
        with torch.no_grad():
            return self._call(*inputs)
