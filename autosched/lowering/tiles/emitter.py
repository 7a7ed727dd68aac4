"""Building one kernel's statements, with the range of every variable known."""

from collections.abc import Callable, Collection, Iterator
from math import prod
from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.masks import Box, must_hold
from autosched.hardware import Hardware
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import Size, is_symbolic

LONG_VECTOR = 16


class Emitter:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.analyzer = ir.analyzer_over({})
        self.views: dict[ir.Buffer, ir.Buffer] = {}
        """A flat view of each global buffer that the kernel touches."""
        self._unrolled: set[Var] = set()
        self._iterating: set[Var] = set()
        self.on_host: list[ir.Stmt] = []
        """What must run before the launch."""
        self.has_spare_registers = True

    def variable(self, name: str, extent: int) -> Var:
        var = Var(name, "int32")
        self.know(var, extent)
        return var

    def know(self, var: Var, extent: int) -> None:
        ir.bind_extent(self.analyzer, var, extent)

    def simplify(self, expr: ir.Expr) -> ir.Expr:
        return self.analyzer.simplify(
            ir.cast("int32", expr) if isinstance(expr, int | Size) else expr
        )

    def loop(self, name: str, extent: int, body: Callable[[Any], ir.Stmt]) -> ir.Stmt:
        return self._loop(name, extent, body, tirx.ForKind.SERIAL)

    def unrolled(self, name: str, extent: int, body: Callable[[Any], ir.Stmt]) -> ir.Stmt:
        return self._loop(name, extent, body, tirx.ForKind.UNROLLED)

    def vectorized(self, name: str, extent: int, body: Callable[[Any], ir.Stmt]) -> ir.Stmt:
        """For a CPU."""

        def piece(lanes: range) -> ir.Stmt:
            kind = tirx.ForKind.VECTORIZED
            return self._loop(name, len(lanes), lambda n: body(n + lanes.start), kind)

        return ir.sequence(map(piece, vector_pieces(extent)))

    def rolled(self, name: str, extent: int, body: Callable[[Any], ir.Stmt]) -> ir.Stmt:
        """A loop that the compiler may not unroll. Its extent may be a known variable."""
        if isinstance(extent, Var):
            return self.counted(name, extent, self.analyzer.const_int_bound(extent).max_value, body)
        return self._loop(name, extent, body, tirx.ForKind.SERIAL, {"disable_unroll": True})

    def counted(
        self, name: str, count: ir.Expr, most: int, body: Callable[[Any], ir.Stmt]
    ) -> ir.Stmt:
        """A rolled loop whose length is known only at run time."""
        var = self.variable(name, most)
        self._iterating.add(var)
        return tirx.For(
            var, 0, count, tirx.ForKind.SERIAL, body(var), annotations={"disable_unroll": True}
        )

    def when(self, condition: ir.Expr, then: ir.Stmt, otherwise: ir.Stmt = None) -> ir.Stmt:
        if isinstance(condition, bool | tirx.IntImm):
            return then if condition else ir.sequence([] if otherwise is None else [otherwise])
        return tirx.IfThenElse(condition, then, otherwise)

    def view(self, buffer: ir.Buffer) -> ir.Buffer:
        if buffer not in self.views:
            size, dtype = prod(ir.shape_of(buffer)), ir.element_type(buffer)
            shape = [ir.cast(ir.index_type(size), size)]
            self.views[buffer] = ir.new_buffer(buffer.name, shape, dtype, alignment=1)
        return self.views[buffer]

    def declarations(self) -> list[ir.Stmt]:
        """What comes before the launch."""
        views = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in self.views.items())
        return [*views, *self.on_host]

    def flattened(self, root: Any, keep: Collection[ir.Buffer] = ()) -> Any:
        """With every access, except to `keep` and to registers, made through a flat view."""

        def flatten(access: Any) -> Any:
            loading = isinstance(access, TensorLoad)
            buffer = access.source if loading else access.buffer
            if (
                buffer in set(keep)
                or buffer.scope() == "local"
                or buffer in set(self.views.values())
            ):
                return access
            view, offset = (
                self.view(buffer),
                [ir.merged_offset(buffer, access.indices, self.analyzer)],
            )
            if loading:
                return tirx.BufferLoad(view, offset)
            return tirx.BufferStore(view, access.value, offset)

        return ir.rewrite(root, (TensorLoad, tirx.BufferStore), flatten)

    def condition(self, expr: ir.Expr) -> ir.Expr:
        """One that may load, made ready for `when`."""
        return self.simplify(self.flattened(expr))

    def throughout(self, guard: ir.Expr, box: Box) -> ir.Expr:
        """Whether a guard surely holds in all of a box, made ready for `when`."""
        return self.condition(must_hold(guard, box))

    def longest_vector(self, dtype: str) -> int:
        return 1 if dtype == "bool" else max(1, self.hardware.vector_bytes // dtypes.size(dtype))

    def span(self, start: ir.Expr, length: int) -> list[ir.Expr]:
        """The indices of one vector access."""
        if length == 1:
            return [self.simplify(start)]
        if self.hardware.aligns_vectors:
            # The code generator splits a vector up unless it can see that it is aligned.
            start = self.simplify(self.simplify(start) // length) * length
        else:
            start = self.simplify(start)
        return [tirx.Ramp(start, tirx.const(1, ir.dtype_of(start)), length)]

    def is_constant(self, expr: ir.Expr) -> bool:
        """Once its loops are unrolled."""
        return ir.variables(expr) <= self._unrolled

    def pointer(self, buffer: ir.Buffer, offset: ir.Expr, turn: ir.Expr = None) -> ir.Expr:
        """An element's address, as a fixed base, plus what the loop adds, plus a constant.

        Given one sum, compilers spend instructions on each unrolled access; given these steps,
        they share the first two and put the constant into the instruction. If the base differs
        in each unrolled `turn`, as a gather's does, it comes last, and the other two are shared.
        """
        nothing = tirx.const(0, ir.dtype_of(offset))
        base = moving = constant = nothing
        for term in ir.terms(offset):
            if self.is_constant(term):
                constant += term
            elif ir.variables(term) & self._iterating:
                moving += term
            else:
                base += term
        if turn in ir.variables(base) and not ir.is_constant(moving, 0):
            base, moving, constant = moving + constant, base, nothing
        address = tirx.address_of(buffer[base])
        size = dtypes.size(ir.element_type(buffer))
        for part in (moving, constant):
            if not ir.is_constant(part, 0):
                address = tirx.handle_add_byte_offset(address, ir.cast("int64", part) * size)
        return address

    def move(
        self, to: ir.Buffer, at: ir.Expr, source: ir.Buffer, start: ir.Expr, length: int
    ) -> ir.Stmt:
        """One vector, from buffer to buffer."""
        value = tirx.BufferLoad(source, self.span(start, length))
        return tirx.BufferStore(to, value, self.span(at, length))

    def _loop(
        self, name: str, extent: int, body: Callable[[Any], ir.Stmt], kind: int, notes: Any = None
    ) -> ir.Stmt:
        if not is_symbolic(extent) and extent <= 1:
            return ir.sequence(body(tirx.const(0, "int32")) for _ in range(extent))
        var = self.variable(name, extent)
        (self._unrolled if kind == tirx.ForKind.UNROLLED else self._iterating).add(var)
        return tirx.For(var, 0, extent, kind, body(var), annotations=notes)


def vector_pieces(count: int) -> Iterator[range]:
    """LLVM takes a long vector apart lane by lane, unless its length is a power of two."""
    first = 0
    while left := count - first:
        length = left if left < LONG_VECTOR else 1 << left.bit_length() - 1
        yield range(first, first := first + length)


def registers(name: str, count: int, dtype: str) -> ir.Buffer:
    return ir.new_buffer(name, [count], dtype, "local")


def zero(buffer: ir.Buffer, at: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(buffer, tirx.const(0, ir.element_type(buffer)), [at])
