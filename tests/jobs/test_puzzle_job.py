"""A puzzle run from end to end."""

import json
import shutil

import jax
import numpy as np
import pytest

from softrl_jax import UserError
from softrl_jax.jobs.puzzles import score_checkpoint
from softrl_jax.training.migrations import FORMAT_VERSION
from tests.puzzle_support import tiny_job, zebra
from tests.support import ROOT, TINY_PUZZLES, finish, flags_of, rows_of, series, start, stored_weights, write_rows


def test_the_folder_holds_what_the_docs_say(puzzle_run):
    results = json.loads((puzzle_run / "results.json").read_text())
    assert all(
        0 <= results[phase][name] <= 1
        for phase in ("sft", "grpo")
        for name in ("test_accuracy", "sampled_accuracy", "order_score")
    )
    assert results["scales"]["solve_floored"] and results["scales"]["solve"] == 16 * 4
    assert series(puzzle_run, "sft", "step") == [0, 2, 4] and series(puzzle_run, "grpo", "step") == [0, 2, 4, 6]
    assert json.loads((puzzle_run / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert "Solver" in (puzzle_run / "report.html").read_text() and list(puzzle_run.glob("tensorboard/grpo/events*"))


def test_mixes_share_one_fine_tuned_model_and_can_refresh_their_scales(puzzle_run, tmp_path, caplog):
    caplog.set_level("INFO", "softrl_jax")
    tiny_job(reward__solve_weight=0.5, reward__refresh_every=2).run(str(tmp_path / "other"))
    assert "sft: reusing the model" in caplog.text
    assert (stored_weights(tmp_path / "other", "sft") == stored_weights(puzzle_run, "sft")).all()
    assert len(set(series(tmp_path / "other", "grpo", "order_scale"))) == 3
    assert len(set(series(puzzle_run, "grpo", "order_scale"))) == 1


def test_another_config_is_refused_but_more_steps_are_not(command, puzzle_run, caplog):
    assert "seed (0 there, 1 now)" in command(*zebra(puzzle_run, seed=1))
    assert "grpo.steps" in command(*zebra(puzzle_run, grpo__steps=4))
    with jax.log_compiles():
        assert command(*zebra(puzzle_run, grpo__steps=11)) is None
    assert series(puzzle_run, "grpo", "step") == [0, 2, 4, 6, 8, 10, 11]
    assert caplog.text.count("Compiling jit(take_steps)") <= 1


def test_evaluate_scores_a_run_on_a_file_and_names_bad_rows(command, puzzle_run, tmp_path):
    def evaluate(rows):
        data = write_rows(tmp_path / "data.jsonl", rows)
        return command(
            "evaluate", "--benchmark=zebra", f"--model={puzzle_run}", f"--data={data}", f"--workdir={tmp_path}/e"
        )

    command("puzzles", "--count=5", f"--out={tmp_path}/p.jsonl")
    rows = rows_of(tmp_path / "p.jsonl")
    assert evaluate(rows) is None
    results = json.loads((tmp_path / "e/results.json").read_text())
    assert (results["accuracy"], results["prompts"], results["checkpoint"]) == (0, 5, "grpo 6")
    command("puzzles", "--count=3", "--split=train", f"--out={tmp_path}/p.jsonl")
    command("puzzles", "--count=2", "--split=test", f"--out={tmp_path}/q.jsonl")
    assert evaluate(rows_of(tmp_path / "p.jsonl") + rows_of(tmp_path / "q.jsonl")) is None
    results = json.loads((tmp_path / "e/results.json").read_text())
    # The run drew its own from the same seed, but discarded any with too many clues.
    assert (results["trained_on"], results["unseen_accuracy"]) == (2, 0)
    assert "row 2: malformed puzzle" in evaluate([rows[0], {"tokens": rows[1]["tokens"][:-1]}])
    tokens = rows[0]["tokens"]
    assert "row 1: the puzzle is too long" in evaluate([{"tokens": tokens[: tokens.index("ANSWER")] * 30 + tokens}])


@pytest.mark.parametrize("start_of", ["moved", pytest.param("fresh", marks=pytest.mark.slow)])
def test_eight_devices_match_one_and_read_its_checkpoint(command, puzzle_run, tmp_path, start_of):
    mesh = {"mesh__fsdp": 2, "mesh__tensor": 2, "grpo__steps": 8}
    alone, sharded = shutil.copytree(puzzle_run, tmp_path / "alone"), tmp_path / "sharded"
    if start_of == "moved":
        shutil.rmtree(shutil.copytree(puzzle_run, sharded) / "checkpoints/grpo/6")
    else:
        mesh |= {"sft__micro_batches": 2, "grpo__micro_batches": 2}
    finish(start(*zebra(sharded, **mesh), devices=8))
    assert command(*zebra(alone, grpo__steps=8)) is None
    for phase, name in (("sft", "loss"), ("grpo", "reward"), ("grpo", "grad_norm")):
        np.testing.assert_allclose(series(sharded, phase, name), series(alone, phase, name), rtol=1e-3)


@pytest.mark.slow
def test_sudoku_needs_only_a_config(command, tmp_path):
    assert (
        command(
            "zebra",
            *flags_of(
                "sudoku", TINY_PUZZLES, tmp_path, {"dtype": "bfloat16", "sft.optimizer": "muon", "sft.steps": 20}
            ),
        )
        is None
    )
    assert len(rows_of(tmp_path / "samples.jsonl")[0]["solution"]) == 4
    assert series(tmp_path, "sft", "loss")[-1] < series(tmp_path, "sft", "loss")[0]


def test_a_checkpoint_scores_as_its_run_did(puzzle_run):
    job = tiny_job()
    stored = json.loads((puzzle_run / "results.json").read_text())
    results, samples = score_checkpoint(job, str(puzzle_run), None)
    after = job.headline(stored).after
    assert list(after) == ["test_accuracy", "sampled_accuracy", "order_score", "validation_accuracy"]
    assert (results["accuracy"], results["order_score"]) == (after["test_accuracy"], after["order_score"])
    assert results["checkpoint"] == "grpo 6" and len(samples) == 16


def test_the_digest_of_the_data_is_that_of_format_version_1():
    stored = json.loads((ROOT / "tests/format_1/config.json").read_text())["config"]["data_digest"]
    path = str(ROOT / "tests/format_1/puzzles.jsonl")
    identity = tiny_job(puzzles__test_file=path).identity()
    assert identity.inputs == {"data": stored} and identity.paths == (path,)


def test_an_edited_file_is_refused_by_its_run_and_by_scoring(tmp_path):
    rows = rows_of(ROOT / "tests/format_1/puzzles.jsonl")
    job = tiny_job(puzzles__test_file=write_rows(tmp_path / "test.jsonl", rows * 2), grpo__steps=0)
    job.run(str(tmp_path / "run"))
    write_rows(tmp_path / "test.jsonl", rows[1:])
    with pytest.raises(UserError, match="data has changed"):
        job.run(str(tmp_path / "run"))
    with pytest.raises(UserError, match="data has changed"):
        score_checkpoint(job, str(tmp_path / "run"), None)
