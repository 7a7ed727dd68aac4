"""What tells, from their programs alone, how alike two workloads are."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

_CONSTANT = re.compile(r'\["(?:int|float)","\w+",[^\]]*\]')
_ANY_CONSTANT = ["int", "int32", 0]
_FOLDED = ("add", "sub", "mul", "div", "mod", "floordiv", "floormod", "min", "max", "cast")
_MALFORMED = (TypeError, ValueError, LookupError, RecursionError)


def family(program: Any) -> str | None:
    """A hash of the structure without sizes or constants; None if the program is malformed."""
    try:
        if any(
            size[0] != "int" for param in program[0] if param[0] == "buffer" for size in param[2]
        ):
            program = _Static().rewrite(program)
        text = json.dumps(program, separators=(",", ":"), check_circular=False)
    except _MALFORMED:
        return None
    text = _CONSTANT.sub("#", text).replace('["new","int64"]', '["new","int32"]')
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def extents(program: Any) -> tuple[int | None, ...]:
    try:
        return tuple(int(size[2]) if size[0] == "int" else None for size in _extents(program))
    except _MALFORMED:
        return ()


def _extents(node: Any) -> Iterator[Any]:
    if isinstance(node, list) and node and node[0] not in ("store", "axis", "buffer"):
        if node[0] == "for":
            yield node[3]
        for each in node:
            yield from _extents(each)


class _Static:
    """Makes the program that the function would have with numbers for its symbolic sizes."""

    def __init__(self) -> None:
        self._uses: list[Any] = []
        self._kept = 0

    def rewrite(self, node: Any, in_shape: bool = False) -> Any:
        if not isinstance(node, list) or not node:
            return node
        tag = node[0]
        if tag == "var":
            return self._uses[node[1]]
        if tag == "new" and in_shape:
            self._uses.append(_ANY_CONSTANT)
            return _ANY_CONSTANT
        if tag in ("new", "buffer"):
            self._uses.append(["var", self._kept])
            self._kept += 1
        node = [self.rewrite(each, in_shape or tag == "buffer") for each in node]
        operands = (each for each in node if isinstance(each, list))
        folds = tag in _FOLDED and all(each[0] in ("int", "float") for each in operands)
        return _ANY_CONSTANT if folds else node
