"""The time and the peak memory of a new process that takes one step of a tiny model on many prompts."""

import argparse
import csv
import itertools
import json
import os
import random
import re
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import softrl_jax

_TEMPLATE = "{% for m in messages %}{{ m.role }} : {{ m.content }} {% endfor %}assistant :"
_SUFFIXES = {"jsonl": ".jsonl", "csv": ".csv", "parquet": ".parquet", "dataset": ".arrow"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many_prompts")
    group.add_argument("--rows", type=int, default=1_000_000)
    group.add_argument("--characters", type=int, default=500, help="of a prompt, on average")
    group.add_argument("--source", choices=_SUFFIXES, default="jsonl")
    group.add_argument("--chat", action="store_true", help="a system message and a user's, in place of text")
    group.add_argument("--criteria", type=int, default=0, help="of each prompt's rubric, for a ChecklistReward")
    group.add_argument("--max_prompt_tokens", type=int, default=4096)
    group.add_argument("--tokenizer", help="a hub name or a folder, with at most 49,152 tokens (default: whole words)")


def run(folder: Path, flags: argparse.Namespace) -> None:
    path = folder / f"prompts{_SUFFIXES[flags.source]}"
    write(path, rows(flags.rows, flags.characters, flags.chat, flags.criteria))
    arguments = [_model(folder, flags.tokenizer), path, folder / "run", flags.criteria, flags.max_prompt_tokens]
    command = [sys.executable, "-m", "benchmarks.many_prompts", *map(str, arguments)]
    started = time.time()
    output = subprocess.check_output(command, env=os.environ | {"SOFTRL_CACHE": str(folder / "cache")})
    ended, peak = json.loads(output.splitlines()[-1])
    figures = {"file_gb": path.stat().st_size / 1e9, "seconds": ended - started, "peak_gb": peak}
    print(json.dumps({"rows": flags.rows} | {name: round(value, 2) for name, value in figures.items()}))


def rows(count: int, characters: int, chat: bool, criteria: int) -> Iterator[dict[str, Any]]:
    """No two prompts or criteria are alike. Their made-up words are as unevenly common as real ones."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(50_000)]
    corpus = " ".join(rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=1_000_000))

    def text(length: int) -> str:
        start = corpus.index(" ", rng.randrange(len(corpus) // 2))
        return corpus[start + 1 : corpus.index(" ", start + rng.randint(length // 2, 3 * length // 2))]

    for number in range(count):
        prompt: Any = f"Task {number}:\n{text(characters)}?"
        if chat:
            prompt = [{"role": "system", "content": "Answer with care."}, {"role": "user", "content": prompt}]
        row = {"id": number, "prompt": prompt, "answer": text(10), "topic": words[number % 20]}
        if criteria:
            row["rubric"] = [{"criterion": f"Says {text(50)}.", "points": rng.randint(1, 9)} for _ in range(criteria)]
        yield row


def write(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    import pyarrow.parquet

    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            for number, row in enumerate(rows):
                if not number:
                    writer.writerow(row)
                writer.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
    else:
        batches = iter(lambda: list(itertools.islice(rows, 1000)), [])
        table = pyarrow.Table.from_batches(map(pyarrow.RecordBatch.from_pylist, batches))
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path)
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as stream:
                stream.write_table(table)


def _model(folder: Path, tokenizer_name: str | None) -> str:
    import transformers

    from benchmarks.model_features import random_model

    model = random_model(folder, 1, hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name or model)
    tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE
    tokenizer.save_pretrained(model)
    return model


def _answered(completions: list[Any], answer: list[str]) -> list[int]:
    return [len(str(completion)) % len(wanted) for completion, wanted in zip(completions, answer, strict=True)]


def _train(model: str, path: str, workdir: str, criteria: str, max_prompt_tokens: str) -> None:
    """To the end of `train`, which also evaluates before and after its step, and exports the model."""
    data: Any = path
    if path.endswith(".arrow"):
        import datasets

        data = datasets.Dataset.from_file(path)
    rewards: list[Any] = [_answered]
    if int(criteria):
        judge = softrl_jax.verifiers.from_function(lambda prompt, response, criterion: len(response) % 2 == 0)
        rewards.append(softrl_jax.ChecklistReward(judge))
    options = {"steps": 1, "prompts": 2, "max_new_tokens": 8, "max_prompt_tokens": int(max_prompt_tokens)}
    softrl_jax.train(model, data, rewards, workdir, held_out=8, validation=8, config=options)
    # `getrusage` would count the peak of the parent, which has just written the data.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(json.dumps([time.time(), int(peak) * 1024 / 1e9]))


if __name__ == "__main__":
    _train(*sys.argv[1:])
