"""A run with a remote judge: its forecast, its logged usage, and stopping at a budget."""

import logging
import shutil

import numpy as np
import pytest

import softrl_jax
from softrl_jax import ChecklistReward, UserError, verifiers
from softrl_jax.rewards.sampling import sample_of
from tests.support import rows_of, series, stored_weights
from tests.text_support import DATA, HELD_OUT, SMALL, with_rubric


@pytest.fixture
def train(tiny_model, mock):
    mock.usage = {"prompt_tokens": 7, "completion_tokens": 3}
    mock.reply = lambda question: "Yes" if len(question) % 3 else "No"

    def run(folder, held_out=HELD_OUT, config=None, **options):
        reward = ChecklistReward(verifiers.remote(mock.url, "org/judge", **options))
        tests = with_rubric(held_out) or None
        softrl_jax.train(tiny_model, with_rubric(DATA), reward, folder, steps=2, held_out=tests, config=config, **SMALL)

    return run


@pytest.fixture
def shown(caplog):
    logger = logging.getLogger("softrl_jax")
    with caplog.at_level(logging.INFO, logger.name):
        logger.addHandler(caplog.handler)
        yield caplog
        logger.removeHandler(caplog.handler)


def spent(folder):
    return rows_of(folder / "judge_usage/org_judge.jsonl")[-1]


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_stopped_at_each_budget_ends_as_one_that_never_stopped(train, mock, tmp_path, shown, overlap):
    whole, stopped, config = tmp_path / "whole", tmp_path / "stopped", {"overlap": overlap}
    train(whole, config=config)
    total = len(mock.requests)
    assert "about 160 requests (128 for training, 32 for held-out prompts)" in shown.text and 140 < total <= 160
    for name, each in (("requests", 1), ("prompt_tokens", 7), ("completion_tokens", 3)):
        logged = series(whole, "grpo", f"judge_{name}") + series(whole, "grpo", f"evaluation_judge_{name}")
        assert sum(logged) == spent(whole)[name] == each * total

    mock.requests.clear()
    # In the first evaluation, in the second step, at the same budget again, and in the last evaluation.
    for budget, checkpoint in ((5, None), (100, "1"), (100, "1"), (total - 2, "2")):
        with pytest.raises(UserError, match=f"budget_requests is {budget}. Raise that"):
            train(stopped, config=config, budget_requests=budget)
        assert len(mock.requests) == spent(stopped)["requests"] == budget
        assert checkpoint is None or (stopped / "checkpoints/grpo" / checkpoint).is_dir()
    train(stopped, config=config, budget_tokens=10 * total)
    assert len(mock.requests) == total and not any(series(stopped, "grpo", "missing_verdicts"))
    np.testing.assert_array_equal(stored_weights(stopped), stored_weights(whole))


def test_what_was_spent_survives_a_kill_before_any_checkpoint(train, mock, tmp_path):
    def reply(question):
        if len(mock.requests) == 8:  # The folder as a kill at this moment would leave it.
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        return "Yes"

    mock.reply = reply
    with pytest.raises(UserError, match="budget"):
        train(tmp_path / "run", held_out=[], concurrency=1, budget_requests=10)
    with (tmp_path / "killed/judge_usage/org_judge.jsonl").open("a") as file:
        file.write('{"requests": 8, "prom')
    with pytest.raises(UserError, match="has used 10 requests and 100 tokens"):
        train(tmp_path / "killed", held_out=[], budget_requests=10)
    assert len(mock.requests) == 10 + 3


def test_the_forecast_counts_evaluations_and_scales_and_only_what_a_resume_has_left(train, mock, tmp_path, shown):
    config = {"evaluate_every": 1, "combine": "bootstrap", "scale_prompts": 5}
    for budget in (16 + 128 + 64 + 16, 0):
        with pytest.raises(UserError, match="budget"):
            train(tmp_path, config=config, budget_requests=budget)
    first, second = (line for line in dict.fromkeys(shown.messages) if "expect about" in line)
    assert "(128 for training, 128 for scales, 48 for held-out prompts)" in first and "may stop it first" in first
    assert "(64 for training, 16 for held-out prompts)" in second and "has used 224 requests" in second


def test_a_sample_reads_only_its_own_rows():
    sample = sample_of(range(10**12))
    assert len(set(sample)) == 512 and sample == sample_of(range(10**12)) and sample_of("abc") == ["a", "b", "c"]
