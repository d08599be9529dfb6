"""Time each feature at a small and a large size, beside a peer where there is one, and against the machine's limits."""

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import psutil

from benchmarks import model_features
from benchmarks.measuring import Figure, machine_limits, seconds
from softrl_jax import cli
from softrl_jax.data.writing import whole_lines, write_json_lines
from softrl_jax.jobs.puzzle_trainer import PuzzleTrainer
from softrl_jax.recipes import evaluate, instruct, puzzles, sweep
from softrl_jax.runtime.mesh import make_mesh
from softrl_jax.tasks.instructions import generator

ROOT = Path(__file__).parents[1]


def command(*arguments: str) -> subprocess.Popen[bytes]:
    module = [sys.executable, "-m", f"experiments.{arguments[0]}", *arguments[1:]]
    return subprocess.Popen(module, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait(*arguments: str) -> float:
    """Runs a command, and returns its peak memory in GB. That is polled, as a child's own figure starts at ours."""
    running = command(*arguments)
    peak = 0
    while running.poll() is None:
        peak = max(peak, psutil.Process(running.pid).memory_info().rss)
        time.sleep(0.02)
    if running.returncode:
        raise RuntimeError(f"{arguments} ended with status {running.returncode}")
    return peak / 1e9


def logged(folder: Path, phase: str, name: str) -> float:
    """The median, without the first row, which compiles."""
    rows = [row[name] for row in whole_lines(folder / "metrics.jsonl") if row["phase"] == phase and name in row]
    return float(np.median(rows[1:]))


def puzzle_generation(folder: Path) -> Iterator[Figure]:
    for size, count in (("3x3", 20_000), ("3x3", 200_000), ("6x6", 200), ("6x6", 2000)):
        flags = f"--size={size}", f"--count={count}", f"--out={folder}/puzzles.jsonl"
        yield Figure(
            f"{count} {size} puzzles, whole command", seconds(functools.partial(wait, "puzzles", *flags), 0, 1)
        )


def fine_tuning(folder: Path) -> Iterator[Figure]:
    for name, steps in (("mix_099:small", 20), ("mix_099", 1)):
        config = cli.load_config(name, {"puzzles.train": "5000", "log_every": str(steps)})[0]
        trainer = PuzzleTrainer(puzzles.job(config), make_mesh())
        phase, state = trainer.phase("sft", [trainer.sft_member()])
        ends = []
        arrays = trainer.splits["train"].arrays
        for start in range(0, 4 * steps, steps):
            state = jax.block_until_ready(phase.advance(state, start, start + steps))[0]
            ends.append(time.perf_counter())
        tokens = config.sft.batch_size * ((arrays.prompts >= 0).sum(-1).mean() + 9 * trainer.task.spelling.shape[-1])
        work = 6 * tokens * 12 * config.model.layers * config.model.width**2
        yield Figure(f"a step of {name}", float(np.median(np.diff(ends))) / steps, operations=work)


def soft_sverl_step(folder: Path) -> Iterator[Figure]:
    brief = {
        "sft.steps": "40",
        "warmup.steps": "2",
        "gold.prompts": "64",
        "gold.held_out_prompts": "64",
        "grpo.steps": "8",
    }
    for prompts in (16, 160):
        config = cli.load_config(
            "soft_sverl:small", brief | {"grpo.prompts": str(prompts), "monitor.enabled": "False"}
        )[0]
        instruct.job(config).run(f"{folder}/{prompts}")
        yield Figure(f"testbed, {prompts} prompts", logged(folder / str(prompts), "grpo", "seconds_per_step"))


def long_runs(folder: Path) -> Iterator[Figure]:
    """Whole commands. Fine-tuning and warm-up are brief, and a first run puts them and the programs in the cache."""
    recipes = {
        ("zebra", "mix_099:small"): ["sft.steps=20", "grpo.prompts=16"],
        ("instruct", "soft_sverl:small"): ["sft.steps=40", "warmup.steps=40", "monitor.enabled=False"],
    }
    for (name, config), changes in recipes.items():
        for number, steps in enumerate((100, 100, 1000)):
            flags = [f"--config.{change}" for change in (*changes, f"grpo.steps={steps}")]
            started = time.perf_counter()
            peak = wait(name, f"--config={config}", f"--workdir={folder}/{name}{number}", *flags)
            if number:
                yield Figure(f"{config}, {steps} steps", time.perf_counter() - started, peak_gb=peak)


def scoring(folder: Path) -> Iterator[Figure]:
    text = "The river runs past the old mill, and we watch it from the bridge. " * 20
    for name, count in (("ifeval", 500), ("ifeval", 5000), ("math500", 100), ("math500", 1000)):
        rows = [
            {"key": index, "prompt": prompt, "response": f"{index} {text} \\boxed{{{index}/{count}}}"}
            | {"instruction_id_list": [item.kind for item in items], "kwargs": [item.arguments for item in items]}
            | {"answer": f"\\frac{{{index}}}{{{count}}}"}
            for index, (prompt, items) in enumerate(generator.generate(count, 1, with_content=False))
        ]
        write_json_lines(path := f"{folder}/rows.jsonl", rows)
        options = {"benchmark": name, "model": None, "data": path, "responses": path}
        yield Figure(
            f"{name}, {count} responses",
            seconds(functools.partial(evaluate.run, options, f"{folder}/{name}{count}"), 0, 1),
        )


def sweeps(folder: Path) -> Iterator[Figure]:
    """The GRPO step of seven mixes as one program. The peer is the same members one by one."""
    brief = {
        "seeds": "0",
        "together": "7",
        "sft.steps": "0",
        "grpo.steps": "15",
        "log_every": "5",
        "puzzles.train": "5000",
        "puzzles.test": "256",
    }
    for prompts in (8, 64):
        home = folder / str(prompts)
        changes = brief | {"grpo.prompts": str(prompts)}
        config = cli.load_config("sweep_mix:small", changes)[0]
        sweep.job(config).run(str(home))
        puzzles.job(config.base).run(str(home / "alone"))
        together, alone = (logged(home / name, "grpo", "seconds_per_step") for name in ("members/000", "alone"))
        yield Figure(f"a step of 7 members, {prompts} prompts", together, 7 * alone, "one by one")


def start_up(folder: Path) -> Iterator[Figure]:
    yield Figure("--help", seconds(functools.partial(wait, "zebra", "--help")))
    times = []
    for attempt in range(4):  # The first fills the caches.
        started = time.perf_counter()
        metrics = folder / f"{attempt}/metrics.jsonl"
        running = command("zebra", "--config=mix_099:small", f"--workdir={metrics.parent}", "--config.seed=99")
        while running.poll() is None and not any("loss" in row for row in whole_lines(metrics)):
            time.sleep(0.02)
        times.append(time.perf_counter() - started)
        running.kill()
        running.wait()
    yield Figure("cached :small, command to first 20 steps", float(np.median(times[1:])))


_ALL = puzzle_generation, fine_tuning, *model_features.ALL, soft_sverl_step, long_runs, scoring, sweeps, start_up
FEATURES = {feature.__name__: feature for feature in _ALL}


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    names = parser.parse_args().only
    cli.set_up_jax()
    limits = machine_limits()
    print(json.dumps({"bfloat16 GFLOP/s": round(limits.operations / 1e9), "memory GB/s": round(limits.bytes / 1e9)}))
    print("| feature | size | seconds | peer | share of limit |\n|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            figures = list(FEATURES[name](Path(folder)))
        print(*(f"| {name.replace('_', ' ')} | {figure.cells(limits)} |" for figure in figures), sep="\n", flush=True)


if __name__ == "__main__":
    cli.run(main)
