import asyncio
import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import softrl_jax
from softrl_jax import ChecklistReward, UserError, verifiers
from tests.support import ROOT, rows_of, series, stored_weights, write_rows
from tests.text_support import DATA, HELD_OUT, SMALL, WORDS, cats, mentions, with_rubric


@pytest.mark.slow
def test_the_readme_example_runs(tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    train = softrl_jax.train
    brief = {"steps": 1, "prompts": 1, "group_size": 4, "max_new_tokens": 8}
    monkeypatch.setattr(softrl_jax, "train", lambda *arguments, **options: train(*arguments, **options | brief))
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    assert np.isfinite(series(names["result"].model.removesuffix("/model"), "grpo", "loss")).all()
    assert re.search(r"\[['\"]\w", capsys.readouterr().out)


def brevity(completions, **kwargs):
    return [-len(text.split()) for text in completions]


def test_each_line_of_the_rubric_example(tiny_model, tmp_path, monkeypatch, mock):
    def reply(question):
        response, criterion = (
            re.search(f"<{tag}>(.*)</{tag}>", question, re.DOTALL)[1] for tag in ("response", "criterion")
        )
        return "Final answer: " + ("Yes" if mentions("", response, criterion) else "No")

    monkeypatch.chdir(tmp_path)
    mock.reply = reply
    write_rows("rubrics.jsonl", with_rubric(DATA))
    write_rows("test.jsonl", with_rubric(HELD_OUT))
    (tmp_path / "labels.csv").write_text(
        "prompt,response,criterion,label\np,cat,cat,Yes\np,dog,cat,No\np,owl,cat,Yes\n"
    )
    judge = verifiers.remote(mock.url, "openai/gpt-oss-20b", votes=3, concurrency=4)
    rewards = [ChecklistReward(judge), brevity]

    options = {"weights": [1, 0.1], "held_out": "test.jsonl", **SMALL}
    results = softrl_jax.train(tiny_model, "rubrics.jsonl", rewards, "runs/x", steps=10, **options).results
    before, after = results["before"], results["after"]
    assert after["reward"] == pytest.approx(after["reward_checklist"] + 0.1 * after["reward_brevity"], abs=1e-6)
    assert results["reward_gain"]["mean"] == pytest.approx(after["reward"] - before["reward"])
    assert after["reward"] > before["reward"] + 0.3
    low, high = results["reward_intervals"]["before"]
    assert low < before["reward"] < high

    as_trained = {"weights": [1, 0.1], "temperature": 1.0, "max_new_tokens": 6, "dtype": "float32"}
    assert softrl_jax.evaluate(tiny_model, "test.jsonl", rewards, **as_trained)["reward"] == before["reward"]
    assert softrl_jax.audit(judge, "labels.csv")["overall"]["balanced_accuracy"] == 0.75
    grid = {"learning_rate": [1e-6, 3e-6]}
    swept = softrl_jax.sweep(tiny_model, "rubrics.jsonl", rewards, "runs/s", grid=grid, seeds=[0], steps=1, **options)
    assert [member["results"]["before"]["reward"] for member in swept["members"]] == [before["reward"]] * 2
    assert ChecklistReward(judge)(prompts=["p"] * 2, completions=["cat", "dog"], checklist=[["cat"]] * 2) == [1, 0]


@pytest.mark.parametrize("kind", ["local", "warmed up", "policy"])
def test_a_model_on_the_same_devices_can_judge(tiny_model, tmp_path, kind):
    template = "{prompt} response {response} criterion {criterion} {word}"
    gold = [
        {"prompt": f"avoid {word}", "response": text, "criterion": "cat", "label": text == "cat", "word": word}
        for word in WORDS
        for text in ("cat", "dog")
    ]
    reward, config = ChecklistReward(verifiers.local(tiny_model, template=template), gold=gold), {}
    if kind == "warmed up":
        config = {"warmup.steps": 60, "warmup.learning_rate": 0.02, "warmup.batch_size": 8}
    if kind == "policy":
        reward = ChecklistReward(verifiers.policy(gold=gold, template=template))
        config = {"sverl.batch_size": 8, "monitor.enabled": False}
    results = softrl_jax.train(
        tiny_model, with_rubric(DATA), [reward, brevity], tmp_path, steps=2, config=config, **SMALL
    ).results
    assert results["before"]["verifier_balanced_accuracy"] == (1 if kind == "warmed up" else 0.5)
    assert len(series(tmp_path, "grpo", "verifier_loss")) == (2 if kind == "policy" else 0)


def test_validation_and_held_out_prompts_are_scored_throughout_and_never_trained_on(tiny_model, tmp_path):
    seen = set()

    def spy(prompts, completions):
        seen.update(prompts if len(prompts) == 32 else ())
        return cats(completions)

    data = [{"prompt": f"include {word}"} for word in WORDS] + [{"prompt": row["prompt"].title()} for row in HELD_OUT]
    options = {"held_out": HELD_OUT, "validation": [{"prompt": "include  ant"}, "avoid bat", "start ant"], **SMALL}
    results = softrl_jax.train(tiny_model, data, spy, tmp_path, steps=4, evaluate_every=2, **options).results
    assert seen == {f"include {word}" for word in WORDS[1:]} and results["excluded_prompts"] == 9
    for name, figures in (("held_out", results["after"]), ("validation", results["after"]["validation"])):
        assert len(logged := series(tmp_path, "grpo", f"{name}_reward")) == 3 and logged[-1] == figures["reward_spy"]
    assert (
        results["after"]["cut_off"] == np.mean([not row["finished"] for row in rows_of(tmp_path / "samples.jsonl")]) > 0
    )


def test_a_users_loss_replaces_grpos(tiny_model, tmp_path):
    def unlearn(log_probs, old_log_probs, reference_log_probs, advantage, weights, settings):
        return (weights * advantage[..., None] * log_probs).sum(), {"half": 0.5}

    results = softrl_jax.train(
        tiny_model, DATA, cats, tmp_path, steps=10, loss=unlearn, micro_batches=2, **SMALL
    ).results
    assert results["training_reward"]["last_tenth"] < results["training_reward"]["first_tenth"]
    assert series(tmp_path, "grpo", "half") == pytest.approx([0.5] * 10, rel=1e-5)
    with pytest.raises(UserError, match="grpo.loss"):
        softrl_jax.train(tiny_model, DATA, cats, tmp_path, steps=10, **SMALL)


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


def test_trl_style_functions_with_lora_bootstrapping_and_benchmarks(tiny_model, tmp_path):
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


def test_an_adapter_is_exported_as_the_base_plus_a_change_of_its_rank(tiny_model, tmp_path, command):
    def failing(completions, trainer_state):
        return cats(completions) if trainer_state.global_step < 20 else 1 / 0

    with pytest.raises(UserError, match="ZeroDivisionError"):
        softrl_jax.train(tiny_model, DATA, failing, tmp_path, steps=21, lora_rank=2, **SMALL | {"learning_rate": 0.1})
    assert not (tmp_path / "model").exists() and command("export", f"--workdir={tmp_path}") is None
    base, trained = (load_file(f"{folder}/model.safetensors") for folder in (tiny_model, tmp_path / "model"))
    ranks = {name: np.linalg.matrix_rank(trained[name] - base[name], 1e-5) for name in base}
    assert ranks == {name: 2 * name.endswith("_proj.weight") for name in base}
    sampled = {"temperature": 1.0, "samples": 32, "max_new_tokens": 6, "dtype": "float32"}
    before, after = (softrl_jax.evaluate(model, DATA, cats, **sampled)["reward"] for model in (tiny_model, tmp_path))
    assert after > before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_generations": 4, "max_steps": 2}, "num_generations is group_size, max_steps is steps"),
        ({"data": {"train": DATA, "test": DATA}}, "keys \\['train', 'test'\\]; give one split"),
        ({"batch_size": 4}, "training's batch_size is prompts"),
        ({"samples": 4}, "training's samples is group_size"),
        ({"name": "mine"}, "'model.name' is a record"),
        ({"held_out": DATA}, "every training prompt is also held out"),
        ({"held_out": 0.2}, "a number of prompts"),
        ({"weights": [0]}, "not all 0"),
        ({"rewards": ChecklistReward(verifiers.from_function(mentions))}, "row 1: the checklist is empty or missing"),
        ({"rewards": verifiers.from_function(mentions)}, "a function or a ChecklistReward"),
        ({"model": object()}, "a hub name or a folder"),
    ],
)
def test_mistakes_and_habits_from_trl_get_a_hint(tiny_model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        softrl_jax.train(**{"model": tiny_model, "data": DATA, "rewards": cats, "workdir": tmp_path} | SMALL | changes)


def test_a_long_prompt_is_refused_or_counted_but_never_cut(tiny_model, tmp_path):
    data = [*DATA, {"prompt": "ant " * 200, "word": "ant"}]
    with pytest.raises(UserError, match="row 4: the prompt is too long: 202 tokens"):
        softrl_jax.train(tiny_model, data, cats, tmp_path, steps=1, **SMALL)
    with pytest.raises(UserError, match="row 4: the prompt is too long"):
        softrl_jax.generate(tiny_model, data, max_new_tokens=4)
    softrl_jax.train(tiny_model, data, cats, tmp_path, steps=1, skip_long=True, **SMALL)
    assert json.loads((tmp_path / "results.json").read_text())["skipped_prompts"] == 1
