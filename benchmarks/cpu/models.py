"""Time pretrained models on this CPU, beside eager PyTorch, torch.compile and ONNX Runtime.

python -m benchmarks.cpu.models [MODEL ...] [--time-limit SECONDS]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from autosched.hardware import describe
from autosched.torch import backend
from benchmarks.cpu.timing import one_round
from benchmarks.tables import write_table

SIDES = "ours", "eager", "torch.compile", "ONNX Runtime"
HEADER = ("model, processor", *(f"{side}, ms" for side in SIDES), "over eager", "threads")
ROUNDS, CALLS, CACHED_TOKENS = 3, 5, 128
Model = tuple[torch.nn.Module, torch.Tensor]


class FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        return self.model(given)[0]


class DecodingStep(torch.nn.Module):
    """Always the same step, so that every side can run it as a function of the token."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        cache = model(torch.randint(1000, (1, CACHED_TOKENS))).past_key_values
        self.keys = torch.nn.ParameterList(layer.keys for layer in cache.layers)
        self.values = torch.nn.ParameterList(layer.values for layer in cache.layers)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        cache = transformers.DynamicCache()
        for n, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
            cache.update(keys, values, n)
        return self.model(token, past_key_values=cache).logits


def minilm() -> Model:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return FirstResult(model), torch.randint(1000, 20000, (8, 128))


def vit() -> Model:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return FirstResult(model), torch.randn(1, 3, 224, 224)


def smollm2() -> Model:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return DecodingStep(model), torch.tensor([[7]])


MODELS = {each.__name__: each for each in (minilm, vit, smollm2)}


def in_onnx_runtime(model: torch.nn.Module, given: torch.Tensor, folder: Path) -> Callable:
    import onnxruntime

    torch.onnx.export(model, (given,), path := folder / "model.onnx", input_names=["given"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"given": x.numpy()})[0])


@torch.no_grad()
def measure(name: str, time_limit: float, folder: Path) -> list[str]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, given = MODELS[name]()
    model.eval().requires_grad_(False)
    options = {
        "log": folder / "log.jsonl",
        "time_limit": time_limit,
        "frozen": True,
        "compare": False,
    }
    sides = [
        torch.compile(model, backend=backend, options=options),
        model,
        torch.compile(model, options={"freezing": True}),
        in_onnx_runtime(model, given, folder),
    ]
    for side in sides:
        torch.testing.assert_close(side(given), model(given), rtol=1e-3, atol=1e-3)
    rounds = [[one_round(lambda x=x: x(given), CALLS) for x in sides] for _ in range(ROUNDS)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    return [*(f"{each:.1f}" for each in times), f"**{times[1] / times[0]:.2f}×**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--time-limit", type=float, default=120)
    options, hardware = parser.parse_args(), describe("cpu")
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    torch.set_num_threads(hardware.cores)
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            cells = [*measure(name, options.time_limit, Path(folder)), str(hardware.cores)]
        write_table("cpu models", HEADER, {f"{name}, {hardware.name}": cells})


if __name__ == "__main__":
    main()
