"""A user's whole run, in one library: GRPO from a model's files to the saved model. `benchmarks.compare` times it.

Usage: python -m benchmarks.whole_run {ours,trl} MODEL PROMPTS.jsonl CACHE [RUN] [DTYPE]. A peer's environment runs
this too.
"""

import json
import resource
import statistics
import sys
import tempfile
from typing import Any

from benchmarks.workloads import RUNS, Run, prompts_in

Rows = list[dict[str, Any]]
_lengths: list[int] = []


def brevity(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """It leaves no completion without an advantage, so neither library can skip any."""
    _lengths.extend(map(len, completion_ids))
    return [-len(ids) / 1000 + sum(ids) % 997 / 997 for ids in completion_ids]


def with_softrl(model: str, rows: Rows, run: Run, folder: str, cache: str, dtype: str) -> dict[str, float]:
    """Returns a step's median seconds in each stage, and any accelerator's peak."""
    import softrl_jax

    sizes = {"steps": run.steps, "prompts": run.prompts, "group_size": run.group_size, "max_new_tokens": run.new_tokens}
    config = {"cache_dir": cache, "dtype": dtype, "learning_rate": 1e-6, **sizes}
    softrl_jax.train(model, rows, brevity, folder, config=config)
    import jax

    with open(f"{folder}/metrics.jsonl", encoding="utf-8") as lines:
        steps = list(map(json.loads, lines))
    stages = {name: statistics.median(x[name] for x in steps) for name in ("sampling_seconds", "updating_seconds")}
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return stages | {"step_seconds": sum(stages.values()), "device_bytes": peak}


def with_trl(model: str, rows: Rows, run: Run, folder: str, cache: str, dtype: str) -> dict[str, float]:
    import datasets
    import torch
    import trl

    on_gpu = torch.cuda.is_available()
    settings = trl.GRPOConfig(
        folder,
        max_steps=run.steps,
        num_generations=run.group_size,
        per_device_train_batch_size=run.trl_batch,
        gradient_accumulation_steps=run.prompts * run.group_size // run.trl_batch,
        max_completion_length=run.new_tokens,
        learning_rate=1e-6,
        bf16=dtype == "bfloat16",
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(model, brevity, settings, datasets.Dataset.from_list(rows))
    seconds = trainer.train().metrics["train_runtime"] / run.steps
    trainer.save_model(f"{folder}/model")
    return {"step_seconds": seconds, "device_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0}


def main(library: str, model: str, prompts: str, cache: str, name: str = "smol", dtype: str = "bfloat16") -> None:
    run = RUNS[name]
    train = {"ours": with_softrl, "trl": with_trl}[library]
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in prompts_in(prompts, run.steps * run.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        figures = train(model, rows, run, f"{folder}/run", cache, dtype)
    peak = figures.pop("device_bytes") or 1000 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"tokens": sum(_lengths), "peak_gb": peak / 1e9, **figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
