"""Soft-RLVR from end to end, on a tiny testbed."""

import json

import numpy as np
import pytest

from softrl_jax import cli
from softrl_jax.errors import UserError
from softrl_jax.jobs.evaluators import RewardEvaluator
from softrl_jax.recipes import instruct
from softrl_jax.verifiers import oracle
from tests.support import TINY_INSTRUCT, config_of, flags_of, rows_of, series, write_rows


def run(name, folder, changes=None):
    return instruct.job(config_of(name, TINY_INSTRUCT, changes)).run(str(folder))


def test_soft_rlvr_audits_first_and_logs_the_oracle_beside_the_verifier(command, tmp_path):
    assert command("audit", *flags_of("soft_rlvr", TINY_INSTRUCT, tmp_path)) is None
    report = json.loads((tmp_path / "audit.json").read_text())
    results = run("soft_rlvr", tmp_path)
    assert set(report["by_kind"]) == {"words:include", "words:avoid", "words:start", "words:end"}
    for stage in ("before", "after"):
        assert results[stage]["verifier_balanced_accuracy"] == report["overall"]["balanced_accuracy"]
        assert 0 < results[stage]["oracle_item_pass"] < 1 and 0 <= results[stage]["verifier_item_pass"] <= 1
    error = report["theory"]["checklist"]
    assert results["predicted_error"] == report["predicted_error"]
    assert error["variance"] is None or report["predicted_error"] == error["squared_bias"] + error["variance"]
    assert len(series(tmp_path, "grpo", "oracle_reward")) == len(series(tmp_path, "grpo", "reward")) == 4


def test_the_oracle_arm_rewards_the_true_pass_rate_and_learns(tmp_path):
    results = run("oracle", tmp_path, {"grpo.steps": 30, "grpo.learning_rate": 0.01, "checkpoint_every": 0})
    np.testing.assert_allclose(series(tmp_path, "grpo", "reward"), series(tmp_path, "grpo", "oracle_reward"), rtol=1e-5)
    assert results["after"]["oracle_item_pass"] > results["before"]["oracle_item_pass"]


@pytest.mark.slow
def test_the_hard_testbeds_verifier_starts_fair_and_leans_to_yes(tmp_path):
    config = cli.load_config("sverl_frozen:hard", {"grpo.steps": "0"})[0]
    before = instruct.job(config).run(str(tmp_path))["before"]
    assert 0.7 < before["verifier_balanced_accuracy"] < 0.85
    assert before["verifier_sensitivity"] > before["verifier_specificity"] + 0.2


def test_an_evaluation_that_fails_saves_the_step_and_is_made_up(tmp_path, monkeypatch):
    evaluate = RewardEvaluator.evaluate

    def failing(self, variables, step):
        if step:
            raise UserError("the judge is down")
        return evaluate(self, variables, step)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the judge is down"):
        patch.setattr(RewardEvaluator, "evaluate", failing)
        run("soft_rlvr", tmp_path)
    assert (tmp_path / "checkpoints/grpo/4").exists()
    results = run("soft_rlvr", tmp_path)
    assert series(tmp_path, "grpo", "oracle_item_pass") == [
        results[stage]["oracle_item_pass"] for stage in ("before", "after")
    ]
    assert len(series(tmp_path, "grpo", "loss")) == 4


def test_checklist_ablations_change_the_items_but_not_the_rules():
    jobs = [instruct.job(config_of(name, TINY_INSTRUCT)) for name in ("soft_rlvr", "poor_checklists")]
    plain, poor = (job.rewards[0].prepare(job.data.read().training) for job in jobs)
    assert [oracle.items_of(x.constraints) for x in poor] == [x.checklist for x in plain]
    assert sum(len(x.checklist) for x in poor) < sum(len(x.checklist) for x in plain)
    assert any(item not in oracle.items_of(x.constraints) for x in poor for item in x.checklist)


@pytest.mark.parametrize("source", ["testbed", "builtin", "file"])
def test_training_validation_and_held_out_prompts_are_apart(tmp_path, source):
    if source == "file":
        source = write_rows(tmp_path / "d.jsonl", [{"prompt": f"p{n}", "checklist": ["a"]} for n in range(200)])
    splits = instruct.job(
        config_of("oracle", TINY_INSTRUCT, {"data.source": source, "data.validation": 12})
    ).data.read()
    training, validation, held_out = ({example.text for example in split} for split in splits)
    assert (len(validation), len(held_out)) == (12, 16)
    assert not (training & validation or training & held_out or validation & held_out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verifier.kind": "remote", "warmup.steps": 0}, "there is no default"),
        ({"verifier.server.base_url": "http://me:secret@localhost/v1"}, "no credentials"),
        ({"verifier.template": "{response}"}, "needs {response} and {criterion}"),
        ({"verifier.template": "{response} {criterion} {reference}"}, "no value in a column named 'reference'"),
        ({"verifier.server.extra_body": "[1]"}, "must be a JSON object"),
        ({"verifier.min_votes": 2}, "every item would fail"),
        ({"data.source": "FILE"}, "the checklist is empty"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(command, tmp_path, changes, message):
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "ant", "checklist": []}, {"prompt": "bat", "checklist": ["a"]}])
    changes = {key: data if value == "FILE" else value for key, value in changes.items()}
    assert message in command("instruct", *flags_of("soft_rlvr", TINY_INSTRUCT, tmp_path / "run", changes))
    assert not (tmp_path / "run").exists() and len(rows_of(data)) == 2
