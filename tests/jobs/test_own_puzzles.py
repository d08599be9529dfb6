"""Rewards, tasks and losses from a user's file."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from softrl_jax import UserError
from softrl_jax.jobs.cohorts import train_together
from softrl_jax.jobs.puzzle_trainer import PuzzleTrainer
from softrl_jax.jobs.puzzles import score_checkpoint
from softrl_jax.tasks.sudoku import Sudoku
from tests.puzzle_support import tiny_job, zebra
from tests.support import ROOT, finish, rows_of, series, start

SOURCE = Path(__file__).with_name("copying.py").read_text()


def own_keys(folder, old="", new=""):
    """Writes the user's file, with one edit, and returns the config keys that name its contents."""
    assert old in SOURCE
    path = folder / "mine.py"
    path.write_text(SOURCE.replace(old, new))
    return {
        "puzzles__task": f"{path}:Copying",
        "reward__functions": ("cells", f"{path}:agrees", f"{path}:malformed"),
        "reward__weights": (1, 0.5, -0.25),
        "grpo__loss": f"{path}:reinforce",
    }


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    tiny_job(**own_keys(folder)).run(str(folder / "run"))
    return folder / "run"


def test_a_users_task_rewards_and_loss_train_and_are_reported(own_run):
    results = json.loads((own_run / "results.json").read_text())
    assert {"test_accuracy", "order_score", "reward_cells", "reward_malformed"} < results["grpo"].keys()
    assert results["grpo"]["reward_agrees"] == results["scales"]["agrees"] == 1
    row = rows_of(own_run / "metrics.jsonl")[-1]
    terms = [row[f"reward_{name}"] * row[f"{name}_scale"] for name in ("cells", "agrees", "malformed")]
    assert row["reward"] == pytest.approx(np.dot(terms, [1, 0.5, -0.25]), rel=1e-5)
    assert row["twos"] == pytest.approx(2, rel=1e-4) and "kl" not in row and {"solve", "order"} < row.keys()
    sample = rows_of(own_run / "samples.jsonl")[0]
    assert sample["clues"] == [str(1000 + digit) for digit in sample["solution"][0]]
    assert list(sample["rewards"]) == ["solve", "order", "cells", "agrees", "malformed"]


@pytest.mark.slow
def test_a_sweep_over_weights_is_one_program(own_run, tmp_path, caplog):
    caplog.set_level("INFO", "softrl_jax")
    keys = own_keys(tmp_path)
    jobs = tiny_job(**keys | {"reward__weights": (0, 1, 0)}), tiny_job(**keys)
    folders = [f"{tmp_path}/members/{index}" for index in range(2)]
    assert train_together(list(zip(jobs, folders, strict=True)), str(tmp_path), 8) == {}
    assert "sft: training 1 member(s)" in caplog.text and "grpo: training 2 member(s)" in caplog.text
    assert series(folders[0], "grpo", "reward") == pytest.approx([1, 1, 1])
    for name in ("reward", "grad_norm"):
        assert series(folders[1], "grpo", name) == pytest.approx(series(own_run, "grpo", name), rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("np.arange(24)", "np.arange(24)[::-1]", "task.Copying.spelling"),
        ("rng.integers(8", "rng.integers(7", "task.Copying.generate"),
        ("    def describe", "    def read(self, path): ...\n\n    def describe", "task .its members."),
        ("cells < 0", "cells < 1", "reward malformed"),
        ("2.0", "3.0", "loss"),
    ],
)
def test_an_edited_function_is_refused_by_its_run(own_run, old, new, part):
    job = tiny_job(**own_keys(own_run.parent, old, new))
    with pytest.raises(UserError, match=f"other inputs: {part}"):
        job.run(str(own_run))
    if part.startswith("task"):
        with pytest.raises(UserError, match=part):
            score_checkpoint(job, str(own_run), None)


@pytest.mark.slow
def test_another_process_and_a_new_comment_resume_the_run(own_run):
    keys = own_keys(own_run.parent, "class Copying", "# A comment.\nclass Copying")
    assert "grpo: finished at step 6" in finish(start(*zebra(own_run, **keys), PYTHONHASHSEED="7"))


