"""Which buffers a statement touches other than by loading and storing them by name."""

from tvm import s_tir, tirx
from tvm.ir import Call, TensorLoad

from autosched.tir import ir
from autosched.tir.sorts import find_sorts, other_calls


def call_name(call: Call) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def exposed(root: ir.Stmt) -> set[ir.Buffer]:
    """The buffers whose address is taken, so that anything may be done to them."""
    found = set()
    for call in other_calls(root):
        if call_name(call) in ("buffer_data", "address_of"):
            taken = call.args[0]
            found.add(taken.source if isinstance(taken, TensorLoad) else taken)
    return _with_sources(root, found)


def stored(root: ir.Stmt) -> set[ir.Buffer]:
    """The buffers that are stored to, directly, by a sort or through a matched region."""
    found = {store.buffer for store in ir.find(root, tirx.BufferStore)}
    return _with_sources(root, found.union(*(x.results for x in find_sorts(root).values())))


def host_calls(root: ir.Stmt) -> list[str]:
    """The names of the packed functions that are called."""
    calls = (each for each in other_calls(root) if call_name(each) == "tvm_call_packed")
    return [str(call.args[0].value) for call in calls]


def _with_sources(root: ir.Stmt, buffers: set[ir.Buffer]) -> set[ir.Buffer]:
    for block in reversed(ir.find(root, s_tir.SBlock)):
        for match in reversed(block.match_buffers):
            if match.buffer in buffers:
                buffers.add(match.source.source)
    return buffers
