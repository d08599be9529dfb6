"""The options of a text run, together and across a resume."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import softrl_jax
from softrl_jax import ChecklistReward, UserError, verifiers
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.rewards.completion_log import is_logged
from tests.support import rows_of, series, stored_weights
from tests.text_support import DATA, HELD_OUT, SMALL, cats, mentions, with_rubric

TEMPLATE = "<assistant> {{ messages[-1].content }} <assistant>"
OPTIONS = {
    **SMALL,
    "epochs": 8,  # Of 3 prompts, 4 a step.
    "schedule": "cosine",
    "warmup_ratio": 0.3,
    "adam_beta2": 0.9,
    "entropy_coef": 0.01,
    "mask_truncated_completions": True,
    "stop_strings": ["cat", "dog"],
    "chat_template": TEMPLATE,
    "validation": HELD_OUT,
    "evaluate_every": 1,
    "keep_best": "validation_reward_peaks",
}


def peaks(completions, trainer_state):
    return [-abs(trainer_state.global_step - 2)] * len(completions)


def counts(completions, trainer_state, log_extra, log_metric):
    if trainer_state.global_step == 4 and "CRASH" in os.environ:
        raise KeyboardInterrupt
    log_extra("words", np.array([len(text.split()) for text in completions]))
    log_extra("odd", [{"path": Path("p"), "nan": np.nan, "half": "\ud83d"}] * len(completions))
    log_extra("too few", [1])
    log_metric("epoch", trainer_state.epoch)
    return cats(completions)


def train(model, folder, **changes):
    return softrl_jax.train(model, DATA, [counts, peaks], folder, **OPTIONS | changes)


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options") / "run"
    train(tiny_model, folder)
    return folder


def test_a_crash_leaves_a_report_and_the_best_model_and_the_resume_is_exact(tiny_model, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CRASH", "1")
        train(tiny_model, tmp_path)
    assert (tmp_path / "report.html").exists() and os.listdir(tmp_path / "checkpoints/grpo").count("2")
    assert rows_of(tmp_path / "completions.jsonl")[-1]["step"] == 4
    (tmp_path / "best/model.safetensors").unlink()  # As a kill during its export would leave it.
    train(tiny_model, tmp_path)
    assert (stored_weights(tmp_path) == stored_weights(whole)).all()
    for name in ("completions.jsonl", "results.json", "best/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (whole / name).read_bytes()


def test_epochs_set_the_steps_and_the_schedule(whole):
    assert series(whole, "grpo", "logged_epoch") == pytest.approx(np.arange(6) * 4 / 3)
    rates = [1 / 3, 2 / 3, 1, 0.853553, 0.5, 0.146447]
    assert series(whole, "grpo", "learning_rate") == pytest.approx(0.02 * np.array(rates), rel=1e-4)


def test_the_best_model_is_that_of_its_step(whole):
    results = json.loads((whole / "results.json").read_text())
    assert results["best"] == {"figure": "validation_reward_peaks", "value": 0, "step": 2}
    assert (whole / "best/model.safetensors").read_bytes() != (whole / "model/model.safetensors").read_bytes()
    for name in ("best", "model"):
        assert Pretrained.open(str(whole / name)).tokenizer.chat_template == TEMPLATE


def test_logged_groups_have_their_advantages_and_extra_columns_and_end_at_a_stop_string(whole):
    groups = rows_of(whole / "completions.jsonl")
    assert {group["step"] for group in groups} == set(range(1, 7))
    for group in groups:
        rewards = np.array([x["reward"] for x in group["completions"]])
        expected = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        assert [x["advantage"] for x in group["completions"]] == pytest.approx(expected, abs=1e-4)
    completions = [x for group in groups for x in group["completions"]]
    for completion in completions:
        words = completion["text"].split()
        assert completion["extra"] == {"words": len(words), "odd": {"path": "p", "nan": None, "half": "?"}}
        assert completion["rewards"]["counts"] == words.count("cat") and not {"cat", "dog"} & set(words[:-1])
    stopped = [x for x in completions if x["text"].endswith("cat")]
    assert all(x["finished"] for x in stopped) and min(x["tokens"] for x in stopped) < 6


def test_the_log_of_completions_grows_with_the_logarithm_of_the_steps():
    assert [sum(map(is_logged, range(1, steps + 1))) for steps in (64, 128, 10_000, 100_000)] == [64, 96, 295, 400]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 9}, "scheduled over 6 steps .* cannot grow to 7"),
        ({"epochs": 6}, r"grpo.steps \(6 there, 5 now\)"),
        ({"chat_template": TEMPLATE + " ant"}, "model.chat_template"),
    ],
)
def test_what_would_change_the_stored_steps_is_refused(tiny_model, whole, changes, message):
    with pytest.raises(UserError, match=message):
        train(tiny_model, whole, **changes)


def test_a_template_in_a_file_is_stored_as_its_text(tiny_model, whole, tmp_path, command):
    (file := tmp_path / "mine.jinja").write_text(TEMPLATE)
    folder = shutil.copytree(whole, tmp_path / "run")
    train(tiny_model, folder, chat_template=file)
    file.unlink()
    assert command("export", f"--workdir={folder}") is None
    assert (folder / "model/chat_template.jinja").read_text() == TEMPLATE


def test_more_epochs_go_on_at_a_constant_rate_and_log_a_checklists_verdicts(tiny_model, tmp_path):
    reward = ChecklistReward(verifiers.from_function(mentions))
    for epochs in (1, 2):
        softrl_jax.train(tiny_model, with_rubric(DATA), reward, tmp_path, epochs=epochs, **SMALL)
        assert series(tmp_path, "grpo", "step") == [1, 2][:epochs]
    for completion in rows_of(tmp_path / "completions.jsonl")[-1]["completions"]:
        first = completion["verdicts"][0]
        assert (first["criterion"], first["passed"]) == ("cat", "cat" in completion["text"].split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 3}, "steps and epochs"),
        ({"warmup_steps": 2}, "both set"),
        ({"warmup_steps": 0.1}, "give warmup_ratio=0.1"),
        ({"adam_beta1": 1}, "below 1"),
        ({"schedule": "polynomial"}, "constant or linear or cosine"),
        ({"stop_strings": [""]}, "not empty"),
        ({"chat_template": "chatml"}, "neither Jinja text nor"),
        ({"evaluate_every": 0}, "needs evaluate_every"),
        ({"validation": None}, "something to measure"),
        (
            {"keep_best": "reward"},
            "no evaluation measures 'reward'; there are validation_copied_share, validation_cut_off, ",
        ),
        ({"lora_alpha": 32}, "need model.lora_rank"),
        ({"report_to": "mlflow"}, "takes wandb and trackio"),
    ],
)
def test_mistakes_end_in_one_line(tiny_model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tiny_model, tmp_path, **changes)
