"""check_intrinsic passes what is right, and says what is wrong with what is not."""

from dataclasses import replace

import pytest
from tvm import tirx

import autosched
from autosched.cli import main
from autosched.inspection.kit.emulation import check_emulated
from autosched.inspection.kit.layouts import check_layouts
from autosched.inspection.kit.probes import hardware_for, probes_for
from autosched.intrinsics import Intrinsic, Operand
from autosched.intrinsics.catalog import SHIPPED
from autosched.layout import Layout

MMA, MFMA = SHIPPED["nvidia.mma.float16"], SHIPPED["amd.mfma.16x16x16.float16"]
ONE = Operand("float32", Layout((), ()))


def scalar(name, emit, **more):
    return Intrinsic(name, (1, 1, 1), ONE, ONE, ONE, emit, frozenset({"cpu"}), 1, **more)


def emulated(intrinsic):
    return check_emulated(probes_for(intrinsic, hardware_for(intrinsic, None)))


def with_lanes_swapped(intrinsic, role):
    operand = getattr(intrinsic, role)
    first, second, *rest = operand.fragment.lane_bits
    layout = replace(operand.fragment, lane_bits=(second, first, *rest))
    return replace(intrinsic, **{role: replace(operand, fragment=layout, loads=())})


@pytest.mark.slow
def test_every_shipped_intrinsic_passes_and_an_unchecked_one_warns():
    def emit(c, a, b):
        word = tirx.call_llvm_pure_intrin("float32", "llvm.amdgcn.fract", c[0])
        return tirx.SeqStmt([MFMA.emit(c, a, b), c.store(word)])

    unmodelled = replace(MFMA, name="mine", emit=emit, mnemonic="")
    with pytest.warns(autosched.AutoschedWarning, match="No result of mine was checked"):
        report = autosched.check_intrinsic([*SHIPPED, unmodelled])
    for name in ("emulation", "assembly"):
        assert [x.intrinsic for x in report.named(name) if x.status == "passed"] == list(SHIPPED)
    run = {check.intrinsic: check.status for check in report.named("hardware")}
    assert (run["cpu.vector.int32"], run[MFMA.name]) == ("passed", "skipped")


@pytest.mark.parametrize("role", "abc")
@pytest.mark.parametrize("intrinsic", [MMA, MFMA], ids=lambda each: each.name)
def test_a_swapped_lane_fails_with_the_element(intrinsic, role):
    status, detail = emulated(with_lanes_swapped(intrinsic, role))
    assert status == "failed" and "C[" in detail and "of lane" in detail


def test_a_misplaced_sum_is_traced_to_where_it_belongs():
    _, detail = emulated(with_lanes_swapped(MFMA, "c"))
    assert "C[1, 0] is" in detail and "lane 2" in detail and "belongs at C[2, 0]" in detail


@pytest.mark.parametrize(
    ("name", "dtype"), [(MMA.name, "bfloat16"), ("amd.wmma.int8", "uint8"), (MFMA.name, "bfloat16")]
)
def test_a_wrong_dtype_fails_with_the_element(name, dtype):
    right = SHIPPED[name]
    status, detail = emulated(replace(right, a=replace(right.a, dtype=dtype)))
    assert status == "failed" and "C[0, 0] is" in detail


def test_fragments_that_cannot_hold_their_tile_fail():
    load, wmma = MMA.a.loads[0], SHIPPED["nvidia.wmma.float16"]
    short = replace(
        load, delivered=replace(load.delivered, value_bits=load.delivered.value_bits[:2])
    )
    status, detail = check_layouts(replace(MMA, a=replace(MMA.a, loads=(short,))))
    assert status == "failed" and "element (16, 0)" in detail
    small = replace(wmma.c, fragment=replace(wmma.c.fragment, values=4))
    assert check_layouts(replace(wmma, c=small))[0] == "failed"


@pytest.mark.slow
def test_each_check_fails_or_is_skipped_on_its_own():
    def adding(c, a, b):
        return c.store(c[0] + a[0] * b[0])

    def calling(name):
        return lambda c, a, b: c.store(tirx.call_pure_extern("float32", name, a[0], b[0], c[0]))

    def trapping(c, a, b):
        return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.trap"))

    believed = {"fmaxf": lambda warp, a, b, c: a * b + c}
    records = [
        scalar("absent", adding, mnemonic="tdpbssd"),
        scalar("unmodelled", calling("fmaf")),
        scalar("crashing", trapping),
        scalar("misunderstood", calling("fmaxf"), models=believed),
    ]
    with pytest.raises(autosched.IntrinsicError, match="absent fails the assembly check") as caught:
        autosched.check_intrinsic(records)
    report = caught.value.report
    assert [[check.status for check in report.named(x)] for x in ("emulation", "hardware")] == [
        ["passed", "skipped", "skipped", "passed"],
        ["passed", "passed", "failed", "failed"],
    ]
    assert "no model of fmaf" in str(report) and "crashed" in str(report)


def test_a_target_without_the_instruction_is_refused():
    with pytest.raises(autosched.TargetError, match="needs mfma"):
        autosched.check_intrinsic(MFMA, "gfx1100")
    with pytest.raises(autosched.TargetError, match="no known target"):
        autosched.check_intrinsic(replace(MFMA, requires=frozenset({"unheard-of"})))


SWAPPED = """
from tests.inspection.test_kit import MFMA, with_lanes_swapped
wrong, number = with_lanes_swapped(MFMA, "c"), 3
"""


def test_the_command_draws_and_fails(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(SWAPPED)
    assert main(["check-intrinsic", f"{file}:wrong", "--draw"]) == 2
    out, err = capsys.readouterr()
    assert "1 | 2:0 2:1 2:2 2:3 18:0" in " ".join(out.split())
    assert "assembly   passed" in out and "C[1, 0] is" in err
    for name, message in [(f"{file}:number", "not an Intrinsic"), ("amd.mfm", "amd.mfma")]:
        assert main(["check-intrinsic", name]) == 2 and message in capsys.readouterr().err
