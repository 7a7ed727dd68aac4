"""A graph with Dynamo's symbolic sizes, as one whose sizes either vary or are numbers.

Its operators take sizes as arguments, in the place of the nodes that worked them out. They belong
to a ShapeEnv of its own, so that whatever reading them assumes is ours to check.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, constrain_range
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import Mod
from torch.utils._sympy.printers import PythonPrinter
from tvm.ir import Var

from autosched.tir.symbolic import LARGEST, ModelDomain, ModelSize, suspended
from autosched.torch.indexing import drop_empty_parts
from autosched.torch.nodes import SYMBOLIC, copy_into, device_of, numbers_of
from autosched.torch.positions import spell_out_positions
from autosched.torch.scalars import Floats
from autosched.torch.softmaxes import respell_softmaxes

Symbol = Any
_LEAST = 2
"""PyTorch broadcasts a size of 1, so its rules for shapes hold only from here up."""


class Symbols:
    """Those of Dynamo's graph, and how to read each off the inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self._readers: dict[Symbol, Callable[[Sequence[Any]], Any]] = {}
        self.roles: dict[Symbol, Hashable] = {}
        """Equal for the same axis of tensors that are alike, as every layer's cache is."""
        self._env: Any = None
        self.has_any = False
        """Also one that Dynamo has since found to be a number."""
        self._inputs: dict[Symbol, fx.Node] = {}
        for n, node in enumerate(graph.find_nodes(op="placeholder")):
            for place, number in enumerate(numbers_of(example := node.meta.get("val"))):
                self.has_any |= isinstance(number, SYMBOLIC)
                if isinstance(number, SYMBOLIC) and (symbol := number.node.expr).is_Symbol:
                    self._env = number.node.shape_env
                    self._inputs.setdefault(symbol, node)
                    if number is example:
                        self._readers[symbol] = itemgetter(n)
                        continue
                    self._readers.setdefault(symbol, partial(_number_of, n, place))
                    known = tuple(x if isinstance(x, int) else None for x in example.shape)
                    self.roles.setdefault(symbol, (place, known, example.dtype))
        self.listed, self.floats = list(self._readers), Floats(graph)

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        return [read(inputs) for read in self._readers.values()]

    def source_of(self, symbol: Symbol, names: Mapping[fx.Node, str]) -> str:
        """Such as `x.size()[1]`."""
        return names.get(self._inputs[symbol], self._inputs[symbol].name)

    def range_of(self, symbol: Symbol) -> tuple[int, int, int | None]:
        """What Dynamo has found it to be a multiple of, and the ends of the other factor."""
        moduli = (x.args[1] for x in self._env.divisible if type(x) is Mod and x.args[0] == symbol)
        unit = math.lcm(*(int(each) for each in moduli if each.is_Integer))
        known = self._env.var_to_range[symbol]
        most = int(known.upper) // unit if known.upper < LARGEST else None
        return unit, max(_LEAST, -(-int(max(known.lower, 0)) // unit)), most


class SizedGraph:
    def __init__(
        self,
        graph: fx.Graph,
        symbols: Symbols,
        values: Sequence[Any],
        fixed: Collection[Symbol],
    ) -> None:
        """The `fixed` symbols become numbers. Those with one role and one value become one."""
        self._symbols, self._values = symbols, dict(zip(symbols.listed, values, strict=True))
        self._env = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._new: dict[Symbol, Any] = {}
        self._varying: dict[Hashable, tuple[Symbol, torch.SymInt]] = {}
        self._made: dict[Any, Any] = {}
        sizes: dict[str, ModelSize] = {}
        for symbol, value in self._values.items():
            self._new[symbol] = sympy.sympify(value)
            if symbol not in fixed and type(value) is int:
                self._vary(symbol, value, sizes)
        self.domain = ModelDomain(sizes)
        self.sizes = [size for _, size in self._varying.values()]
        self.graph, self.device = graph, device_of(graph)
        if symbols.has_any or symbols.floats.places:
            self.graph = self._copied(graph)
            symbols.floats.place(self.graph, self.device)
        drop_empty_parts(self.graph)
        spell_out_positions(self.graph)
        respell_softmaxes(self.graph)

    def assumed(self) -> AbstractContextManager[None]:
        return self.domain.assumed() if self.sizes else suspended()

    def described(self, fixed: Mapping[Symbol, str], names: Mapping[fx.Node, str]) -> list[str]:
        """A line for each size that varies, and for each that is `fixed`, for that reason."""
        lines = []
        for (symbol, _), (name, each) in zip(
            self._varying.values(), self.domain.sizes.items(), strict=True
        ):
            unit = self._new[symbol].as_coeff_Mul()[0]
            size, end = f"{unit} * " * (unit != 1) + name, f"to {each.most}" if each.most else "up"
            source = self._symbols.source_of(symbol, names)
            lines.append(f"{source} is {size}, for any {name} from {each.least} {end}")
        for symbol in (each for each in self._symbols.listed if each in fixed):
            source = self._symbols.source_of(symbol, names)
            lines.append(f"{source} is compiled for {self._values[symbol]} alone: {fixed[symbol]}")
        return lines

    def symbols_of(self, nodes: Sequence[fx.Node]) -> list[set[Symbol]]:
        """Dynamo's, for each size that varies in what these nodes take or give."""
        held = [[x.args, x.kwargs, x.meta.get("val")] for x in nodes]
        held += [x.meta.get("val") for node in nodes for x in node.all_input_nodes]
        numbers = (n for x in tree_leaves(held) for n in numbers_of(x) if isinstance(n, SYMBOLIC))
        used = {symbol for number in numbers for symbol in number.node.expr.free_symbols}
        return [self._behind(x.node._expr) for x in self.sizes if x.node._expr in used]

    def pinned(self) -> set[Symbol]:
        """Those whose values something has asked for."""
        known = (symbol for symbol, value in self._env.replacements.items() if value.is_number)
        return set().union(*map(self._behind, known))

    def reader(self) -> Callable[..., list[int] | None]:
        """From the symbols' values to the sizes, if what has been assumed so far holds of them."""
        given = {symbol: f"given_{n}" for n, symbol in enumerate(self._symbols.listed)}
        units = {x: self._new[x].as_coeff_Mul()[0] for x, _ in self._varying.values()}
        names, spelt = list(self.domain.sizes), PythonPrinter().doprint
        pairs = zip(names, units.items(), strict=True)
        tests = [f"({name} := {given[symbol]} // {unit})" for name, (symbol, unit) in pairs]
        for symbol, name in given.items():
            new = self._new[symbol]
            tests.append(f"{name} == {spelt(new) if new.free_symbols else self._values[symbol]}")
        for name, each in (coverage := self.domain.coverage()).ranges.items():
            tests.append(f"{each.start} <= {name} < {each.stop}")
        tests += [f"{condition} >= 0" for condition in coverage.conditions]
        tests += [f"({spelt(guard.expr)})" for guard in self._env.guards]
        body = f"[{', '.join(names)}] if {' and '.join(tests) or True} else None"
        return _function(list(given.values()), body)

    def _behind(self, size: Symbol) -> set[Symbol]:
        return {symbol for symbol, new in self._new.items() if size in new.free_symbols}

    def _vary(self, symbol: Symbol, value: int, sizes: dict[str, ModelSize]) -> None:
        unit, least, most = known = self._symbols.range_of(symbol)
        if not least <= value // unit < LARGEST or least == most:
            return
        if (key := (self._symbols.roles.get(symbol, symbol), value, known)) not in self._varying:
            source, sample = ConstantSource(f"size_{len(sizes)}"), value // unit
            new = self._env.create_symbol(sample, source, DimDynamic.DYNAMIC)
            self._varying[key] = symbol, (size := self._env.create_symintnode(new, hint=sample))
            constrain_range(size, min=least, max=most)
            sizes[new.name] = ModelSize(Var(new.name, "int64"), least, most, sample)
        self._new[symbol] = self._varying[key][1].node._expr * unit

    def _copied(self, graph: fx.Graph) -> fx.Graph:
        copy, made = fx.Graph(), dict[fx.Node, Any]()
        for node in graph.nodes:
            example = node.meta.get("val")
            is_number = isinstance(example, (*SYMBOLIC, int)) and node.op != "output"
            if is_number and self._is_known(example):
                made[node] = self._number(example)
                if node.op == "placeholder":
                    copy_into(copy, node, made.__getitem__).meta["val"] = made[node]
            elif not (
                node.target is torch.ops.aten._assert_scalar.default
                and made.get(node.args[0]) is True
            ):
                made[node] = copy_into(copy, node, made.__getitem__)
                if example is not None:
                    made[node].meta["val"] = tree_map(self._example, example)
        return copy

    def _is_known(self, example: Any) -> bool:
        """Unless it depends on data."""
        numbers = (n for n in numbers_of(example) if isinstance(n, SYMBOLIC))
        return all(n.node.expr.free_symbols <= self._new.keys() for n in numbers)

    def _number(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        if (key := (expr := number.node.expr, type(number))) not in self._made:
            kind, new = number.node.pytype, expr.xreplace(self._new)
            hint = kind(expr.xreplace({x: sympy.sympify(y) for x, y in self._values.items()}))
            node = type(number.node)(new, self._env, kind, hint) if new.free_symbols else None
            self._made[key] = hint if node is None else type(number)(node)
        return self._made[key]

    def _example(self, example: Any) -> Any:
        if not self._is_known(example):
            return example
        if not isinstance(example, torch.Tensor):
            return self._number(example)
        if example.layout != torch.strided or example.is_conj() or example.is_neg():
            return example
        numbers = list(map(self._number, numbers_of(example)))
        key = (
            example.dtype,
            example.device,
            *(x if type(x) is int else x.node._expr for x in numbers),
        )
        if key not in self._made:
            shape, strides, start = numbers[: example.ndim], numbers[example.ndim : -1], numbers[-1]
            with self._mode, self._env.suppress_guards():
                made = torch.empty_strided(
                    shape, strides, dtype=example.dtype, device=example.device
                )
                if type(start) is not int or start:
                    length = start + 1 + sum(n * x for n, x in zip(shape, strides, strict=True))
                    made = made.new_empty(length).as_strided(shape, strides, start)
            self._made[key] = made
        return self._made[key]


def computing_sizes(graph: fx.Graph, sizes: Sequence[torch.SymInt]) -> fx.Graph:
    """The graph takes the sizes after its inputs, and works its operators' numbers out of them."""
    names = [size.node._expr for size in sizes]
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        made = {name: graph.placeholder(f"size_{name}") for name in names}
    given = tuple(made.values())

    def computed(number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        if (expr := number.node._expr) not in made:
            function = _function(list(map(str, names)), PythonPrinter().doprint(expr))
            made[expr] = graph.call_function(function, given)
        return made[expr]

    for node in list(graph.nodes) if sizes else ():
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), computed)
    return graph


def _number_of(n: int, place: int, inputs: Sequence[Any]) -> Any:
    return numbers_of(inputs[n])[place]


def _function(parameters: Sequence[str], body: str) -> Callable[..., Any]:
    """Sizes are read on every call, for which SymPy is too slow."""
    scope = {"__name__": __name__, "inf": math.inf, "nan": math.nan, "math": math, "torch": torch}
    function: Callable[..., Any] = eval(f"lambda {', '.join(parameters)}: ({body})", scope)
    function.__name__ = "computed_size"
    return function
