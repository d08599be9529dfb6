"""Scores a model, a puzzle run or a file of responses on a benchmark."""

from typing import Any

from ml_collections import ConfigDict

from softrl_jax.data.responses import read_responses
from softrl_jax.data.writing import write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.jobs.benchmarks import Benchmark, Scores
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.generation import Generation, respond
from softrl_jax.policy.loading import chat_options, load_for_inference
from softrl_jax.policy.thinking import answer_of
from softrl_jax.reporting.report import write_report
from softrl_jax.training.identity import Identity, stored_config
from softrl_jax.training.run_folder import RESULTS, open_run


def run(options: dict[str, Any], workdir: str) -> dict[str, Any]:
    """`options` are the command's flags."""
    identity = Identity(
        {"recipe": "evaluate", **options}, paths=[options[key] for key in ("model", "data", "responses")]
    )
    with open_run(workdir, identity, RESULTS) as folder:
        score = _score_puzzles if options["benchmark"] in ("zebra", "sudoku") else _score_text
        results, samples = score(options)
        folder.write("samples.jsonl", write_json_lines, samples)
        folder.write("results.json", write_json, results)
        folder.write("report.html", write_report, workdir)
    return results


def _score_text(options: dict[str, Any]) -> Scores:
    benchmark = Benchmark(options["benchmark"], options["data"])
    if not options["model"]:
        responses = read_responses(options["responses"], benchmark.examples, benchmark.suffix)
        replies = [[Reply([], text, answer_of(text), True) for text in texts] for texts in responses]
        return benchmark.score(replies, lengths_known=False)
    generation = Generation.from_flags(options)
    lm, variables = load_for_inference(options["model"], options["dtype"], **chat_options(options))
    return benchmark.score(respond(lm, variables, benchmark.prompts(), generation))


def _score_puzzles(options: dict[str, Any]) -> Scores:
    """A run's newest weights, on a file or else on the run's own test split."""
    from softrl_jax.jobs.puzzles import score_checkpoint
    from softrl_jax.recipes import puzzles

    name = options["benchmark"]
    folder = options["model"]
    if not folder:
        raise UserError(f"--benchmark={name} scores a trained run: give its folder as --model")
    stored = stored_config(folder)
    if stored["recipe"] != "puzzles" or stored["puzzles"]["task"] in {"zebra", "sudoku"} - {name}:
        raise UserError(f"{folder} is not a {name} run")
    return score_checkpoint(
        puzzles.job(ConfigDict(stored | {"mesh": {"fsdp": 1, "tensor": 1}})), folder, options["data"]
    )
