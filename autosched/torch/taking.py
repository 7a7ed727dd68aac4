"""Which operators we take, and importing them."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from tvm import relax

from autosched.errors import summary
from autosched.lowering.cache import from_cache, to_cache
from autosched.relax.operators import Legalizer, is_known, shape_of, tensor_type
from autosched.relax.translating import can_translate
from autosched.tir.symbolic import model_sizes
from autosched.torch import indexing, pointwise, views
from autosched.torch.converters import CONVERTERS, Importer
from autosched.torch.guarded import closed_on_failure
from autosched.torch.nodes import (
    SYMBOLIC,
    dtype_name,
    is_dense,
    is_symbolic,
    name_of,
    numbers_of,
    sizes_in,
    used_results,
)
from autosched.torch.pieces import calls_in, pieces_of, signature_of


def _defaults(names: str) -> set[str]:
    return {name if "." in name else f"{name}.default" for name in names.split()}


# Besides our own converters, those of TVM's that give what PyTorch does.
_VIEWS = _defaults("""
    alias as_strided expand permute select.int slice.Tensor split_with_sizes squeeze.dims unsqueeze
    view
""")
_MAPS = {*pointwise.CONVERTERS, *indexing.CONVERTERS} | _defaults("""
    _native_batch_norm_legit_no_training abs acos acosh asin asinh atan atanh bitwise_not cos cosh
    erf exp flip gelu hardtanh isnan leaky_relu log logical_and logical_not logical_or logical_xor
    neg reciprocal relu repeat rsqrt sigmoid sin sinh sqrt tan tanh
""")
TAKEN = {*CONVERTERS, *_VIEWS, *_MAPS} | _defaults("_adaptive_avg_pool2d _adaptive_avg_pool3d")


class Kind(Enum):
    VIEW = "view"
    """Or a copy into a slice, whose result has that slice's gaps. No region returns one."""
    MAP = "map"
    REDUCTION = "reduction"
    """Or a product."""


