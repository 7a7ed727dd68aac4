"""Integers that a batch reads, such as its length, as variables that are loaded once."""

from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.tir import ir
from autosched.tir.shields import Analyzer


class Scalars:
    def __init__(self, batch: Var, analyzer: Analyzer) -> None:
        """The analyzer knows the batch's range."""
        self._batch, self._analyzer = batch, analyzer
        self.loads: dict[Var, TensorLoad] = {}

    def hoisted(self, root: Any) -> Any:
        """A load that may be out of bounds stays behind its guards."""
        written = {store.buffer for store in ir.find(root, tirx.BufferStore)}

        def variable(load: TensorLoad) -> ir.Expr:
            sizes = zip(load.indices, ir.shape_of(load.source), strict=True)
            if (
                "int" not in ir.dtype_of(load)
                or load.source in written
                or ir.variables(load.indices) - {self._batch}
                or not all(self._analyzer.can_prove(tirx.all(x >= 0, x < n)) for x, n in sizes)
            ):
                return load
            var = next((var for var, each in self.loads.items() if ir.same(each, load)), None)
            if var is None:
                self.loads[var := Var("scalar", ir.dtype_of(load))] = load
            return var

        return ir.rewrite(root, TensorLoad, variable)
