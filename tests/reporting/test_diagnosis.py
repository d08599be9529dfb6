import json

import numpy as np
import pytest

from softrl_jax.reporting.diagnosis import diagnose
from tests.support import ROOT


def run(chance, groups=8, size=8, seed=0, top=1.0, **others):
    """The rows of a run in which a reply earns `top` with chance[step], and otherwise 0."""
    passed = np.random.default_rng(seed).random((len(chance), groups, size)) < np.reshape(chance, (len(chance), -1, 1))
    columns = {"reward": top * passed.mean((1, 2)), "tied_groups": (passed.all(-1) | ~passed.any(-1)).mean(-1)}
    columns |= {"entropy": 1.0, "finished": 1.0, "completion_length": 30.0, **others}
    columns = {name: np.broadcast_to(values, len(chance)).tolist() for name, values in columns.items()}
    return [
        {"phase": "grpo", "step": step + 1, **{name: values[step] for name, values in columns.items()}}
        for step in range(len(chance))
    ]


def evaluated(rows, name, values):
    rows = [{"phase": "grpo", "step": 0}, *rows]
    for index, value in zip(np.linspace(0, len(rows) - 1, len(values)).astype(int), values, strict=True):
        rows[index] = rows[index] | {name: value}
    return rows


def names(rows):
    return [finding.name for finding in diagnose(rows)]


def ever_said(rows, every=5):
    return {name for count in range(0, len(rows) + 1, every) for name in names(rows[:count])}


def test_a_reward_that_is_never_earned_is_named_within_five_steps():
    rows = run(np.zeros(5))
    assert names(rows[:4]) == []
    ((name, message),) = diagnose(rows)
    assert name == "tied_groups" and "100% of them in steps 1 to 5" in message and "partial credit" in message


@pytest.mark.parametrize("chance", [0.003, 0.997, 1.0])
def test_prompts_that_are_too_hard_or_too_easy_from_the_start_tie(chance):
    assert names(run(np.full(60, chance))) == ["tied_groups"]


def test_prompts_that_are_each_always_right_or_always_wrong_tie():
    settled = np.random.default_rng(0).random((150, 8)) < 0.6
    assert names(run(np.concatenate([np.full((50, 8), 0.3), settled]), top=2.0)) == ["tied_groups"]


def test_learning_the_format_alone_is_not_solving_the_task():
    chance = np.minimum(np.linspace(0.2, 6, 200), 1)
    assert names(run(chance, top=2.0, reward_format=2 * chance, reward_correct=0.0)) == ["tied_groups"]


def test_ties_from_missing_rewards_are_put_down_to_them():
    assert "100% of the rewards are missing" in diagnose(run(np.zeros(20), missing_rewards=1.0))[0].message


@pytest.mark.parametrize("top", [1.0, 3.5])
@pytest.mark.parametrize("steps_to_solve", [4, 30, 150])
def test_a_task_that_gets_solved_is_healthy_throughout(top, steps_to_solve):
    chance = np.minimum(0.2 + 0.8 * np.arange(300) / steps_to_solve, 1)
    assert ever_said(run(chance, top=top, entropy=1.001 - chance)) == set()


def test_a_penalty_that_reaches_zero_is_solved_even_when_the_mixture_is_normalised():
    chance = np.minimum(np.linspace(0.2, 6, 200), 1)
    rows = run(chance, reward=0.0, reward_length=5 * (chance - 1), reward_format=chance, entropy=1.001 - chance)
    assert ever_said(rows) == set()


@pytest.mark.parametrize("seed", range(5))
def test_one_small_group_a_step_is_healthy_throughout(seed):
    assert ever_said(run(np.full(200, 0.5), groups=1, size=2, seed=seed)) == set()


def test_a_sparse_reward_that_is_taking_off_is_healthy():
    rows = run(np.linspace(0.001, 0.012, 200), groups=64)
    assert np.mean([row["tied_groups"] for row in rows[100:]]) > 0.9 and names(rows) == []


