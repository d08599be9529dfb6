"""Users' reward functions: what they are given, and what they may return."""

import asyncio
import inspect

import numpy as np
import pandas as pd
import pytest

import softrl_jax
from softrl_jax import UserError
from tests.support import series
from tests.text_support import DATA, SMALL, cats


def test_a_function_cannot_alter_what_another_call_sees(tiny_model, tmp_path):
    seen = []

    def vandal(prompts, completions, completion_ids, rule, trainer_state):
        for prompt, completion, ids, cell in zip(prompts, completions, completion_ids, rule, strict=True):
            seen.append((prompt.pop()["content"], completion.pop()["role"], bool(ids), cell["names"].pop()))
            ids.clear()
        prompts.clear()
        trainer_state.global_step = None
        return [0.0] * len(completions)

    data = [{"prompt": [{"role": "user", "content": "include cat"}], "rule": {"names": ["short"]}}]
    softrl_jax.train(tiny_model, data, [vandal, vandal], tmp_path, steps=2, **SMALL)
    assert seen == [("include cat", "assistant", True, "short")] * 128 and data[0]["rule"] == {"names": ["short"]}


def test_annotations_may_name_what_only_a_type_checker_imports(tiny_model):
    def typed(completions: Texts) -> Scores:  # noqa: F821
        return [1.0] * len(completions)

    def judge(prompt: Text, response: Text, criterion: Text) -> bool:  # noqa: F821
        return True

    assert softrl_jax.evaluate(tiny_model, DATA, typed, max_new_tokens=6, dtype="float32")["reward"] == 1
    assert softrl_jax.verifiers.from_function(judge).columns == ()
    assert "rewards" in inspect.signature(softrl_jax.train).parameters


def test_async_functions_wait_together(tiny_model):
    meeting = asyncio.Barrier(2)

    async def waits(completions):
        await asyncio.wait_for(meeting.wait(), 20)
        return [1.0] * len(completions)

    results = softrl_jax.evaluate(tiny_model, DATA, [waits, waits], max_new_tokens=6, dtype="float32")
    assert (results["reward"], results["reward_waits_0"], results["reward_waits_1"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1.0], "returned 1 rewards for 32 completions"),
        (lambda completions: 1.0, "must return a list of numbers"),
        (lambda completions: dict.fromkeys(range(32), 1.0), "not the dict"),
        (lambda completions: pd.DataFrame(np.ones((1, 32))), "not the DataFrame"),
        (lambda completions: "1" * 32, "not the str"),
        (lambda completions: [1e39] * 32, "an infinite reward"),
        (lambda completions: [None] * len(completions), "every reward of the last 10 steps is missing"),
        (lambda completions, answer: [], "'answer'.*columns are \\['word'\\]"),
    ],
)
def test_faulty_rewards_say_so(tiny_model, tmp_path, reward, message):
    with pytest.raises(UserError, match=message):
        softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=12, **SMALL)


def test_a_step_without_any_reward_does_not_end_the_run(tiny_model, tmp_path):
    def reward(completions, trainer_state):
        return [None] * len(completions) if trainer_state.global_step == 0 else cats(completions)

    result = softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=np.int64(3), profile=True, **SMALL)
    assert series(tmp_path, "grpo", "missing_rewards") == [1, 0, 0] and series(tmp_path, "grpo", "grad_norm")[0] == 0
    assert result.results["training_reward"]["first_tenth"] == series(tmp_path, "grpo", "reward")[1]
    assert list((tmp_path / "profile").rglob("*.xplane.pb"))


def test_a_reward_that_raises_saves_first_and_can_be_fixed(tiny_model, tmp_path):
    def reward(completions, trainer_state):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    with pytest.raises(UserError, match="'reward' raised ZeroDivisionError"):
        softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=3, **SMALL)
    assert (tmp_path / "checkpoints/grpo/2").exists()

    def reward(completions):
        return cats(completions)

    with pytest.raises(UserError, match="reward.code"):
        softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=3, **SMALL)
    softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=3, reward_was_fixed=True, **SMALL)
    softrl_jax.train(tiny_model, DATA, reward, tmp_path, steps=4, **SMALL)
    assert series(tmp_path, "grpo", "reward")[:2] == [0.5, 1]
