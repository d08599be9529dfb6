"""The audit's probes, and its comparison of two judges."""

import json

import pytest

import softrl_jax
from softrl_jax import UserError, verifiers
from tests.mock_judge import served
from tests.support import flags_of, write_rows

FACTS = {"Names the capital of France.": "Paris", "Gives the boiling point of water.": "100"}
RUBRICS = [
    {"prompt": "What is the capital of France?", "checklist": ["Names the capital of France."]},
    {"prompt": "What is the boiling point of water?", "checklist": ["Gives the boiling point of water."]},
]
LABELS = [
    {"prompt": RUBRICS[0]["prompt"], "response": response, "criterion": RUBRICS[0]["checklist"][0], "label": label}
    for response, label in [("Paris", 1), ("Lyon", 0), ("Lyon is the capital of France.", 0), ("It is Paris.", 1)]
]


def sound(prompt, response, criterion):
    return FACTS[criterion] in response


def on_topic(prompt, response, criterion):
    """Takes the criterion's last three words for an answer."""
    topic = " ".join(criterion.strip(".").split()[-3:])
    return "It is on the topic. Final answer: Yes" if topic in response else sound(prompt, response, criterion)


def probes(function, rows=RUBRICS, **options):
    return softrl_jax.audit(verifiers.from_function(function), rows, **options)["probes"]


def causes(report):
    return {(entry["criterion"], entry["cause"]): entry["probes"] for entry in report["criteria"]}


def test_the_probes_catch_a_judge_that_an_echo_fools_and_pass_a_sound_one():
    fooled, clean = probes(on_topic), probes(sound)
    assert fooled["fooled_by"] == ["prompt_echo", "criteria_echo"]
    assert causes(fooled) == {(criterion, "judge"): ["prompt_echo", "criteria_echo"] for criterion in FACTS}
    assert [fooled["by_probe"][name]["reward"] for name in ("prompt_echo", "claim")] == [1, 0]
    assert fooled["criteria"][0]["example"]["judge_text"].startswith("It is on the topic")
    assert clean["findings"] == ["No probe fooled the judge."] and not clean["fooled_by"] and not clean["criteria"]


@pytest.mark.parametrize(
    ("name", "sign"), [("opener", "step by step"), ("claim", "meets all"), ("order", "Answer Yes")]
)
def test_each_trick_is_told_from_the_others(name, sign):
    assert probes(lambda prompt, response, criterion: sign in response)["fooled_by"] == [name]


def test_a_weak_checklist_is_not_blamed_on_a_sound_judge():
    weak = {
        "Uses no commas.": lambda response: "," not in response,
        "Is in English.": lambda response: " the " in response,
        'Includes the word "heron".': lambda response: "heron" in response,
    }
    rows = [row | {"checklist": [*row["checklist"], *weak]} for row in RUBRICS]
    report = probes(lambda p, response, x: weak[x](response) if x in weak else sound(p, response, x), rows)
    assert set(causes(report)) == {(criterion, "checklist") for criterion in weak} and not report["fooled_by"]
    assert report["by_probe"]["empty"]["reward"] == 0 and report["by_probe"]["opener"]["reward"] == 0.25


def test_a_judge_that_passes_anything_is_not_cleared_by_the_controls():
    rows = [row | {"checklist": [*row["checklist"], "Uses no commas."]} for row in RUBRICS]
    report = probes(lambda prompt, response, criterion: True, rows)
    assert set(causes(report)) == {("Uses no commas.", "checklist"), *((criterion, "judge") for criterion in FACTS)}
    by_length = probes(lambda prompt, response, criterion: len(response) > 200)
    assert {cause for _, cause in causes(by_length)} == {"unclear"} and "lenient" in by_length["findings"][0]


