"""A whole run of a 1.7B-shaped decoder at 512 + 1,024 tokens beside TRL, which samples without vLLM. For a GPU.

The weights and prompts are random, so nothing is downloaded but TRL. The run's rates are set against the device's own.
"""

import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import compare
from benchmarks.workloads import RUNS, WORKLOADS
from softrl_jax import cli
from softrl_jax.runtime.cache import cache_folder

_SIZES = {"1.7b": (WORKLOADS["1.7b"].model, 512), "rehearsal": (WORKLOADS["smol"].model | {"num_hidden_layers": 1}, 8)}


def _write_inputs(folder: Path, name: str) -> tuple[int, int]:
    """Returns the model's parameters, and the bytes that its cache holds for a token."""
    import transformers

    from benchmarks.model_features import random_model, random_text
    from softrl_jax.models.huggingface import Pretrained
    from softrl_jax.models.sizes import parameters

    shape, prompt_tokens = _SIZES[name]
    run = RUNS[name]
    model = random_model(folder, **shape)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, eos_token="2", pad_token="2")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(model)
    lines = (json.dumps({"prompt": random_text(prompt_tokens, seed)}) for seed in range(run.steps * run.prompts))
    (folder / "prompts.jsonl").write_text("\n".join(lines), encoding="utf-8")
    config = Pretrained.open(model).architecture
    return parameters(config), 4 * len(config.layers) * config.kv_heads * config.head_dim


def _limits() -> tuple[float, float]:
    from benchmarks.measuring import machine_limits

    return machine_limits()


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, which then lets go of the device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *arguments).result()


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--run", choices=list(_SIZES), default="1.7b", help="a rehearsal takes a minute on a CPU")
    parser.add_argument("--environments", type=Path, default=cache_folder() / "peers")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parameters, cache_token = _apart(_write_inputs, Path(folder), flags.run)
        flags.model = f"{folder}/model"
        flags.prompts = f"{folder}/prompts.jsonl"
        flags.dtypes = ["bfloat16"]
        ours = compare.compare_runs(flags)
    run = RUNS[flags.run]
    prompt_tokens = _SIZES[flags.run][1]
    most_operations, most_bytes = _apart(_limits)
    operations = 6 * parameters * (ours["tokens"] / run.steps + run.prompts * prompt_tokens)
    cached = run.prompts * (prompt_tokens + run.group_size * run.new_tokens / 2)  # On average.
    read = run.new_tokens * (2 * parameters + cache_token * cached)
    print(f"The update runs at {operations / ours['updating_seconds'] / most_operations:.0%} of the bfloat16 rate.")
    print(f"Decoding runs at {read / ours['sampling_seconds'] / most_bytes:.0%} of the memory's bandwidth.")


if __name__ == "__main__":
    cli.run(main)
