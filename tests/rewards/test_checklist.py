"""`ChecklistReward`: its arithmetic on rubrics, what its judge is shown, and a judge that cannot be read."""

import subprocess
import sys

import numpy as np
import pytest

import softrl_jax
from softrl_jax import ChecklistReward, UserError, verifiers
from tests.support import ROOT, rows_of, series
from tests.text_support import DATA, HELD_OUT, SMALL, cats, mentions, with_rubric

REWARD = ChecklistReward(verifiers.from_function(mentions))
RUBRIC = [{"criterion": "cat", "points": 4}, {"criterion": "owl", "points": 1}, {"criterion": "dog", "points": -10}]


def test_called_as_trl_calls_it_with_text_or_messages():
    texts = ["cat owl", "cat dog", "<think>cat</think>owl", "<think>cat owl", " "]
    extras = {"completion_ids": [[1]] * 5, "trainer_state": object(), "log_metric": print, "note": "12345"}
    expected = pytest.approx([1, -1.2, 0.2, 0, 0])
    assert REWARD(prompts=["p"] * 5, completions=texts, rubrics=[RUBRIC] * 5, **extras) == expected
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    assert REWARD([[{"role": "user", "content": "p"}]] * 5, chats, checklist=[RUBRIC] * 5) == expected
    assert REWARD(["p", "p"], ["cat", "cat"], checklist=[["cat"], np.array(["owl"])]) == [1, 0]
    assert REWARD.__name__ == "checklist" and REWARD([], []) == []
    with pytest.raises(UserError, match="row 2: the checklist is empty or missing"):
        REWARD(["p", "q"], ["cat", "cat"], checklist=[["cat"], []])
    with pytest.raises(UserError, match="no policy to judge with"):
        ChecklistReward(verifiers.policy())(["p"], ["cat"], checklist=[["cat"]])