def test_cut_off_replies_are_named_until_they_recover():
    rows = run(np.full(80, 0.5), finished=np.repeat([0.02, 0.7], 40))
    assert names(rows[:40]) == ["cut_off"] and "98%" in diagnose(rows[:40])[0].message and names(rows) == []


def test_entropy_has_collapsed_only_once_the_reward_has_stalled():
    entropy = np.maximum(2 * 0.8 ** np.arange(100), 0.01)
    assert names(run(np.full(100, 0.4), entropy=entropy)) == ["entropy_collapse"]
    assert names(run(np.linspace(0.1, 0.7, 100), entropy=entropy)) == []
    assert names(run(np.full(100, 0.4), entropy=0.03)) == []  # A confident model, whose replies still differ.


def test_a_puzzle_model_may_have_little_entropy_a_token():
    entropy = np.maximum(0.8 ** np.arange(100), 0.02)
    assert names(run(np.full(100, 0.6), entropy=entropy, solve=0.6)) == []
    assert names(run(np.full(100, 0.6), entropy=entropy / 100, solve=0.6)) == ["entropy_collapse"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("oracle_item_pass", [131 / 256, 70 / 256]),
        ("oracle_item_pass", [0.6, 0.55, 0.5, 0.45, 0.4]),
        ("ifeval_prompt_strict", np.array([200, 260, 300, 290, 240, 190]) / 541),
        ("validation_reward", [2.0, 1.1]),
        ("held_out_reward_truth", [0.75, 0.0625]),
    ],
)
def test_a_held_out_figure_that_falls_is_named_only_if_the_reward_climbs(name, values):
    assert names(evaluated(run(np.linspace(0.3, 0.8, 100)), name, values)) == ["reward_hacking"]
    assert names(evaluated(run(np.full(100, 0.5)), name, values)) == []


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("aime_accuracy", [6 / 30, 3 / 30]),
        ("oracle_item_pass", [5 / 8, 3 / 8]),
        ("oracle_item_pass", [0.8123, 0.7931]),
        ("held_out_cut_off", [0.9, 0.0]),
        ("held_out_reward_brevity", [-3.0, -9.0]),
        ("verifier_balanced_accuracy", [0.9123, 0.6123]),
    ],
)
def test_a_fall_that_is_noise_or_is_no_harm_is_not_named(name, values):
    assert names(evaluated(run(np.linspace(0.3, 0.8, 100)), name, values)) == []


def test_a_flat_and_noisy_benchmark_is_seldom_taken_for_a_fall():
    rows, draws = run(np.linspace(0.3, 0.8, 40)), np.random.default_rng(0)
    found = [
        names(evaluated(rows, "aime_accuracy", draws.binomial(30, 0.3, count) / 30))
        for count in (2, 3, 5, 8, 20, 40)
        for _ in range(50)
    ]
    assert sum(map(len, found)) <= 3


def test_rows_may_hold_anything_that_a_run_logs():
    rows = [{"step": n, "reward": None, "entropy": np.nan, "tied_groups": np.ones(3), "note": "x"} for n in range(30)]
    assert names(rows) == names([]) == []
    assert names([{"step": n, "finished": np.float32(0), "loss": np.array(1.0)} for n in range(30)]) == ["cut_off"]


@pytest.mark.parametrize("folder", ["format_1", "format_1_sverl/run", "format_1_train/run"])
def test_short_stored_runs_get_no_finding(folder):
    assert names(list(map(json.loads, (ROOT / "tests" / folder / "metrics.jsonl").read_text().splitlines()))) == []


def test_a_judge_that_is_gamed_within_a_few_steps_has_climbed_too():
    rows = run(np.minimum(np.arange(1, 101) / 4, 1))
    assert names(evaluated(rows, "oracle_item_pass", [131 / 256, 70 / 256])) == ["reward_hacking"]
