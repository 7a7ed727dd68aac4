"""TVM's own tensor intrinsics, for imported traces.

Importing their package defines over a hundred, which takes up to a minute in every process. So the
one file is run here without its registrations, and each of those only when a trace names it.
"""

import ast
import importlib
from functools import cache
from pathlib import Path
from typing import Any

from tvm import s_tir

_FILES = {"wmma_": "cuda.py", "mma_": "cuda.py", "dot_16x4_": "x86.py"}
_PACKAGE = "tvm.s_tir.tensor_intrin"


def registered(name: str) -> str:
    """A name under which TVM now knows the intrinsic, if it has one like it."""
    alias = f"autosched.{name}"  # TVM's own name stays free, or importing its package would fail.
    for known in (name, alias):
        if s_tir.TensorIntrin.get(known, allow_missing=True) is not None:
            return known
    for prefix, file in _FILES.items():
        if name.startswith(prefix) and name in _definitions(file)[0]:
            calls, scope = _definitions(file)
            s_tir.TensorIntrin.register(alias, *eval(calls[name], scope), override=True)
            return alias
    importlib.import_module(_PACKAGE)
    return name


@cache
def _definitions(file: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The code that makes each intrinsic of one of TVM's files, and that file's globals."""
    path = Path(s_tir.__file__).with_name("tensor_intrin") / file
    scope: dict[str, Any] = {"__name__": f"{_PACKAGE}.{path.stem}", "__file__": str(path)}
    calls = {}
    for statement in ast.parse(path.read_text()).body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="register"), [name, *functions])):
                made = ast.copy_location(ast.Tuple(functions, ast.Load()), statement)
                name_code, code = (compile(ast.Expression(x), path, "eval") for x in (name, made))
                calls[eval(name_code, scope)] = code
            case _:
                exec(compile(ast.Module([statement], []), path, "exec"), scope)
    return calls, scope