def test_in_another_trainer_it_starts_no_jax_backend(mock):
    script = f"""
from softrl_jax import ChecklistReward, verifiers
assert ChecklistReward(verifiers.remote("{mock.url}", "judge"))(["p"], ["r"], checklist=[["c"]]) == [1]
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=100).returncode == 0


def test_a_function_may_give_a_probability_a_reply_or_nothing_and_may_be_async():
    async def judge(prompt, response, criterion, answers):
        return answers[criterion]

    answers = {"a": 0.75, "b": "Final answer: No", "c": None, "d": np.True_}
    columns = {"checklist": [list(answers)], "answers": [answers]}
    assert ChecklistReward(verifiers.from_function(judge))(["p"], ["r"], **columns) == [0.5]
    assert ChecklistReward(verifiers.from_function(judge), item_score="probability")(["p"], ["r"], **columns) == [
        1.75 / 4
    ]
    with pytest.raises(UserError, match="a number from 0 to 1"):
        ChecklistReward(verifiers.from_function(lambda prompt, response, criterion: 7))(["p"], ["r"], **columns)


def test_a_template_reads_any_column_but_the_rules(mock):
    def reward(field):
        return ChecklistReward(verifiers.remote(mock.url, "judge", template=f"{{{field}}} {{response}} {{criterion}}"))

    ruled = {"instruction_id_list": [["keywords:existence"]], "kwargs": [[{"keywords": ["heron"]}]]}
    assert reward("reference_answer")(["p"], ["r"], **ruled, **{"Reference Answer": ["42"]}) == [1]
    assert mock.requests[0][0]["messages"][0]["content"].startswith("42 r ")
    with pytest.raises(UserError, match="holds the rules"):
        reward("kwargs")(["p"], ["r"], **ruled)


def test_a_sheet_with_one_criterion_a_row_is_one_prompt(tiny_model):
    rows = [{"prompt": "include cat", **item} for item in RUBRIC]
    results = softrl_jax.evaluate(tiny_model, rows, REWARD, max_new_tokens=6, dtype="float32")
    assert results["prompts"] == 1 and [x["weight"] for x in results["responses"][0]["items"]] == [4, 1, -10]


def test_a_judge_that_cannot_be_read_stops_the_run_early_and_is_shown(tiny_model, tmp_path):
    reward = ChecklistReward(verifiers.from_function(lambda prompt, response, criterion: "Réponse : Oui"))
    with pytest.raises(UserError, match="verdict on only 0 .* Réponse : Oui"):
        softrl_jax.train(tiny_model, with_rubric(DATA), reward, tmp_path, steps=50, **SMALL)
    assert len(series(tmp_path, "grpo", "loss")) <= 3
    with pytest.raises(UserError, match="verdict on only 0"):
        softrl_jax.evaluate(tiny_model, with_rubric(DATA[:1]), reward, max_new_tokens=6, dtype="float32")
    with pytest.raises(UserError, match="verdict on only 0"):
        softrl_jax.audit(reward.judge, [{"prompt": "p", "response": "r", "criterion": "c", "label": 1}])


def test_the_report_shows_a_missing_verdict_as_missing(tiny_model, tmp_path):
    reward = ChecklistReward(verifiers.from_function(lambda prompt, response, criterion: {"dog": True}.get(criterion)))
    softrl_jax.train(tiny_model, with_rubric(DATA), reward, tmp_path, steps=1, held_out=with_rubric(HELD_OUT), **SMALL)
    assert [item["passed"] for item in rows_of(tmp_path / "samples.jsonl")[0]["items"]] == [None, True]
    page = (tmp_path / "report.html").read_text()
    assert "No verdict: cat" in page and "No: cat" not in page and 'class="wrong">Yes: dog' in page


@pytest.mark.parametrize("status", [400, 500])
def test_one_bad_prompt_blocks_nothing_and_the_other_rewards_do_not_train_on_it_alone(
    tiny_model, tmp_path, mock, status
):
    mock.reply = lambda question: status if "<prompt>\ninclude hen" in question else "Yes"
    reward = ChecklistReward(verifiers.remote(mock.url, "judge", retries=0))
    softrl_jax.train(tiny_model, with_rubric(DATA), [reward, cats], tmp_path, steps=3, **SMALL)
    assert np.mean(series(tmp_path, "grpo", "missing_rewards")) == pytest.approx(1 / 3, abs=0.04)
    with pytest.raises(UserError, match="is missing|failed"):
        softrl_jax.evaluate(tiny_model, with_rubric(DATA[2:]), reward, max_new_tokens=6, dtype="float32")


def test_a_new_run_is_not_scored_by_an_earlier_judge_of_the_same_name(tiny_model, tmp_path, mock):
    reward = ChecklistReward(verifiers.remote(mock.url, "judge", concurrency=2))
    for verdict, expected in (("Yes", 1), ("No", 0)):
        mock.reply = lambda question, verdict=verdict: verdict
        softrl_jax.train(tiny_model, with_rubric(DATA), reward, tmp_path / verdict, steps=1, **SMALL)
        assert series(tmp_path / verdict, "grpo", "yes_rate") == [expected]


def test_a_step_logs_each_kinds_pass_rate_and_keeps_the_judges_words(tiny_model, tmp_path):
    replies = {"a": "Yes", "b": "No", "c": "Hm \ud83d " + "x" * 9000 + " Final answer: Yes", "d": "Not sure", "e": "No"}
    rubric = [
        {"criterion": "a", "points": 1, "category": "facts"},
        {"criterion": "b", "points": 1, "tags": ["facts", "hard"]},
        {"criterion": "c", "points": 1},
        {"criterion": "d", "points": 1},
        {"criterion": "e", "points": -1, "kind": "harm"},
    ]
    reward = ChecklistReward(verifiers.from_function(lambda prompt, response, criterion: replies[criterion]))
    softrl_jax.train(tiny_model, with_rubric(DATA, rubric), reward, tmp_path, steps=1, **SMALL)
    row = rows_of(tmp_path / "metrics.jsonl")[-1]
    rates = {name.removeprefix("criterion_pass/"): x for name, x in row.items() if name.startswith("criterion_pass/")}
    assert rates == {"facts": 0.5, "c": 1, "harm": 1} and row["missing_verdicts"] == 0.2
    *_, long, unsure, harm = rows_of(tmp_path / "samples.jsonl")[0]["verdicts"]
    assert harm == {"criterion": "e", "kind": "harm", "weight": -1, "passed": True, "score": 0, "judge_text": "No"}
    assert (unsure["passed"], unsure["score"], unsure["judge_text"]) == (None, None, "Not sure")
    assert len(long["judge_text"]) < 1010 and long["judge_text"].endswith("Final answer: Yes")
