"""Reading the lines of MetaSchedule's JSON database, without letting TVM run anything in them."""

import base64
import json
import re
import statistics
from typing import Any

import tvm
from tvm import tirx

from autosched.analysis import accept
from autosched.logs.records import OK, Trial
from autosched.logs.schema import is_time
from autosched.steps import tvm_trace

_FAILED_FROM = 1e9
"""Seconds. MetaSchedule gives a trial that failed a time of 1e10."""
_PLAIN_DATA = re.compile(
    r"None|bool|int|float|DataType|ffi\.(Array|Map|Shape|String)|target\.Target(Kind)?"
    r"|(ir|prim|s_tir|tirx)\.(?!meta_schedule)[\w.]+|relax\.(\w+Type|expr\.ShapeExpr)"
)


def read_function(line: Any) -> tirx.PrimFunc:
    match line:
        case [_, str(encoded)]:
            text = base64.b64decode(encoded, validate=True)[8:].decode()
        case _:
            raise ValueError("it is not a hash and a module")
    graph = json.loads(text)
    version = graph.get("metadata", graph.get("attrs", {})).get("tvm_version", "unknown")
    if str(version).split(".")[:2] != tvm.__version__.split(".")[:2]:
        raise ValueError(f"TVM {version} wrote it, whose IR TVM {tvm.__version__} does not read")
    for node in graph["nodes"]:
        # Some objects, such as compiled modules, run code as they are loaded.
        if not _PLAIN_DATA.fullmatch(node["type"]):
            raise ValueError(f"it holds an object of type {node['type']!r}, which is not allowed")
    return accept(tvm.ir.load_json(text))


def split_record(line: Any) -> tuple[int, Any, Any, dict[str, Any]]:
    """The number of its workload, its trace, its times and its target."""
    match line:
        case [int(workload), [[list(), list()] as trace, seconds, target, _]]:
            return workload, trace, seconds, target if isinstance(target, dict) else {}
    raise ValueError("it is not a tuning record")


def read_trial(trace: Any, seconds: Any, names: dict[str, list[str]]) -> Trial:
    if not seconds:
        raise ValueError("it was never timed")
    if not (isinstance(seconds, list) and all(map(is_time, seconds))):
        raise ValueError("its times are not positive numbers")
    instructions = list(map(_instruction, trace[0]))
    tvm_trace.check_trace(instructions, trace[1])
    steps = [[tvm_trace.VERB, {**names, "instructions": instructions, "decisions": trace[1]}]]
    if (latency := statistics.fmean(seconds)) >= _FAILED_FROM:
        return Trial("run_error", None, {}, steps, "It failed under MetaSchedule.")
    return Trial(OK, float(f"{latency:.5g}"), {}, steps)


def _instruction(instruction: Any) -> Any:
    match instruction:
        case ["GetSBlock", [], [name, _], outputs]:
            return ["GetSBlock", [], [name, "main"], outputs]
        case [kind, list(inputs), list(attributes), outputs]:
            return [kind, list(map(_argument, inputs)), list(map(_argument, attributes)), outputs]
    return instruction


def _argument(value: Any) -> Any:
    """An index map is a string that holds a graph of TVM's objects."""
    if not (isinstance(value, str) and value.startswith("{")):
        return value
    graph = json.loads(value)
    return _index_map(graph["nodes"], graph["root_index"])


def _index_map(nodes: list[Any], root: int) -> dict[str, Any]:
    if nodes[root]["type"] != "tirx.IndexMap":
        raise ValueError(f"its trace holds a {nodes[root]['type']}, which is not allowed")
    fields = nodes[root]["data"]
    given = nodes[fields["initial_indices"]]["data"]
    budget = iter(range(10_000))  # Shared nodes can spell out an enormous tree.

    def expression(number: int) -> Any:
        kind, data = nodes[number]["type"].removeprefix("prim."), nodes[number].get("data")
        if next(budget, None) is None:
            raise ValueError("an index map in its trace is too large")
        if number in given:
            return ["index", given.index(number)]
        if kind == "ir.Var":
            return ["sampled", nodes[data["name"]]["data"]]
        if kind == "ir.IntImm":
            return nodes[data["value"]]["data"]
        if kind == "Cast":
            return expression(data["value"])
        if kind in tvm_trace.OPERATORS:
            return [kind, expression(data["a"]), expression(data["b"])]
        raise ValueError(f"an index map in its trace holds a {kind}, which is not allowed")

    wide = any(nodes[nodes[each]["data"]["ty"]]["data"]["dtype"] == "int64" for each in given)
    indices = list(map(expression, nodes[fields["final_indices"]]["data"]))
    found: dict[str, Any] = {"bits": 64 if wide else 32, "rank": len(given), "indices": indices}
    if nodes[inverse := fields["inverse_index_map"]]["type"] != "None":
        found["inverse"] = _index_map(nodes, inverse)
    return found
