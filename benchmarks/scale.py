"""Through `train`: what long prompts and many prompts take, and what overlapping a slow judge gains."""

import json
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import softrl_jax
from benchmarks import many_prompts
from benchmarks.model_features import YesJudge, length_reward, random_model, random_text
from softrl_jax import cli
from softrl_jax.data.writing import whole_lines

_STEPS = 16


def train_on_long_prompts(folder: Path, tokens: int) -> None:
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = random_model(folder, 2, **shape, max_position_embeddings=2**17)
    prompts = [random_text(tokens, seed) for seed in range(2)]
    started = time.perf_counter()
    options = {"steps": 1, "prompts": 2, "max_new_tokens": 16, "max_prompt_tokens": tokens}
    softrl_jax.train(model, prompts, length_reward, folder / "run", config=options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        json.dumps(
            {"prompt_tokens": tokens, "peak_gb": round(peak, 2), "seconds": round(time.perf_counter() - started)}
        )
    )


def overlap(folder: Path) -> None:
    """The judge answers one request at a time, and takes as long over a batch as sampling and updating do."""
    model = random_model(folder, 3)
    lock = threading.Lock()
    data = [{"prompt": random_text(32, seed), "checklist": ["Is it short?"]} for seed in range(4 * _STEPS)]
    pace = {"seconds": 0.0}

    def answer_in_turn() -> None:
        with lock:
            time.sleep(pace["seconds"])

    def seconds(name: str, **options: object) -> float:
        """A step's mean, after the two that compile and start the judge."""
        reward = softrl_jax.ChecklistReward(softrl_jax.verifiers.remote(judge.url, "judge"))
        softrl_jax.train(model, data, reward, folder / name, steps=_STEPS, prompts=2, max_new_tokens=32, config=options)
        return float(np.mean([row["seconds_per_step"] for row in whole_lines(folder / name / "metrics.jsonl")[2:]]))

    with YesJudge(answer_in_turn) as judge:
        alone = seconds("instant")
        pace["seconds"] = alone / (2 * 8)
        in_turn = seconds("in turn")
        overlapped = seconds("overlapped", overlap=True)
    figures = {"without a judge": alone, "in turn": in_turn, "overlapped": overlapped, "gain": in_turn / overlapped}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("what", choices=("long_prompts", "many_prompts", "overlap"))
    parser.add_argument("--tokens", type=int, help="of each long prompt (default: 8,192, then 32,768)")
    many_prompts.add_flags(parser)
    flags = parser.parse_args()
    cli.set_up_jax()
    with tempfile.TemporaryDirectory() as folder:
        if flags.what == "overlap":
            overlap(Path(folder))
        elif flags.what == "many_prompts":
            many_prompts.run(Path(folder), flags)
        elif flags.tokens:
            train_on_long_prompts(Path(folder), flags.tokens)
        else:  # A process each, as a peak never falls.
            for tokens in (8192, 32768):
                subprocess.run(
                    [sys.executable, "-m", "benchmarks.scale", "long_prompts", f"--tokens={tokens}"], check=True
                )


if __name__ == "__main__":
    cli.run(main)