class Operators:
    """A model repeats its operators, so each distinct call is looked into once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.legalizer, self.importer = device, Legalizer(), Importer()
        self._kinds: dict[str, Kind | str] = {}
        """By its spelling; or why we cannot take it."""
        self._pieces: dict[Hashable, fx.Graph | None] = {}
        self._signature_of, self._obstacle = cache(signature_of), cache(self._find_obstacle)

    @contextmanager
    def remembered(self, nodes: Iterable[fx.Node]) -> Iterator[None]:
        """What is found out about these, of fixed sizes, a later process finds on disk."""
        spellings = {self.spelling_of(node) for node in nodes if self.may_take(node)}
        key = [torch.__version__, str(self.device), sorted(spellings)]
        self._kinds |= (known := from_cache(key) or {})
        yield
        if not known:  # Refusals are left out, since a passing fault may have caused one.
            to_cache(key, {name: x for name, x in self._kinds.items() if isinstance(x, Kind)})

    def kind_of(self, node: fx.Node) -> Kind | None:
        """None unless we can take it."""
        return kind if isinstance(kind := self._verdict(node), Kind) else None

    def refusal_of(self, node: fx.Node) -> str | None:
        """Why we cannot take it, if so."""
        return reason if isinstance(reason := self._verdict(node), str) else None

    def spelling_of(self, node: fx.Node) -> str:
        """All that decides how it is converted."""
        if node.target is operator.getitem:
            return ""
        target, given, used = self._signature_of(node)
        return f"{target}{given}{sorted(used)}"

    def may_take(self, node: fx.Node) -> bool:
        """Whether there is a point in asking with other sizes."""
        return self._obstacle(node) is None

    def _verdict(self, node: fx.Node) -> Kind | str:
        if reason := self._obstacle(node):
            return reason
        if (key := self.spelling_of(node)) not in self._kinds:
            try:
                self._kinds[key] = self._tried(node)
            except Exception as error:  # The tracer and the importer refuse in every way there is.
                self._kinds[key] = summary(error.__cause__ or error)
        return self._kinds[key]

    def convert(self, node: fx.Node) -> Any:
        """With the importer, which must know its input nodes."""
        importer = self.importer
        graph = None if node.target is operator.getitem else self._pieces_of(node)
        if graph is None:
            return self._converted(node)
        given = [importer.env[each] for each in node.all_input_nodes]
        importer.env |= dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        for piece in graph.nodes:
            if piece.op == "call_function":
                importer.env[piece] = self._converted(piece)
        result = fx.map_arg(graph.output_node().args[0], importer.env.__getitem__)
        return list(result) if isinstance(result, list | tuple) else result

    def _pieces_of(self, node: fx.Node) -> fx.Graph | None:
        if (key := self._signature_of(node)) not in self._pieces:
            self._pieces[key] = None if _has_own_converter(node) else pieces_of(node)
        return self._pieces[key]

    def _converted(self, node: fx.Node) -> Any:
        if _has_own_converter(node):
            return self.importer._guarded(
                partial(views.CONVERTERS[name_of(node)], self.importer), node
            )
        return self.importer.convert_map[name_of(node)](node)

    def _find_obstacle(self, node: fx.Node) -> str | None:
        if getattr(node.target, "namespace", None) not in ("aten", "autosched"):
            return "it is not one of ATen's operators"
        examples = [*_results(node), *(each.meta.get("val") for each in node.all_input_nodes)]
        if node.target._schema.is_mutable:
            return "it changes a tensor in place"
        if not (_results(node) and all(isinstance(each, torch.Tensor) for each in examples)):
            return "it takes or gives something other than tensors"
        if {(each.device, each.layout) for each in examples} != {(self.device, torch.strided)}:
            return f"not all of its tensors are dense and on {self.device}"
        if any(each.is_conj() or each.is_neg() for each in examples):
            return "one of its tensors is negated lazily"
        numbers = (n for each in examples for n in numbers_of(each) if isinstance(n, SYMBOLIC))
        if any(n.node.hint is None for n in numbers):
            return "one of its sizes depends on data"
        return None

    def _tried(self, node: fx.Node) -> Kind | str:
        """Found by importing it alone."""
        graph = self._pieces_of(node)
        calls = [node] if graph is None else calls_in(graph)
        names = set(map(name_of, calls))
        if unknown := sorted(names - TAKEN - {name_of(x) for x in calls if _has_own_converter(x)}):
            return f"there is no loop nest for {unknown[0] or 'a constant in it'}"
        if reason := next(filter(None, map(self._obstacle, calls)), None):
            return reason
        if not self._imports(node):
            return "there is no loop nest for its dtypes and sizes"
        if node.target.is_view or names <= _VIEWS:
            return Kind.VIEW
        is_map = names <= _VIEWS | _MAPS | views.CONVERTERS.keys()
        if not all(is_dense(each) and not each.storage_offset() for each in _results(node)):
            return Kind.VIEW if is_map else "its result has gaps"
        return Kind.MAP if is_map else Kind.REDUCTION

    def _imports(self, node: fx.Node) -> bool:
        importer = self.importer
        importer.block_builder, importer.checks = (builder := relax.BlockBuilder()), []
        importer.env = {each: _variable_for(each.meta["val"]) for each in node.all_input_nodes}
        if not all(is_known(each.ty) for each in importer.env.values()):
            return False
        with closed_on_failure(importer), builder.function("main", list(importer.env.values())):
            value = self.convert(node)
            is_several = isinstance(node.meta["val"], list | tuple)
            values = [value[n] for n in sorted(used_results(node))] if is_several else [value]
            builder.emit_func_output(values := list(map(builder.emit, values)))
        pairs = zip(values, _results(node), strict=True)
        is_right = all(is_known(x.ty) and shape_of(x) == tuple(sizes_in(y.shape)) for x, y in pairs)
        return is_right and all(can_translate(x, self.legalizer) for x in bindings_of(builder))


def _has_own_converter(node: fx.Node) -> bool:
    return name_of(node) in views.CONVERTERS and bool(model_sizes()) and is_symbolic(node)


def bindings_of(builder: Any) -> list[Any]:
    return [each for block in builder.get()["main"].body.blocks for each in block.bindings]


def _variable_for(example: torch.Tensor) -> Any:
    return relax.Var("x", tensor_type(sizes_in(example.shape), dtype_name(example.dtype)))


def _results(node: fx.Node) -> list[Any]:
    """Those that are used."""
    result = node.meta.get("val")
    is_several = isinstance(result, list | tuple)
    return [result[n] for n in sorted(used_results(node))] if is_several else [result]
