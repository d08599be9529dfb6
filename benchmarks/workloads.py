"""The benchmarks' shapes, and the timing of a step. The peers' scripts read this too, so it imports no JAX."""

import json
import random
import resource
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

BETA = 0.04
STEPS = 4  # The first compiles, and is not counted.


class Workload(NamedTuple):
    model: dict[str, Any]  # Arguments of `transformers.AutoConfig.for_model`.
    prompts: int
    prompt_tokens: tuple[int, int]  # Uniform, both ends included.
    new_tokens: int
    group_size: int = 8
    stop_ids: int = 0  # Ids that end a completion. Random weights draw each with probability 1 / vocabulary.


def _llama(layers: int, width: int, mlp_width: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp_width, "vocab_size": 49152}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "tie_word_embeddings": True, **sizes, **attention}


_GPT2 = {"model_type": "gpt2", "vocab_size": 32, "n_layer": 4, "n_head": 4, "n_embd": 256, "n_positions": 512}
_SMOL = _llama(30, 576, 1536, 9, 3)
WORKLOADS = {
    "zebra": Workload(_GPT2, 16, (60, 140), 27),
    "smol": Workload(_SMOL, 2, (96, 96), 64),
    "zebra_groups_of_4": Workload(_GPT2, 32, (60, 140), 27, group_size=4),
    "smol_groups_of_4": Workload(_SMOL, 4, (96, 96), 64, group_size=4),
    # Geometric lengths with a mean of 80, so that about half of the steps have a completion at the limit.
    "smol_varied": Workload(_SMOL, 2, (32, 32), 256, stop_ids=614),
    # As in multiple choice: a mean of 5 tokens, far below the limit.
    "smol_short": Workload(_SMOL, 4, (200, 500), 256, stop_ids=9830),
    # These are sized for an 80 GB accelerator.
    "zebra_large": Workload(_GPT2, 512, (60, 140), 27),
    "smol_large": Workload(_SMOL, 32, (96, 96), 64),
    "1.7b": Workload(_llama(24, 2048, 8192, 32, 32), 1, (512, 512), 512),
}


class Run(NamedTuple):
    """A whole run."""

    steps: int
    prompts: int
    new_tokens: int
    group_size: int = 8
    trl_batch: int = 8  # The completions in one pass of TRL's update, which must fit the device.


RUNS = {"smol": Run(12, 2, 192), "1.7b": Run(4, 8, 1024, trl_batch=4), "rehearsal": Run(2, 2, 8)}


def prompts_in(path: str, count: int) -> list[str]:
    """A fixed draw from a file of JSON lines with a `prompt`."""
    with open(path, encoding="utf-8") as lines:
        return random.Random(count).sample([json.loads(line)["prompt"] for line in lines], count)


def report(step_ends: Sequence[float], device_bytes: int | None = None) -> None:
    """Prints the line that every benchmark of a step ends with. Memory is the accelerator's, or else the process's."""
    seconds = [end - start for start, end in zip(step_ends, step_ends[1:], strict=False)]
    peak = device_bytes or 1000 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds_per_step": statistics.median(seconds), "peak_gb": peak / 1e9, "seconds": seconds}))


def random_prompts(workload: Workload) -> list[list[int]]:
    """Enough for every step, and the same for every library. They hold no stop id, nor 0."""
    rng = random.Random(0)
    ids = range(workload.stop_ids + 1, workload.model["vocab_size"])
    return [rng.choices(ids, k=rng.randint(*workload.prompt_tokens)) for _ in range(2 * STEPS * workload.prompts)]


COMMAND_R7B = {
    "vocab_size": 256_000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 132_096,
    "sliding_window": 4096,
    "logit_scale": 0.25,
}
