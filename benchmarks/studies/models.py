"""Tune whole models, rebuild them from their logs, and time them beside PyTorch in CUDA graphs.

python -m benchmarks.studies.models [MODEL ...]
"""

import argparse
import copy
import os
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers
import tvm
import tvm_ffi
from tvm import relax

import autosched
from autosched.logs import read_log
from benchmarks import timing
from benchmarks.tables import ROOT, write_table

HEADER = (
    "model", "kernels", "launches", "Relax, µs", "backend, µs", "eager, µs", "ratio",
    "torch.compile, µs", "our error", "eager's", "tuning, s", "rebuilding, s",
)  # fmt: skip
REPLAYS = 300
"""In a turn. After fewer, the clock still follows the power that the turn before it drew."""


class ResNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(num_labels=1000)
        self.model = transformers.ResNetForImageClassification(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).logits

    def example(self) -> torch.Tensor:
        return torch.randn(32, 3, 224, 224)


class Bert(torch.nn.Module):
    """With no padding, so that PyTorch can use its fastest attention."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.BertConfig(attn_implementation="sdpa")
        self.model = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model.encoder(self.model.embeddings(ids))[0]

    def example(self) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, (8, 512))


MODELS = {"resnet50": ResNet, "bert": Bert}


def make(name: str, device: str = "cuda") -> tuple[torch.nn.Module, torch.Tensor]:
    """In float16, with random weights of which none is a constant that could be folded away."""
    torch.manual_seed(0)
    model = MODELS[name]().to(device).requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.add_(0.1 * torch.randn_like(vector))
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    given = model.example().to(device)
    if norms:
        model.train()(given)  # So that their statistics fit, and activations stay in range.
    return model.eval().half(), given.half() if given.is_floating_point() else given


def captured(call):
    """The call's CUDA graph, and its result after a replay."""
    graph, result = timing.captured(call)
    result = result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)
    result.fill_(float("nan"))
    graph.replay()
    torch.cuda.synchronize()
    return graph, result


def rebuilt(mod: tvm.IRModule, log: Path):
    """From the log alone, with no cache of compiled kernels."""
    os.environ["AUTOSCHED_CACHE"] = "off"
    started, size = time.monotonic(), log.stat().st_size
    apply_log = autosched.relax.ApplyLog("cuda", log)
    machine = relax.VirtualMachine(tvm.compile(apply_log(mod), "cuda"), tvm.cuda(0))
    assert log.stat().st_size == size and not apply_log.left
    assert all(kernel.tuned for kernel in apply_log.kernels)
    del os.environ["AUTOSCHED_CACHE"]
    return machine, apply_log.kernels, time.monotonic() - started


def compare(model, given, mod: tvm.IRModule, log: Path, mode: str | None) -> tuple[list, str]:
    machine, kernels, seconds = rebuilt(mod, log)
    print(f"Rebuilt in {seconds:.1f} s", flush=True)
    exact = copy.deepcopy(model).float()(given.float() if given.is_floating_point() else given)
    theirs, their_input = model, given
    if given.ndim == 4:
        theirs = copy.deepcopy(model).to(memory_format=torch.channels_last)
        their_input = given.to(memory_format=torch.channels_last)
    options = {"log": log, "frozen": True}
    main, tensor = machine["main"], tvm_ffi.from_dlpack(given)
    calls = {
        "eager": partial(theirs, their_input),
        "Relax": lambda: main(tensor)[0],
        "backend": partial(
            torch.compile(model, backend=autosched.torch.backend, options=options), given
        ),
    }
    if mode:
        calls["torch.compile"] = partial(torch.compile(theirs, mode=mode), their_input)
    graphs, errors = {}, {}
    for name, call in calls.items():
        try:
            graphs[name], result = captured(call)
        except Exception:
            if name in ("eager", "Relax"):
                raise
            traceback.print_exc()  # Inductor needs a C compiler. The cell is left empty.
            continue
        errors[name] = ((result.float() - exact).norm() / exact.norm()).item()
        print(f"{name}: off by {errors[name]:.1e}", flush=True)
        assert errors[name] <= 2 * errors["eager"] or name == "torch.compile"
    medians = timing.time_in_turns(*(each.replay for each in graphs.values()), runs=REPLAYS)
    times = dict(zip(graphs, medians, strict=True))
    shown = {name: f"{each:.0f}" for name, each in times.items()}
    cells = [
        str(len(kernels)),
        str(sum(kernel.calls for kernel in kernels)),
        *(shown.get(name, "") for name in ("Relax", "backend", "eager")),
        f"**{times['eager'] / times['Relax']:.2f}×**",
        shown.get("torch.compile", ""),
        *(f"{errors[name]:.1e}" for name in ("Relax", "eager")),
    ]
    return cells, f"{seconds:.0f}"


def tune(mod: tvm.IRModule, log: Path, time_limit: float) -> None:
    log.unlink(missing_ok=True)
    for kernel in autosched.relax.tune(mod, "cuda", time_limit=time_limit, log=log):
        latency, trials = kernel.result.latency * 1e6, len(kernel.result.trials)
        print(f"{kernel.calls:3} × {latency:6.1f} µs, {trials:4} trials: {kernel.name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--time-limit", type=float, default=120)
    parser.add_argument("--logs", type=Path, default=ROOT / "tuning_logs" / "models")
    parser.add_argument("--keep-logs", action="store_true", help="time the logged winners again")
    parser.add_argument("--only-tune", action="store_true", help="write the logs, and stop")
    parser.add_argument("--compile-mode", default="default", help="torch.compile's, or ''")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)

    for name in options.models:
        (model, given), log = make(name), timing.log_of(options.logs, name)
        program = torch.export.export(copy.deepcopy(model).cpu(), (given.cpu(),))
        mod = autosched.torch.to_relax(program)
        if not options.keep_logs:
            tune(mod, log, options.time_limit)
        if not options.only_tune:
            cells, rebuilding = compare(model, given, mod, log, options.compile_mode)
            tuning = max(record.trial.elapsed for record in read_log(log).records)
            write_table("models", HEADER, {name: [*cells, f"{tuning:.0f}", rebuilding]})
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
