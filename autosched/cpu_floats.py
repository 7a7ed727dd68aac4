"""Respelling the float operations that TVM cannot compile for a CPU as they are written."""

from tvm import tirx
from tvm.ir import Call, Expr, Var

from autosched import effects, ir

_SPELLED_OUT = ("tanh", "sinh", "cosh", "tan")
_SUFFIXES = {"float32": "f", "float64": ""}


def respell(body: ir.Stmt) -> ir.Stmt:
    body = ir.rewrite(_with_stored_bindings(body), Call, _in_float32)
    return ir.rewrite(body, Call, _from_library)


def _with_stored_bindings(body: ir.Stmt) -> ir.Stmt:
    """TVM widens bfloat16 and float8 in what is stored, but not in what is bound."""
    cells = {
        bind.var: ir.new_buffer(bind.var.name, [1], _cell_type(bind.var), "local")
        for bind in ir.find(body, tirx.Bind)
        if any(map(_is_narrow, ir.find(bind.value, Expr)))
    }

    def store(node: ir.Stmt) -> ir.Stmt:
        if isinstance(node, tirx.SeqStmt):
            return ir.sequence(node.seq)
        if node.var not in cells:
            return node
        cell, value = cells[node.var], ir.cast(_cell_type(node.var), node.value)
        return ir.sequence([tirx.AllocBuffer(cell), tirx.BufferStore(cell, value, [0])])

    if not cells:
        return body
    stored = ir.rewrite(body, (tirx.Bind, tirx.SeqStmt), store)
    return ir.substitute(stored, {var: tirx.BufferLoad(cell, [0]) for var, cell in cells.items()})


def _is_narrow(expr: ir.Expr) -> bool:
    return not tirx.is_buffer_var(expr) and ir.dtype_of(expr).startswith(("bfloat16", "float8"))


def _cell_type(var: Var) -> str:
    return "float32" if _is_narrow(var) else ir.dtype_of(var)


def _in_float32(call: Call) -> ir.Expr:
    """A CPU's maths library has no float16 functions."""
    if {ir.dtype_of(each) for each in (call, *call.args)} != {"float16"}:
        return call
    widened = (ir.cast("float32", argument) for argument in call.args)
    return ir.cast("float16", Call(call.op, list(widened), ret_ty="float32"))


def _from_library(call: Call) -> ir.Expr:
    """TVM spells these out with copies of the argument, which multiply when they are nested."""
    name, dtype = effects.call_name(call), ir.dtype_of(call)
    if name not in _SPELLED_OUT or dtype not in _SUFFIXES:
        return call
    inner = sum(effects.call_name(each) in _SPELLED_OUT for each in ir.find(call.args, Call))
    return tirx.call_pure_extern(dtype, name + _SUFFIXES[dtype], *call.args) if inner > 1 else call
