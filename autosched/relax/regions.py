"""Replacing what a Relax function computes with calls of kernels.

A region is a stretch of bindings that a graph can hold. Whatever lies between regions is kept.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Var

from autosched.analysis import accept
from autosched.errors import WorkloadError
from autosched.graph import LaunchPlan, Node, Value, View, make_plan
from autosched.graph.layouts import turned_early
from autosched.hardware import Hardware
from autosched.relax.checks import Check, Flag, flags_of
from autosched.relax.operators import (
    Legalizer,
    is_known,
    legalized,
    name_of,
    shape_of,
    tensor_type,
    tensors_in,
)
from autosched.relax.projections import find_siblings, merge
from autosched.relax.sizes import domain_of, for_every_size
from autosched.relax.spellings import ATTENTIONS, RESHAPES
from autosched.relax.translating import Translation, can_translate
from autosched.tir import ir, symbolic

_MOVES = RESHAPES | {"permute_dims", "broadcast_to"}
_SHALLOW = 12
"""Operators. What so few make of the inputs can be translated out of turn."""


def plan_region(
    bindings: Sequence[Any],
    wanted: Sequence[Var],
    legalizer: Legalizer,
    hardware: Hardware,
    weights: Collection[Var] = (),
    fresh: bool = False,
    replaced: Mapping[int, Var] | None = None,
    checks: Sequence[Check] = (),
    atomics: bool = False,
) -> LaunchPlan:
    """Its outputs are the wanted variables, with tuples flattened, and then the checks' flags.
    `replaced` gives, by an output's number, the input whose memory it may take."""

    def translated(turned: Collection[Var]) -> tuple[Translation, list[Value], list[Flag]]:
        known = Translation(bindings, legalizer, hardware.is_gpu, weights)
        known.turned = turned
        flags = _translate(known, checks, wanted)
        values = list(_flattened([known[var] for var in wanted]))
        for value in values:
            known.graph.dense(value)
        return known, values, flags

    known, values, flags = translated(())
    if hardware.is_gpu and (turned := turned_early(known.graph.nodes)):
        known, values, flags = translated(turned)
    inputs = {n: known[var] for n, var in (replaced or {}).items()}
    plan = make_plan(
        known.graph, [*values, *(x for x, _ in flags)], hardware, fresh, inputs, atomics
    )
    pairs = zip(plan.outputs[len(values) :], flags, strict=True)
    plan.faults.update({view.node: faults for view, (_, faults) in pairs})
    return plan


def _translate(known: Translation, checks: Sequence[Check], wanted: Sequence[Var]) -> list[Flag]:
    """In order, so that no translation has to recurse far, and a check comes before what it
    guards. Those of the inputs come first, together."""
    families, depths = find_siblings(known), dict[Any, int]()
    for var, expr in known.exprs.items():
        depth = max((depths.get(each, 0) for each in tensors_in(expr)), default=0)
        depths[var] = depth + (_SHALLOW if name_of(expr) == "matmul" else 1)
    due: dict[Var | None, list[Check]] = defaultdict(list)
    for check in checks:
        due[check.tensor if depths.get(check.tensor, 0) >= _SHALLOW else None].append(check)
    flags, grown = [], _grown_caches(known, wanted)
    for var in (None, *known.exprs):
        known.graph.maker = var
        if var in families:
            merge(known, families[var])
        if var is not None:
            known[var]
        if var in grown:
            known.values[var] = known.graph.dense(known[var])
        flags += flags_of(known.graph, [x._replace(tensor=known[x.tensor]) for x in due[var]])
    known.graph.maker = None
    return flags


def _grown_caches(known: Translation, wanted: Sequence[Var]) -> set[Var]:
    """The concatenations that are results, and that attention reads: it can do so from there."""

    def is_attended(var: Var) -> bool:
        names = ((x, name_of(known.exprs[x])) for x in known.users[var])
        return any(name in ATTENTIONS or (name in _MOVES and is_attended(x)) for x, name in names)

    found: set[Var] = set()
    made: Any
    for var in wanted:
        while isinstance(made := known.exprs.get(var), Var) or _is_unmoved(made):
            var = made if isinstance(made, Var) else made.args[0]
        found |= {var} if name_of(made) == "concat" and is_attended(var) else set()
    return found


