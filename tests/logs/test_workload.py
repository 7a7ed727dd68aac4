import json
from copy import deepcopy
from dataclasses import replace
from random import Random

import pytest
from tvm import te, tirx, topi

import autosched
from autosched import LogError, workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.logs import Device, LogWriter, Workload, read_log
from autosched.logs.encoding import key_of
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.support import awkward, chains, irregular, programs, streaming
from tests.support.checking import compiled, unscheduled
from tests.support.logged import H100_LOGS, workload_of

EXAMPLES = programs.EXAMPLES | streaming.STREAMING | irregular.PARALLEL | irregular.SERIAL
FUNCTIONS = {name: each.func for name, each in (EXAMPLES | chains.CHAINS).items()} | {
    "scalar": awkward.scaled_matmul(),
    "empty": awkward.joined(0, 4),
    "segments": awkward.segment_sums,
    "cumsum": awkward.only_an_extern_block(),
    "matched": awkward.matched_rows,
}


def logged(func, log):
    LogWriter(log, Device("cpu", "any", "any", 1)).append(workload := Workload.of(accept(func)))
    return read_log(log).workloads[workload.key]


def scaled_product(m, n=64, scale=0.5, dtype="float32", turned=False):
    a, b = te.placeholder((m, 32), dtype, "A"), te.placeholder((32, n), dtype, "B")
    k = te.reduce_axis((0, 32))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[(k, j)[:: 1 - 2 * turned]], axis=k))
    y = te.compute((m * 2, n), lambda i, j: c[i // 2, j] * tirx.const(scale, dtype), "Y")
    return te.create_prim_func([a, b, y])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_logged_function_takes_the_same_steps_as_the_original(name, log):
    func = accept(FUNCTIONS[name])
    rebuilt = accept(logged(func, log).function())
    assert [each.name for each in rebuilt.params if each.name in ("A", "X")] == [
        each.name for each in func.params if each.name in ("A", "X")
    ]
    space = make_space(func, describe("nvidia/nvidia-h100"), None, select(None))
    steps = space.sample(Random(0)).steps
    keys = {Workload.of(apply_steps(each, steps).mod["main"]).key for each in (func, rebuilt)}
    assert len(keys) == 1


@pytest.mark.parametrize("name", ["conv", "softmax", "while", "through", "uneven_windows"])
def test_a_logged_function_computes_what_the_original_does(name, log):
    EXAMPLES[name].check(compiled(logged(EXAMPLES[name].func, log).function()))


def test_matched_regions_come_back(log):
    example = programs.Example(awkward.matched_rows, lambda x: x[:, ::-1], 1)
    example.check(unscheduled(logged(example.func, log).function()))


def test_the_benchmarks_workloads_keep_their_keys_and_come_back():
    for log in H100_LOGS:
        (workload,) = read_log(log).workloads.values()
        assert workload == Workload.of(accept(workloads.NAMED[workload_of(log)]()))
        assert Workload.of(workload.function()).key == workload.key
    assert autosched.build(workload.function(), "nvidia/nvidia-h100", log=log).tuned


def test_symbolic_sizes_keep_their_names_outside_the_key():
    workload = Workload.of(scaled_product(te.var("m", "int64"), te.var("n")))
    assert workload.signature == "main(A: float32[m, 32], B: float32[32, n], Y: float32[m * 2, n])"
    assert workload.size_names == ("m", "n")
    assert Workload.of(workload.function()) == workload
    assert Workload.of(scaled_product(te.var("rows"), te.var("columns"))).key == workload.key
    assert Workload.of(scaled_product(*[te.var("m")] * 2)).key != workload.key


def test_a_family_is_a_structure_at_any_size():
    alike = [scaled_product(8), scaled_product(1), scaled_product(100, 7, scale=3.0)]
    alike += [scaled_product(te.var("m")), scaled_product(tirx.const(8, "int64"))]
    assert len({Workload.of(each).family for each in alike}) == 1
    unlike = [alike[0], scaled_product(8, dtype="float16"), scaled_product(8, 32, turned=True)]
    assert len({Workload.of(each).family for each in unlike}) == 3
    assert Workload.of(alike[2]).extents == (100, 7, 32, 200, 7)
    assert Workload.of(alike[3]).extents == (None, 64, 32, None, 64)


def _calling(call):
    x = te.placeholder((4,))
    return te.create_prim_func([x, te.compute((4,), lambda i: call("float32", "abort", x[i]))])


@pytest.mark.parametrize(
    "func", [awkward.packed_call(), _calling(tirx.call_extern), _calling(tirx.call_pure_extern)]
)
def test_a_log_cannot_call_out(func, log):
    with pytest.raises(LogError, match=r"it calls .*which a log may not do"):
        logged(func, log).function()


def test_a_log_cannot_import_code():
    x = te.placeholder((4,))
    program = Workload.of(te.create_prim_func([x, topi.exp(x)])).program
    block = program[1][3]
    block[4] = ["attribute", "pragma_import_llvm", ["string", "code.ll"], block[4]]
    with pytest.raises(LogError, match="pragma_import_llvm"):
        Workload(key_of(program), "", program).function()


def test_a_damaged_program_is_a_log_error():
    workload, rng = Workload.of(accept(workloads.softmax(4, 8))), Random(0)
    rubbish = [None, [], "x", -1, 2**70, 0.5, {}, ["var", 0], ["var", 99], ["new", "int32"]]

    def lists(node):
        return [node, *(x for each in node if isinstance(each, list) for x in lists(each))]

    for _ in range(300):
        program = deepcopy(workload.program)
        node = rng.choice([each for each in lists(program) if each])
        node[rng.randrange(len(node))] = deepcopy(rng.choice([*rubbish, *lists(program)[9:]]))
        damaged = replace(workload, program=program)
        assert isinstance(damaged.family, str) and isinstance(damaged.extents, tuple)
        if json.dumps(program) != json.dumps(workload.program):
            with pytest.raises(LogError, match="cannot be rebuilt"):
                damaged.function()
    with pytest.raises(LogError, match="it has no program"):
        replace(workload, program=None).function()
