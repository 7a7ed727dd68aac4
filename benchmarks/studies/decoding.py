"""A decoding step of `transformers`' models with a static cache, beside `torch.compile`.

python -m benchmarks.studies.decoding [NAME ...] [--time-limit SECONDS]
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor

import autosched.torch
from benchmarks.studies.arguments import names_and_time_limit
from benchmarks.timing import DEVICE, Call, captured, time_in_turns

LONGEST, POSITION = 1024, 1000
CONFIGS = {
    "llama": partial(  # The sizes of Llama 3.2 1B.
        transformers.LlamaConfig, vocab_size=128256, hidden_size=2048, intermediate_size=8192,
        num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8,
    ),
    "qwen": partial(  # Of Qwen3 1.7B.
        transformers.Qwen3Config, vocab_size=151936, hidden_size=2048, intermediate_size=6144,
        num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8, head_dim=128,
    ),
}  # fmt: skip


def filled_cache(config: transformers.PreTrainedConfig) -> transformers.StaticCache:
    cache = transformers.StaticCache(config, LONGEST)
    heads, size = config.num_key_value_heads, config.head_dim
    cache.early_initialization(1, heads, size, torch.bfloat16, torch.device(DEVICE))
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    return cache


def steps(name: str, time_limit: float | None) -> dict[str, Call]:
    """Each gives the logits of one token at `POSITION`, from random weights and a random cache."""
    config = CONFIGS[name](tie_word_embeddings=True)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        token, cache = torch.randint(config.vocab_size, (1, 1)), filled_cache(config)
    lengths = [layer.cumulative_length for layer in cache.layers]
    positions = [torch.full_like(each, POSITION) for each in lengths]

    def step(forward: Callable) -> Tensor:
        torch._foreach_copy_(lengths, positions)  # Or replays would run past the cache's end.
        return forward(token, past_key_values=cache).logits

    with tempfile.TemporaryDirectory() as log:
        options = {"log": log, "frozen": True, "time_limit": time_limit, "compare": False}
        ways = {
            "ours": torch.compile(model, backend=autosched.torch.backend, options=options),
            "compile": torch.compile(model),
            "eager": model,
        }
        ours, theirs, eager = (step(each).float() for each in ways.values())
    assert (ours - eager).norm() < 2 * (theirs - eager).norm(), "the logits are too far off"
    return {label: partial(step, way) for label, way in ways.items()}


def main() -> None:
    options = names_and_time_limit(__doc__, CONFIGS)
    warnings.filterwarnings("ignore", "The log")
    torch.set_grad_enabled(False)
    for name in options.names:
        calls = steps(name, options.time_limit).values()
        ours, theirs, eager = time_in_turns(*(captured(call)[0].replay for call in calls))
        print(
            f"{name:8}ours {ours:.0f} µs; torch.compile {theirs:.0f} µs; eager {eager:.0f} µs; "
            f"{theirs / ours:.2f}×"
        )


if __name__ == "__main__":
    main()
