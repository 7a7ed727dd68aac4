import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import tvm

import autosched
from tests.support import programs


def compiled(example):
    return autosched.compile(autosched.sample(example.func, "cpu", 1)[0], "cpu")


EXAMPLE = programs.matmul(16, 16, 16, "float32")
KERNEL = compiled(EXAMPLE)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (np.zeros((16, 8), "float32"), r"shape \(16, 8\).*\(16, 16\)"),
        (np.zeros(256, "float32"), "shape"),
        (np.zeros((16, 16)), "dtype float64.*float32"),
        (np.zeros((16, 16), "float32").T, "strides"),
        (np.zeros((16, 32), "float32")[:, ::2], "strides"),
        (np.zeros(257, "float32")[1:].reshape(16, 16), "aligned to 16 bytes"),
        (tvm.runtime.empty((16, 16), "int32"), "dtype int32"),
        ([[0.0] * 16] * 16, "list"),
        (None, "NoneType"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(wrong, cause):
    EXAMPLE.check(KERNEL)
    a, _, out = EXAMPLE.arguments()
    with pytest.raises(autosched.ArgumentError, match=f"Argument B .*{cause}"):
        KERNEL(a, wrong, out)
    assert np.isnan(out).all()


def test_the_number_of_arguments_is_checked():
    with pytest.raises(autosched.ArgumentError, match=r"3 arguments \(A, B, Sum\).*got 2"):
        KERNEL(*EXAMPLE.arguments()[:2])


def test_inputs_may_overlap_and_be_read_only_but_outputs_may_not():
    memory = np.random.default_rng(0).standard_normal((48, 16), "float32")
    x, out = memory[:16], memory[16:32]
    x.flags.writeable = False
    KERNEL(x, x, out)
    np.testing.assert_allclose(out, x @ x, atol=1e-5)
    with pytest.raises(autosched.ArgumentError, match="B and Sum overlap"):
        KERNEL(x, memory[31:47], out)
    with pytest.raises(autosched.ArgumentError, match="Sum is an output, but it is read-only"):
        KERNEL(out, out, x)


@pytest.mark.parametrize("name", ["float32", "softmax"])
def test_tvm_tensors_are_taken_call_after_call(name):
    example = programs.EXAMPLES[name]
    run = programs.on_tvm_tensors(compiled(example))
    for seed in range(3):
        example.check(run, seed)


def test_torch_tensors_are_written_in_place():
    torch = pytest.importorskip("torch")
    for seed in range(2):
        EXAMPLE.check(lambda *arrays: KERNEL(*map(torch.from_numpy, arrays)), seed)


class Foreign:
    """An array of a library that we know nothing of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_librarys_read_only_array_is_an_input_but_no_output():
    a, b, out = EXAMPLE.arguments()
    a.flags.writeable = False
    KERNEL(*map(Foreign, (a, b, out)))
    np.testing.assert_allclose(out, a @ b, atol=1e-4)
    with pytest.raises(autosched.ArgumentError, match=r"Argument Sum .*readonly"):
        KERNEL(*map(Foreign, (b, out, a)))


def test_a_byte_offset_is_refused_by_name():
    a, b, out = map(tvm.runtime.tensor, EXAMPLE.arguments())
    KERNEL(a, b, out)
    shifted = tvm.runtime.empty((32, 16), "float32")._create_view((16, 16), "float32", 1024)
    with pytest.raises(
        autosched.ArgumentError, match="Argument B has a DLPack byte_offset of 1024"
    ):
        KERNEL(a, shifted, out)


def test_pytorchs_negative_bit_is_refused_by_name():
    torch = pytest.importorskip("torch")
    a, b, out = map(torch.from_numpy, EXAMPLE.arguments())
    for kernel in (copy.deepcopy(KERNEL),) * 2:  # Its later calls take a shorter way.
        with pytest.raises(autosched.ArgumentError, match="Argument B has PyTorch's negative bit"):
            kernel(a, torch._neg_view(b), out)
        kernel(a, b, out)


def test_a_gpu_kernel_refuses_host_arrays():
    target = "nvidia/nvidia-a100"
    kernel = autosched.compile(autosched.sample(EXAMPLE.func, target, 1)[0], target)
    with pytest.raises(autosched.ArgumentError, match=r"Argument A is on device cpu.*cuda"):
        kernel(*EXAMPLE.arguments())


def test_a_kernel_that_has_run_can_be_copied():
    EXAMPLE.check(KERNEL)
    EXAMPLE.check(pickle.loads(pickle.dumps(copy.deepcopy(KERNEL))))


def test_a_kernel_whose_threads_have_started_runs_after_a_fork():
    example = programs.matmul(256, 256, 256, "float32")
    example.check(kernel := compiled(example))
    given = example.arguments()
    expected = example.answer(*given[:2])

    def in_child():
        kernel(*given)
        assert np.allclose(given[2], expected, atol=1e-3)

    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