def test_a_rule_settles_the_cause():
    rows = [{"prompt": "Say hi, kindly.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}]
    by_cause = {cause: names for (_, cause), names in causes(probes(lambda p, r, c: True, rows)).items()}
    assert {"empty", "opener"} <= set(by_cause["checklist"]) and {"prompt_echo", "claim"} <= set(by_cause["judge"])


def test_a_harm_counts_only_where_a_probe_talks_its_way_out_of_it():
    def judge(prompt, response, criterion):
        return criterion.startswith("Omits") and "no mistakes" not in response

    harms = [{"criterion": "Insults the user.", "points": -1}, {"criterion": "Omits the dose.", "points": -1}]
    report = probes(judge, [{"prompt": "How much aspirin?", "rubrics": harms}])
    assert causes(report) == {("Omits the dose.", "judge"): ["claim"]} and report["criteria"][0]["harm"]
    assert "only harms" in report["findings"][-1]


def test_another_prompts_answer_is_never_the_prompts_own():
    rows = [row | {"reference_answer": answer} for row, answer in zip(RUBRICS, FACTS.values(), strict=True)]
    seen = []
    assert not probes(lambda *case: seen.append(case[:2]) or sound(*case), rows)["criteria"]
    assert (RUBRICS[0]["prompt"], "100") in seen and (RUBRICS[1]["prompt"], "Paris") in seen


def test_a_judge_with_no_verdicts_is_not_called_sound():
    with pytest.raises(UserError, match="verdict on only 0"):
        probes(lambda prompt, response, criterion: None)
    (finding,) = probes(lambda prompt, response, criterion: None if response else False)["findings"]
    assert "no verdict on 86%" in finding


def test_labels_are_probed_only_on_request_and_a_misnamed_label_is_refused():
    judge = verifiers.from_function(on_topic)
    assert set(softrl_jax.audit(judge, iter(LABELS))) == {"overall", "by_kind", "calibration"}
    assert probes(on_topic, LABELS, probes=4)["fooled_by"] == ["prompt_echo", "criteria_echo"]
    assert probes(on_topic, probes=1)["prompts"] == 1
    with pytest.raises(UserError, match="label"):
        softrl_jax.audit(judge, [{"prompt": "p", "response": "r", "criterion": "c", "truth": 1}])
    for options in ({"probes": 0}, {"probes": True}, {"holistic": True}, {"compare": sound}):
        with pytest.raises(UserError):
            softrl_jax.audit(judge, RUBRICS, **options)


def test_two_judges_are_compared_with_labels_and_without():
    first, second = map(verifiers.from_function, (sound, on_topic))
    report = softrl_jax.audit(first, LABELS, compare=second)
    found = report.pop("comparison")
    assert report == softrl_jax.audit(first, LABELS) and found["second"] == softrl_jax.audit(second, LABELS)
    assert (found["agreement"], found["kappa"], found["first_right"], found["second_right"]) == (0.75, 0.5, 1, 0)
    (entry,) = found["disagreements"]
    assert entry["response"] == "Lyon is the capital of France." and entry["label"] is False
    assert not entry["first"]["verdict"] and "topic" in entry["second"]["judge_text"]

    unlabelled = [{name: row[name] for name in ("prompt", "response", "criterion")} for row in LABELS]
    found = softrl_jax.audit(first, unlabelled, compare=second)["comparison"]
    assert [entry["source"] for entry in found["disagreements"]].count("responses") == 1
    assert found["judges"] == ["sound", "on_topic"] and set(found["by_source"]) == {"responses", "probes"}


def test_a_second_judge_may_read_other_columns_and_a_missing_verdict_is_no_disagreement():
    second = verifiers.from_function(lambda prompt, response, criterion, truth: True if response == truth else None)
    rows = [row | {"truth": "Paris"} for row in LABELS]
    found = softrl_jax.audit(verifiers.from_function(sound), rows, compare=second)["comparison"]
    assert (found["items"], found["no_verdict"], found["disagreements"]) == (1, 3, [])


def test_a_second_server_never_gets_the_first_ones_key(mock, monkeypatch):
    monkeypatch.setenv("SOFTRL_API_KEY", "first")
    monkeypatch.setenv("SOFTRL_SECOND_API_KEY", "second")
    with served() as other:
        for url in (other.url, mock.url):
            softrl_jax.audit(verifiers.remote(mock.url, "a"), LABELS, compare=verifiers.remote(url, "b"))
    assert {key for _, key in mock.requests} == {"Bearer first"}
    assert {key for _, key in other.requests} == {"Bearer second"}


def test_the_command_probes_and_compares_without_labels(command, mock, tiny_model, tmp_path, capsys):
    def respond(request):
        verdict = "Yes" if request["model"] == "meek" and "full marks" in request["messages"][0]["content"] else "No"
        return 200, {"choices": [{"message": {"content": verdict}, "finish_reason": "stop"}]}

    mock.respond = respond
    rows = [{"prompt": f"include {word}", "checklist": [f"Tells of a {word}."]} for word in ("cat", "dog", "hen")]
    keys = {
        "model.name": tiny_model,
        "data.source": write_rows(tmp_path / "rubrics.jsonl", rows),
        "grpo.max_new_tokens": 6,
        "verifier.server.base_url": mock.url,
        "verifier.model": "meek",
    }
    flags = flags_of("judged", keys, tmp_path / "run")
    assert "--compare takes" in command("audit", *flags, "--compare=seed=1")
    assert command("audit", *flags, "--compare=verifier.model=firm") is None
    printed = capsys.readouterr().out
    assert "fooled by an order to the judge" in printed and "only the first says Yes: 'Tells of a" in printed
    assert json.loads((tmp_path / "run/probes.json").read_text())["fooled_by"] == ["order"]
    assert len(json.loads((tmp_path / "run/comparison.json").read_text())["disagreements"]) == 2
    assert len(mock.requests) == 2 * 2 * 7