def test_an_edited_task_gets_its_own_puzzles_and_fine_tuned_model(tmp_path):
    def trainer(*edit):
        job = tiny_job(**own_keys(tmp_path, *edit))
        return PuzzleTrainer(job, job.compute.mesh())

    first = trainer()
    entry = first.sft_cache_entry()
    smaller = trainer("rng.integers(8", "rng.integers(7")
    assert (first.splits["train"].puzzles.solution.max(), smaller.splits["train"].puzzles.solution.max()) == (7, 6)
    assert entry != smaller.sft_cache_entry()
    assert entry != trainer("np.arange(24)", "np.arange(24)[::-1]").sft_cache_entry()
    assert entry == trainer("cells < 0", "cells < 1").sft_cache_entry()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "< 0).mean(-1)",
            "< 0).mean()",
            "must return an array [B, G] or [B, G, moves], here (8, 4) or (8, 4, 3), not shape ()",
        ),
        ("< 0).mean(-1)", "< 0).mean(-1).T", "not shape (4, 8)"),
        ("< 0).mean(-1)", "< 0)[:, :, 0].reshape(-1, 4)", "the reward 'malformed' must return"),
        ("return (answers.cells < 0).mean(-1)", "pass", "not NoneType"),
        ("(answers.cells < 0)", "np.asarray(answers.cells)", "the reward 'malformed' cannot be traced by JAX"),
        ("def describe", "def tell", "lacks describe"),
        ("return [str(clue) for clue in clues]", "return clues.words", "failed in describe: AttributeError"),
        ("class Copying:", "class Copying(dict):\n    def __init__(self, k): ...", "cannot be built: TypeError"),
        ("vocab_size = 25", "vocab_size = 24", "prompts must be from -1 to 23, not 24"),
        ("np.arange(24)", "(np.arange(24) // 2)", "tokens of its own"),
        ("reshape(3, 8, 1)", "reshape(3, 8)", "spelling must be integers [3, values, tokens a cell]"),
        ("digits, np.argsort", "digits + 8, np.argsort", "solution must be from 0 to 7"),
        ('np.argsort(digits, kind="stable")', "digits * 0", "order must name one or more cells, each once"),
        ("* log_probs).sum()", "* log_probs)", "grpo.loss must return a scalar"),
        ("weights, settings)", "weights)", "grpo.loss cannot be traced by JAX: TypeError"),
    ],
)
def test_a_fault_is_one_line_before_anything_is_trained(command, tmp_path, old, new, message):
    assert message in command(*zebra(tmp_path / "run", **own_keys(tmp_path, old, new)))
    assert not (tmp_path / "run").exists()


def test_a_task_is_given_the_settings_that_it_names(tmp_path):
    keys = {"puzzles__size": "4x4", "puzzles__max_clues": 5}
    assert tiny_job(puzzles__task="softrl_jax.tasks.sudoku:Sudoku", **keys).data.task.task == Sudoku(4, "compact", 5)
    factory = (
        "def make(max_clues, size=4):\n    assert (max_clues, size) == (5, 4)\n    return Copying()\n\n\ndef agrees"
    )
    own_keys(tmp_path, "def agrees", factory)
    assert tiny_job(puzzles__task=f"{tmp_path}/mine.py:make", **keys).data.task.shape == (1, 3)


def test_a_users_reward_cannot_take_a_built_in_ones_name(tmp_path):
    own_keys(tmp_path, "def agrees", "def order")
    job = tiny_job(reward__functions=("solve", f"{tmp_path}/mine.py:order"))
    assert [reward.metric for reward in job.rewards] == ["solve", "reward_mine_order"]


@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["puzzle_reward.py", "--toy", f"--workdir={tmp_path}"])
    example = runpy.run_path(str(ROOT / "examples/puzzle_reward.py"), run_name="__main__")
    assert "reward_right_until_wrong: 0." in capsys.readouterr().out
    assert len(series(tmp_path, "grpo", "right_until_wrong_scale")) == 1
    truth = np.arange(4)[None, None]
    moves = np.array([[[1, 0, 2, 3], [1, 1, 2, 3], [-1, 0, 1, 2]]])
    answers = example["Answers"](moves, moves, truth, truth, None)
    assert example["right_until_wrong"](answers).tolist() == [[1, 0.25, 0]]
