"""A pretrained model predicts the same through every way in."""

import warnings

import numpy as np
import pytest
import tvm
from tvm import relax

import autosched
from autosched.logs import read_log
from autosched.relax.kernels import Kernels

torch, transformers, onnx = map(pytest.importorskip, ("torch", "transformers", "onnx"))

SENTENCES = [
    "A cat sleeps on the sofa.",
    "The stock market fell sharply today.",
    "A kitten is napping.",
    "Shares dropped.",
]


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True)
        model = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    names = "input_ids", "attention_mask", "token_type_ids"
    return model, path, {name: torch.tensor(tokens[name]) for name in names}


def through_relax(mod, inputs, log):
    apply_log = autosched.relax.ApplyLog("cpu", log)
    machine = relax.VirtualMachine(tvm.compile(apply_log(mod), "llvm"), tvm.cpu())
    assert not apply_log.left and len(apply_log.kernels) < 12
    return machine["main"](*(tvm.runtime.tensor(each.numpy()) for each in inputs.values()))


def exported(model, path, inputs, log):
    mod = autosched.torch.to_relax(torch.export.export(model, tuple(inputs.values())))
    return through_relax(mod, inputs, log)[0].numpy()


def from_onnx(model, path, inputs, log):
    from tvm.relax.frontend.onnx import from_onnx

    mod = from_onnx(onnx.load(path), {name: list(each.shape) for name, each in inputs.items()})
    return through_relax(mod, inputs, log).numpy()


def compiled(model, path, inputs, log):
    call = torch.compile(model, backend=autosched.torch.backend, options={"log": log})
    return call(**inputs)[0].numpy()


@pytest.mark.parametrize("way", [exported, from_onnx, compiled])
def test_minilm_pairs_the_same_sentences(way, minilm, log):
    model, _, inputs = minilm
    with pytest.warns(autosched.AutoschedWarning, match="matmul_add"):
        states = way(*minilm, log)
    np.testing.assert_allclose(states, model(**inputs)[0].numpy(), atol=1e-4)
    vectors = (states * inputs["attention_mask"].numpy()[..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert list(np.argsort(vectors @ vectors.T)[:, -2]) == [2, 3, 0, 1]


def test_smollm2_tunes_and_generates_eagers_tokens(log):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

    def generated():
        options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
        return model.generate(torch.tensor([prompt["input_ids"]]), **options).tolist()

    wanted, options = generated(), {"log": log, "time_limit": 10}
    model.forward = torch.compile(
        model.forward, backend=autosched.torch.backend, options=options, dynamic=False
    )
    with warnings.catch_warnings(action="error", category=autosched.AutoschedWarning):
        assert generated() == wanted
    trials = [record.trial for record in read_log(log).records]
    assert len(trials) >= 10 and {trial.status for trial in trials} == {"ok"}


def test_smollm2_compiles_nothing_more_as_its_cache_and_its_batch_grow(log, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    torch.compiler.reset()
    eager, build, late = model.forward, Kernels.tune_and_build, []
    fast = torch.compile(eager, backend=autosched.torch.backend, options={"log": log})
    steps, compiles = [], []
    model.register_forward_pre_hook(lambda *_: steps.append(None))
    monkeypatch.setattr(
        Kernels, "tune_and_build", lambda *x: (compiles.append(len(steps)), build(*x))[1]
    )

    def generated(forward, batch):
        model.forward, steps[:], compiles[:] = forward, [], []
        prompts = tokenizer((SENTENCES[::-1] * 2)[:batch], padding=True, return_tensors="pt")
        return model.generate(
            **prompts, min_new_tokens=8, max_new_tokens=8, do_sample=False
        ).tolist()

    with pytest.warns(autosched.AutoschedWarning, match="no record") as warned:
        for batch in range(1, 9):
            assert generated(eager, batch) == generated(fast, batch)
            # PyTorch has graphs of its own for a batch of 1, and for the first with padding.
            late += [(batch, step) for step in compiles if step > 3 or batch > 3]
    assert not late and not [each for each in warned if "failed" in str(each.message)]