def _is_unmoved(expr: Any) -> bool:
    axes = [int(n) for n in expr.attrs.axes or ()] if name_of(expr) == "permute_dims" else []
    return bool(axes) and axes == sorted(axes)


def _flattened(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    else:
        yield from (value for each in nested for value in _flattened(each))


def _known_shape(call: Call) -> Any:
    is_given = name_of(call) == "shape_of" and is_known(call.args[0].ty)
    return call.args[0].ty.shape if is_given else call


def _is_known_shape(expr: Any) -> bool:
    return isinstance(expr, relax.ShapeExpr) and not ir.variables(expr)


class Rewriter:
    def __init__(
        self,
        mod: tvm.IRModule,
        hardware: Hardware,
        symbol: Callable[[tirx.PrimFunc], str],
        fold: bool,
    ) -> None:
        """`symbol` is asked what to call at each launch. Without `fold` the kernels are only
        counted, and the module that results is of no use."""
        self._mod, self._hardware, self._symbol, self._fold = mod, hardware, symbol, fold
        self._legalizer = Legalizer()
        self._may_mutate = False
        """If so, a result may share its memory with no constant or other result."""
        self.left = Counter[str]()
        """The operators that are left to TVM."""

    def module(self) -> tvm.IRModule:
        result = self._mod.clone()
        for name, func in self._mod.functions_items():
            if isinstance(func, relax.Function) and "Codegen" not in func.attrs:
                body = ir.rewrite(func.body, Call, _known_shape)
                calls = map(name_of, ir.find(body, Call))
                self._may_mutate = not func.is_pure or any("inplace" in each for each in calls)
                with domain.assumed() if (domain := domain_of(func)).sizes else nullcontext():
                    body = self._body(body, Counter(ir.find(body, Var)))
                result[name] = relax.Function(
                    func.params, body, func.ret_ty, func.is_pure, func.attrs
                )
        return result

    def _body(self, body: Any, mentions: Counter[Var]) -> Any:
        blocks = []
        for block in body.blocks:
            emitter = _Emitter(isinstance(block, relax.DataflowBlock))
            # A known shape depends on nothing, so it need not part two regions.
            bindings = sorted(block.bindings, key=lambda x: not _is_known_shape(x.value))
            self._bindings(bindings, mentions, emitter)
            blocks.append(type(block)(emitter.bindings))
        return relax.SeqExpr(blocks, body.body)

    def _bindings(self, bindings: list[Any], mentions: Counter[Var], emitter: "_Emitter") -> None:
        def can(binding: Any) -> bool:
            return bool(for_every_size(partial(can_translate, binding, self._legalizer)))

        for is_ours, run in groupby(bindings, can):
            if is_ours:
                self._region(list(run), mentions, emitter)
            else:
                emitter.bindings += [self._other(binding, mentions) for binding in run]

    def _region(self, bindings: list[Any], mentions: Counter[Var], emitter: "_Emitter") -> None:
        inside = Counter(ir.find(bindings, Var))
        wanted = [each.var for each in bindings if mentions[each.var] > inside[each.var]]
        given = bindings, wanted, self._legalizer, self._hardware
        if (plan := for_every_size(partial(plan_region, *given, fresh=self._may_mutate))) is None:
            with symbolic.suspended():
                self._bindings(bindings, mentions, emitter)
            return
        symbols = [self._symbol(launch.func) for launch in plan.launches]
        if self._fold:
            emitter.emit_plan(plan, symbols, wanted)

    def _other(self, binding: Any, mentions: Counter[Var]) -> Any:
        value = binding.value
        if not isinstance(binding, relax.VarBinding):
            return binding
        if isinstance(value, relax.If):
            sides = (self._body(side, mentions) for side in (value.true_branch, value.false_branch))
            return relax.VarBinding(binding.var, relax.If(value.cond, *sides))
        if found := for_every_size(partial(self._as_written, value)):
            kind = binding.var.ty
            kinds = list(kind.fields) if isinstance(kind, relax.TupleType) else kind
            call = relax.call_dps_packed(self._symbol(found[0]), found[1], kinds)
            return relax.VarBinding(binding.var, call)
        self.left.update([name_of(value)] if name_of(value) else [])
        return binding

    def _as_written(self, call: Any) -> tuple[tirx.PrimFunc, list[Any]] | None:
        """The function behind a call that cannot be fused, if it can be tuned by itself."""
        if not (name_of(call) and all(is_known(x.ty) for x in (call, *tensors_in(call)))):
            return None
        if name_of(call) != "call_tir":
            found, name = legalized(call), name_of(call).removeprefix("nn.")
        elif len(call.args) == 2 and isinstance(call.args[1], relax.Tuple):
            found, name = (
                (self._mod[call.args[0]], list(call.args[1].fields)),
                call.args[0].name_hint,
            )
        else:
            return None
        if found is None or found[0].attrs.get("tirx.is_scheduled"):
            return None
        try:
            with symbolic.suspended():
                func = accept(found[0], symbolic=True)
            return func.with_attr("global_symbol", name.replace(".", "_")), found[1]
        except WorkloadError:
            return None


class _Emitter:
    def __init__(self, is_dataflow: bool) -> None:
        self.bindings: list[Any] = []
        self._new_var = relax.DataflowVar if is_dataflow else relax.Var

    def emit_plan(self, plan: LaunchPlan, symbols: Sequence[str], wanted: Sequence[Var]) -> None:
        arrays, held = plan.fold(lambda constant: constant.value.numpy()), dict[Node, Any]()

        def tensor(view: View) -> Any:
            node, kind = view.node, _type_of(view)
            if node not in held and node in arrays:
                held[node] = relax.const(tvm.runtime.tensor(arrays.pop(node).reshape(view.shape)))
            elif node not in held:
                held[node] = self._picked(node.origin)
            if shape_of(held[node]) == view.shape:
                return held[node]
            return self._emit(relax.op.memory.view(held[node], kind.shape), kind)

        for launch, symbol in zip(plan.launches, symbols, strict=True):
            kinds = list(map(_type_of, launch.outputs))
            sizes = [relax.prim_value(symbolic.spell_outer(size)) for size in launch.sizes]
            call = relax.call_dps_packed(symbol, [*map(tensor, launch.inputs), *sizes], kinds)
            result = self._emit(call, kinds[0] if len(kinds) == 1 else relax.TupleType(kinds))
            for n, (view, kind) in enumerate(zip(launch.outputs, kinds, strict=True)):
                item = (
                    result if len(kinds) == 1 else self._emit(relax.TupleGetItem(result, n), kind)
                )
                held[view.node] = item
        outputs = map(tensor, plan.outputs)

        def packed(kind: Any) -> Any:
            if not isinstance(kind, relax.TupleType):
                return next(outputs)
            return self._emit(relax.Tuple([packed(each) for each in kind.fields]), kind)

        for var in wanted:
            value = packed(var.ty)
            self.bindings.append(relax.VarBinding(var, value))

    def _picked(self, origin: Any) -> Any:
        if not isinstance(origin, relax.TupleGetItem):
            return origin
        whole = self._picked(origin.tuple_value)
        return self._emit(relax.TupleGetItem(whole, origin.index), whole.ty.fields[origin.index])

    def _emit(self, value: Call, kind: Any) -> Var:
        self.bindings.append(relax.VarBinding(var := self._new_var("lv", kind), value))
        return var


def _type_of(view: View) -> Any:
    return tensor_type(view.shape, view.node.dtype)
