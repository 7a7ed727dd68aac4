"""Several products in one kernel of a CPU, on each kind of instruction."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from tvm import te, tirx, topi
from tvm.ir import Var
from tvm.target import Target

import autosched
from autosched.hardware import describe
from autosched.intrinsics import Opaque
from autosched.intrinsics.catalog import SHIPPED, select
from autosched.steps.editing import loop
from autosched.tir import dtypes, ir
from tests.support import chains

XEON = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "sapphirerapids"})
FLOATS = select(["x86.avx512", "x86.avx2.float32", "cpu.vector"])


def here(name):
    if missing := SHIPPED[name].requires - describe("cpu").features:
        pytest.skip(f"this processor lacks {', '.join(sorted(missing))}")
    return SHIPPED[name]


def in_plain_loops(amx):
    """AMX as Intel's manual has it, with its tiles in memory, for any processor."""
    each = 4 // dtypes.size(amx.a.dtype)

    def nest(extents, body):
        counters = [Var("n", "int32") for _ in extents]
        statement = body(*counters)
        for counter, extent in zip(counters[::-1], extents[::-1], strict=True):
            statement = loop(counter, extent, statement)
        return statement

    def mover(length, loads):
        def move(tile, pointer, stride):
            memory, (corner,) = pointer.args[0].source, pointer.args[0].indices

            def element(i, j):
                at = corner + i * stride + j
                if loads:
                    return tile.store(memory[at], i * length + j)
                return tirx.BufferStore(memory, tile[i * length + j], [at])

            return nest([16, length], element)

        return move

    def wide(value):
        if amx.c.dtype == "int32":
            return ir.cast("int32", value)
        return tirx.reinterpret("float32", ir.cast("uint32", value) << tirx.const(16, "uint32"))

    def emit(c, a, b):
        def add(m, n, k, part):
            term = wide(a[(m * 16 + k) * each + part]) * wide(b[(k * 16 + n) * each + part])
            return c.store(c[m * 16 + n] + term, m * 16 + n)

        return nest([16, 16, 16, each], add)

    def clear(tile):
        return nest([256], lambda n: tile.store(tirx.const(0, amx.c.dtype), n))

    inputs = Opaque(256 * each, mover(16 * each, loads=True))
    return replace(
        amx,
        name=f"plain.{amx.name}",
        a=replace(amx.a, fragment=inputs),
        b=replace(amx.b, fragment=inputs),
        c=replace(amx.c, fragment=Opaque(256, mover(16, False), 0, mover(16, True), clear)),
        emit=emit,
        requires=frozenset(),
        setup=None,
    )


def intrinsic_for(name):
    plain = name.startswith("plain.")
    return in_plain_loops(SHIPPED[name.removeprefix("plain.")]) if plain else here(name)


def sampled(func, intrinsic, seed=0, **options):
    usable = [intrinsic, *FLOATS]
    (schedule,) = autosched.sample(
        func, "cpu", 1, seed, intrinsics=usable, intrinsic=intrinsic.name, **options
    )
    return autosched.compile(schedule, "cpu", intrinsics=usable)


def product(a, b, total, name):
    k = te.reduce_axis((0, a.shape[1]))
    shape = a.shape[0], b.shape[0]
    return te.compute(
        shape, lambda i, j: te.sum(a[i, k].astype(total) * b[j, k].astype(total), k), name
    )


def gated(rows, columns, depth, dtype, total, sliced):
    x = te.placeholder((rows, depth), dtype, "X")
    if sliced:
        weights = [te.placeholder((2 * columns, depth), dtype, "W")]
        gate, up = topi.split(product(x, weights[0], total, "Both"), 2, axis=1)
    else:
        weights = [te.placeholder((columns, depth), dtype, name) for name in "WV"]
        gate, up = (product(x, w, total, f"By{w.name}") for w in weights)
    out = te.compute(gate.shape, lambda *at: te.max(gate[at], 0).astype("float32") * up[at], "Out")
    return te.create_prim_func([x, *weights, out])


@pytest.mark.parametrize(
    ("name", "sliced", "constants"),
    [
        ("x86.avx512.float32", False, []),
        ("x86.avx2.float32", True, ["W"]),
        ("x86.avx2.int16", False, ["W", "V"]),
        ("x86.vnni.int8", False, ["W"]),
        ("x86.avx512bf16", True, []),
        ("x86.amx.int8", True, []),
        ("x86.amx.bfloat16", False, ["W", "V"]),
    ],
)
def test_a_gated_layer_is_one_kernel(name, sliced, constants):
    intrinsic, rng = here(name), np.random.default_rng(0)
    func = gated(37, 50, 300, intrinsic.a.dtype, intrinsic.c.dtype, sliced)
    *inputs, out = (rng.integers(-4, 5, ir.shape_of(each)) for each in func.params)
    options = {"constants": constants, "pack_a": False, "fusion": "products"}
    kernel = sampled(func, intrinsic, len(name), **options)
    kernel(*(x.astype(dtypes.as_numpy(intrinsic.a.dtype)) for x in inputs), out := out.astype("f"))
    gate, up = np.split(inputs[0] @ np.concatenate(inputs[1:]).T, 2, axis=1)
    np.testing.assert_array_equal(out, gate.clip(0) * up)


def quantised_attention(queries, keys, size):
    q, k = (te.placeholder((n, size), "int8", name) for n, name in ((queries, "Q"), (keys, "K")))
    v = te.placeholder((size, keys), "float32", "V")
    whole = product(q, k, "int32", "Whole")
    scores = te.compute(whole.shape, lambda *at: whole[at].astype("float32") / 16384, "Scores")
    return te.create_prim_func([q, k, v, product(topi.nn.softmax(scores), v, "float32", "Out")])


@pytest.mark.parametrize("name", ["x86.vnni.int8", "x86.amx.int8", "plain.x86.amx.int8"])
def test_attention_multiplies_bytes_as_bytes(name):
    rng = np.random.default_rng(0)
    q, k = (rng.integers(-128, 128, (n, 70), "int8") for n in (45, 83))
    v, out = rng.standard_normal((70, 83), "float32"), np.empty((45, 70), "float32")
    kernel = sampled(quantised_attention(45, 83, 70), intrinsic_for(name), fusion="none")
    kernel(q, k, v, out)
    expected = special.softmax(q.astype("int64") @ k.T / 16384, -1) @ v.T
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert kernel._binary.workspace_bytes == 0


@pytest.mark.parametrize(
    "name",
    [
        "x86.avx512bf16",
        "x86.amx.bfloat16",
        pytest.param("plain.x86.amx.bfloat16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_multiplies_bfloat16_as_it_is(name, causal):
    example = chains.attention(1, 2, 45, 83, 40, "bfloat16", causal=causal)
    example.check(sampled(example.func, intrinsic_for(name), causal, fusion="none"))


@pytest.mark.parametrize(
    ("func", "form", "instruction"),
    [
        (chains.attention(1, 1, 64, 64, 32, "bfloat16").func, "none", "tdpbf16ps"),
        (quantised_attention(64, 64, 64), "none", "tdpbssd"),
        (gated(64, 64, 64, "int8", "int32", False), "products", "tdpbssd"),
    ],
    ids=["bfloat16", "int8", "gated"],
)
def test_a_xeon_s_fused_kernels_use_its_tiles(func, form, instruction):
    name = "x86.amx." + str(func.params[0].dtype)
    (schedule,) = autosched.sample(func, XEON, 1, fusion=form, intrinsic=name)
    source = autosched.compile(schedule, XEON).source
    assert instruction in source
    assert "ldtilecfg" in source
