import asyncio
import json
import re

import numpy as np
import pytest

import softrl_jax
from softrl_jax import UserError
from tests.support import ROOT, rows_of, series, stored_weights, write_rows

DATA = [{"prompt": f"include {word}", "word": word} for word in ("cat", "dog", "hen")]
SMALL = {"prompts": 4, "max_new_tokens": 6, "dtype": "float32", "learning_rate": 0.02}


def cats(completions, **kwargs):
    return [text.split().count("cat") for text in completions]


def test_the_readme_example_runs(tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    train = softrl_jax.train
    brief = {"steps": 1, "prompts": 1, "group_size": 4, "max_new_tokens": 8}
    monkeypatch.setattr(softrl_jax, "train", lambda *arguments, **options: train(*arguments, **options | brief))
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    assert np.isfinite(series(names["result"].model.removesuffix("/model"), "grpo", "loss")).all()
    assert re.search(r"\['\w", capsys.readouterr().out)


def test_it_learns_resumes_exactly_and_exports(tiny_model, tmp_path, command):
    result = softrl_jax.train(tiny_model, DATA, cats, tmp_path / "whole", steps=20, **SMALL)
    assert result.results["training_reward"]["last_tenth"] > result.results["training_reward"]["first_tenth"] + 2
    for steps in (7, 20):
        softrl_jax.train(tiny_model, DATA, cats, tmp_path / "parts", steps=steps, **SMALL)
    assert (stored_weights(tmp_path / "parts") == stored_weights(tmp_path / "whole")).all()

    data = write_rows(tmp_path / "data.jsonl", DATA)
    flags = f"--model={tmp_path}/whole", f"--data={data}", "--max_new_tokens=3"
    assert command("generate", *flags, f"--out={tmp_path}/out.jsonl") is None
    assert rows_of(tmp_path / "out.jsonl") == [{"prompt": row["prompt"], "response": "cat cat cat"} for row in DATA]
    assert "also an input" in command("generate", *flags, f"--out={data}")
    with pytest.raises(UserError, match="data.source"):
        softrl_jax.train(tiny_model, DATA[:2], cats, tmp_path / "whole", steps=20, **SMALL)


def test_trl_style_functions_with_lora_bootstrapping_and_benchmarks(tiny_model, tmp_path, command):
    calls = []

    async def judged(prompts, completions, completion_ids, word, log_metric, trainer_state, **kwargs):
        await asyncio.sleep(0)
        calls.append((prompts[0], completions[0], word[0], trainer_state.global_step))
        log_metric("seen", len(completion_ids))
        return [None if index == 1 else float(len(ids)) for index, ids in enumerate(completion_ids)]

    data = [{"prompt": [{"role": "user", "content": "include cat"}], "word": "cat"}]
    maths = write_rows(tmp_path / "maths.jsonl", [{"problem": "ant", "answer": "1"}])
    config = {"evaluation.benchmarks": [f"aime={maths}"], "evaluation.max_new_tokens": 4, "evaluate_every": 2}
    options = {"steps": 4, "lora_rank": 2, "beta": 0.1, "combine": "bootstrap", "micro_batches": 2, **SMALL}
    rewards = [judged, lambda completions: [2.0] * len(completions)]
    result = softrl_jax.train(tiny_model, data, rewards, tmp_path / "run", weights=[1, 0.5], config=config, **options)
    prompt, completion, word, step = calls[-1]
    assert (prompt, completion[0]["role"], word, step) == (data[0]["prompt"], "assistant", "cat", 3)
    assert result.results["scales"]["values"][1] == 0.5 and result.results["after"]["aime"]["accuracy"] == 0
    assert series(tmp_path / "run", "grpo", "missing_rewards") == [1 / 32] * 4
    assert series(tmp_path / "run", "grpo", "logged_seen") == [32] * 4
    assert len(series(tmp_path / "run", "grpo", "aime_accuracy")) == 3
    exported = (weights := tmp_path / "run/model/model.safetensors").read_bytes()
    weights.unlink()
    assert command("export", f"--workdir={tmp_path}/run") is None and weights.read_bytes() == exported


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1.0], "returned 1 rewards for 32 completions"),
        (lambda completions: 1.0, "must return a list of numbers"),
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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_generations": 4, "max_steps": 2}, "num_generations is group_size, max_steps is steps"),
        ({"data": {"train": DATA, "test": DATA}}, "keys \\['train', 'test'\\]; give one split"),
        ({"model": object()}, "a hub name or a folder"),
    ],
)
def test_habits_from_trl_get_a_hint(tiny_model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        softrl_jax.train(**{"model": tiny_model, "data": DATA, "rewards": cats, "workdir": tmp_path} | changes)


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
    assert series(tmp_path, "grpo", "reward")[:2] == [0.5, 1]


def test_a_long_prompt_is_refused_or_counted_but_never_cut(tiny_model, tmp_path):
    data = [*DATA, {"prompt": "ant " * 200, "word": "ant"}]
    with pytest.raises(UserError, match="row 4: the prompt is too long: 202 tokens"):
        softrl_jax.train(tiny_model, data, cats, tmp_path, steps=1, **SMALL)
    with pytest.raises(UserError, match="row 4: the prompt is too long"):
        softrl_jax.generate(tiny_model, data, max_new_tokens=4)
    softrl_jax.train(tiny_model, data, cats, tmp_path, steps=1, skip_long=True, **SMALL)
    assert json.loads((tmp_path / "results.json").read_text())["skipped_prompts"] == 1
