"""Finding and replacing the nodes of a type."""

from collections.abc import Callable
from functools import cache
from typing import Any

import tvm_ffi

_WALK, _MAP = (tvm_ffi.get_global_func(f"ffi.Structural{name}") for name in ("Walk", "Map"))
_PARENTS_FIRST, _CHILDREN_FIRST = int(tvm_ffi.WalkOrder.PREORDER), int(tvm_ffi.WalkOrder.POSTORDER)


def find(root: Any, kind: Any) -> list[Any]:
    """Every node of a type, parents before children."""
    found: list[Any] = []
    _WALK(root, [(index, found.append) for index in _type_indices(kind)], [], _PARENTS_FIRST)
    return found


@cache
def _type_indices(kind: Any) -> list[int]:
    """TVM's wrappers look them up on every call, which takes longer than most walks."""
    kinds = kind if isinstance(kind, tuple) else [kind]
    return [tvm_ffi.core.TypeSchema.from_annotation(each).origin_type_index for each in kinds]


def rewrite(root: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Replace every node of a type, children first."""
    raised: list[BaseException] = []

    def replaced(node: Any) -> Any:
        try:
            return replace(node)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        return _MAP(root, [(index, replaced) for index in _type_indices(kind)], [], _CHILDREN_FIRST)
    except Exception:
        if not raised:
            raise
    # On its way through TVM, an exception of a class that it does not know is a RuntimeError.
    raise raised[0]
