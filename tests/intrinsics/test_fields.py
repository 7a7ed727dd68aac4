"""A record with a wrong field is refused by that field's name."""

from dataclasses import replace

import pytest

import autosched
from autosched.intrinsics.catalog import SHIPPED

MMA, SPARSE = SHIPPED["nvidia.mma.float16"], SHIPPED["nvidia.wgmma_sp.shared.float16"]
SCALED, TCGEN05 = SHIPPED["nvidia.mma_scaled.nvfp4"], SHIPPED["nvidia.tcgen05.shared.float16"]
MISTAKES = [
    (MMA, {"shape": (16, 8)}, "shape must be three"),
    (MMA, {"requires": "sm_80"}, "requires must be a set"),
    (MMA, {"rate": -1}, "rate must be"),
    (MMA, {"lanes": 64}, "a.fragment must cover"),
    (MMA, {"a": MMA.a.fragment}, "a must be an Operand, not a Layout"),
    (MMA, {"a": replace(MMA.a, dtype="half")}, "a.dtype must be named"),
    (MMA, {"b": replace(MMA.b, scope="smem")}, "b.scope must be one of"),
    (MMA, {"b": replace(MMA.b, scope="global")}, 'b.scope must be "shared.dyn"'),
    (MMA, {"b": replace(MMA.b, loads=MMA.b.loads[0])}, "b.loads must be a tuple"),
    (MMA, {"copies": MMA.copies[0]}, "copies must be a tuple"),
    (MMA, {"emit": lambda a, b: None}, r"emit must be a function of \(c, a, b\)"),
    (MMA, {"mnemonic": "mma("}, "mnemonic is no regular expression"),
    (MMA, {"asynchrony": SPARSE.asynchrony}, "roles and"),
    (MMA, {"blocks": 2}, "blocks must be 1"),
    (SPARSE, {"emit": MMA.emit}, r"emit must be a function of \(c, a, b, positions\)"),
    (SPARSE, {"positions": replace(SPARSE.positions, dtype="uint8")}, "positions.dtype"),
    (SCALED, {"scales": SCALED.scales._replace(block=32)}, "scales.a.fragment must cover"),
    (SCALED, {"scales": tuple(SCALED.scales)}, "scales must be a BlockScales"),
    (TCGEN05, {"asynchrony": SPARSE.asynchrony}, "asynchrony is for sums in registers"),
]


@pytest.mark.parametrize(("right", "change", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_wrong_field_is_named(right, change, message):
    with pytest.raises(autosched.ArgumentError, match=f"{right.name}, the field {message}"):
        replace(right, **change)
