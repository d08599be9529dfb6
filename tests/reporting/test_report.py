import json
import shutil

import pytest

from softrl_jax.data.writing import write_json
from softrl_jax.reporting import pages, stored
from softrl_jax.reporting.report import write_report
from tests.reporting.made_up_runs import HOSTILE, group, hostile_run, metrics, run_folder, write_rows
from tests.reporting.pages import Page
from tests.support import ROOT


def report(folder, name="runs/one"):
    if not (folder / "config.json").exists():
        run_folder(folder)
    write_report(folder / "report.html", name)
    return Page(folder / "report.html")


def test_a_killed_run_is_explained_from_its_whole_lines(tmp_path):
    run_folder(tmp_path, metrics(40, finished=0.0), [group(1), group(40, "Write a line about rain.")])
    for name in ("metrics.jsonl", "completions.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write('{"step": 41, "prompt": "é'.encode()[:-1])
    text = report(tmp_path).text
    assert "Under way or stopped, at grpo step 40 of 10,000." in text
    assert text.index("Nearly all replies are cut off") < text.index("Curves")
    titles = ["Reward: checklist", "Reward: brevity", "held out", "Tied groups", "Replies cut off", "Missing scores"]
    assert all(x in text for x in [*titles, "Reply length", "Entropy", "Gradient norm", "Judge tokens a step"])
    assert "advantage +1.500 reward 0.750 7 tokens 83% copied Write a line about rain. (3)" in text
    assert "advantage -1.500 reward 0.000 7 tokens 0% copied cut off Rain taps the roof. (0)" in text


def test_a_folder_with_nothing_logged_yet_has_a_page(tmp_path):
    text = report(tmp_path).text
    assert "Config" in text and "Curves" not in text


def test_files_that_the_run_did_not_write_are_not_read(tmp_path):
    write_json(tmp_path / "config.json", {"config": {"recipe": "evaluate"}, "written": ["samples.jsonl"]})
    write_rows(tmp_path / "samples.jsonl", [{"prompt": "Rain?", "response": "Wet."}])
    for name in ("completions.jsonl", "comparison.json", "audit.json", "sweep.png"):
        write_rows(tmp_path / name, [{"mine": 1}, {"mine": 2}])
    text = report(tmp_path).text
    assert "Wet." in text and "Groups" not in text


def test_kinds_are_listed_from_the_lowest_pass_rate_with_the_judges_words(tmp_path):
    rows = [{"phase": "grpo", "step": n, "criterion_pass/tone": 0.9, "criterion_pass/facts": n / 20} for n in range(10)]
    text = report(run_folder(tmp_path, rows, [group(9, kinds=["facts"], words="The date is wrong.")])).text
    assert text.index("facts 0% → 45%") < text.index("The date is wrong.") < text.index("tone 90% → 90%")


def test_a_harm_that_is_found_and_a_missing_verdict_and_reward_read_as_such(tmp_path):
    logged = group(1, size=1)
    verdicts = [{"criterion": "Insults", "weight": -2, "passed": False}, {"criterion": "Rhymes", "passed": None}]
    logged["completions"][0] |= {"reward": None, "verdicts": verdicts}
    text = report(run_folder(tmp_path, groups=[logged])).text
    assert "Yes: Insults (a harm) No verdict: Rhymes" in text and "reward missing" in text and "Step 1 tied" in text


def test_the_judges_usage_is_the_last_total_of_each_ledger(tmp_path):
    (tmp_path / "judge_usage").mkdir()
    write_rows(tmp_path / "judge_usage/a.jsonl", [{"requests": 5}, {"requests": 1200, "prompt_tokens": 2_500_000}])
    write_rows(tmp_path / "judge_usage/b.jsonl", [{"requests": 34}])
    assert "judge requests 1,234 in all judge tokens in 2.5M in all" in report(tmp_path).text


def test_an_audit_shows_its_probes_and_where_two_judges_differ(tmp_path):
    case = {"prompt": HOSTILE, "response": HOSTILE, "criterion": HOSTILE}
    probes = {"findings": ["An echo fools it.", "Also this."], "fooled_by": ["echo"], "prompts": 4}
    probes["by_probe"] = {"echo": {"reward": 0.75, "passed": None}}
    probes["criteria"] = [{**case, "cause": "judge", "probes": ["echo"], "example": {**case, "judge_text": "Fine."}}]
    verdicts = {"first": {"verdict": False, "judge_text": "Too short."}, "second": {"verdict": True}, "label": None}
    judges = {"judges": [HOSTILE, "b"], "by_source": {"probes": {"agreement": 0.5}}, "by_kind": {}}
    write_json(tmp_path / "probes.json", probes)
    write_json(tmp_path / "comparison.json", judges | {"disagreements": [case | verdicts], "second": {}})
    page = report(tmp_path)
    assert page.is_inert and page.text.index("An echo fools it.") < page.text.index("Probes")
    assert all(x in page.text for x in ("echo 0.750 –", "Fine.", "Only the second says Yes", "The first: Too short."))


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("format_1", ["Finished at grpo step 20 of 20.", "Reward: solve", "Solver", "order score 0.241 0.238"]),
        ("format_1_sverl/run", ["No: avoid fox", "words:avoid 16 0.333 0.750", "Calibration", "0.000 ± 0.000"]),
        ("format_1_train/run", ["Reward: included", "Benchmarks", "brevity -3.000"]),
    ],
)
def test_runs_stored_by_the_first_format(tmp_path, folder, expected):
    shutil.copytree(ROOT / "tests" / folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "model"))
    text = report(tmp_path / "run").text
    assert [x for x in expected if x not in text] == []


def test_hostile_text_stays_text(tmp_path):
    page = report(hostile_run(tmp_path, note=HOSTILE), HOSTILE.replace("/", ""))
    assert page.is_inert and "img" not in page.tags
    assert f"Reward: {HOSTILE}" in page.text and f"No: Is the {HOSTILE} right?" in page.text


def test_a_long_run_with_huge_replies_fits_and_keeps_each_replys_end(tmp_path):
    huge = group(10_000, "<" * 50_000 + "The answer is 4.", size=32, kinds=list("abcdefghij"), words='"' * 4000)
    page = report(run_folder(tmp_path, metrics(10_000), [huge]))
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    assert page.text.count("The answer is 4.") >= 32 and "characters left out" in page.text


def test_lists_shrink_when_texts_can_shrink_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MOST_BYTES", 60_000)
    names = {f"metric {n}": 1.0 for n in range(100)}
    page = report(run_folder(tmp_path, metrics(3, **names), [group(1, size=64)]))
    assert (tmp_path / "report.html").stat().st_size <= 60_000 and "more replies are left out" in page.text


def test_only_the_groups_shown_are_parsed(tmp_path, monkeypatch):
    write_rows(tmp_path / "rows", ({"step": step} for step in range(1000, 10_001)))
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    assert [row["step"] for row in stored.spread_rows(tmp_path / "rows", 4)] == [1000, 4000, 7000, 10_000]
    assert len(parsed) == 4
    assert stored.spread_rows(tmp_path / "rows", 4, most_bytes=1) == [{"step": 10_000}]
