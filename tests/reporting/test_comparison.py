import pytest

from softrl_jax.reporting.comparison import differences, short_names
from tests.reporting.made_up_runs import HOSTILE, group, hostile_run, metrics, run_folder, write_rows
from tests.reporting.pages import Page
from tests.support import ROOT


@pytest.fixture
def compare(command, tmp_path):
    def page(*folders):
        assert command("compare", *folders, f"--out={tmp_path}/page.html") is None
        return Page(tmp_path / "page.html")

    return page


def test_names_are_as_short_as_tells_them_apart():
    assert short_names(["/x/a/run", "/x/b/run", "/x/c", "/y/x/a/run"]) == ["/x/a/run", "b/run", "c", "y/x/a/run"]


def test_settings_differ_by_value_or_by_being_absent():
    changed, partial = differences([{"a": 1, "b": 1, "c": None}, {"a": 1.0, "b": "1"}])
    assert (changed, partial) == ({"b": ["1", '"1"']}, {"c": ["null", "–"]})


def test_two_runs_are_overlaid_and_their_replies_are_matched_by_prompt(compare, tmp_path):
    groups = [group(1, "Early.", "Rain?"), group(2, "Only here.", "Snow?"), group(7, "Late.", "Rain?")]
    slow = run_folder(tmp_path / "slow", metrics(30), groups, rate=1e-6)
    fast = run_folder(tmp_path / "fast", metrics(20, finished=0.0), [group(3, "Wet.", "Rain?")], rate=1e-4)
    for folder, order in ((slow, "ab"), (fast, "ba")):
        write_rows(folder / "samples.jsonl", [{"prompt": x, "response": f"{x} by {folder.name}"} for x in order])
    text = compare(slow, fast).text
    assert "Settings that differ slow fast rate 1e-06 0.0001 Curves" in text
    assert "slow 160.0 fast 160.0" in text  # The last reply length of each.
    assert "slow 33% copied a by slow fast 33% copied a by fast" in text
    assert text.index("Late. (3)") < text.index("Wet. (3)") and "Early." not in text and "Snow?" not in text
    assert text.count("Nearly all replies are cut off") == 1


def test_stored_runs_of_different_kinds(compare):
    text = compare(*(ROOT / "tests" / name for name in ("format_1", "format_1_sverl/run", "format_1_train/run"))).text
    assert 'recipe "puzzles" "instruct" "rewards"' in text and "No two of the runs have stored replies" in text
    assert "B2 is with C2" in compare(ROOT / "tests/format_1").text


def test_a_sweep_stands_for_its_members(compare, tmp_path):
    run_folder(tmp_path / "s", recipe="sweep")
    for seed in (0, 1):
        run_folder(tmp_path / f"s/members/00{seed}", metrics(3), seed=seed)
    assert "s #000 s #001 seed 0 1" in compare(tmp_path / "s").text


def test_hostile_text_stays_text(compare, tmp_path):
    name = '"><img src=x onerror=window.ran=1>'
    page = compare(hostile_run(tmp_path / name, note=HOSTILE), hostile_run(tmp_path / "other", note=""))
    assert page.is_inert and "img" not in page.tags and name in page.text and f"Reward: {HOSTILE}" in page.text


def test_many_runs_with_huge_replies_fit(compare, tmp_path):
    groups = [group(step, "<" * 9000, f"Prompt {step}", kinds=()) for step in range(8)]
    page = compare(*(run_folder(tmp_path / str(seed), metrics(5), groups, seed=seed) for seed in range(8)))
    assert (tmp_path / "page.html").stat().st_size < 5_000_000 and "Prompt 0" in page.text
    assert "Texts and lists are shortened" in page.text and ("class", "s7") in page.attributes  # No line is dropped.


def test_only_its_own_page_is_replaced(command, compare, tmp_path):
    run = run_folder(tmp_path / "run", metrics(3))
    assert compare(run).text == compare(run).text
    for path in (tmp_path / "page.html", run / "metrics.jsonl"):
        path.write_text("mine")
        assert "not as softrl-jax wrote it" in command("compare", run, f"--out={path}") and path.read_text() == "mine"


def test_what_cannot_be_compared_is_named(command, tmp_path):
    out = f"--out={tmp_path}/page.html"
    assert f"{tmp_path}/none is not a run's folder" in command("compare", tmp_path / "none", out)
    assert "none of its members" in command("compare", run_folder(tmp_path / "s", recipe="sweep"), out)
    assert "33 runs" in command("compare", *(run_folder(tmp_path / str(n)) for n in range(33)), out)
    assert not (tmp_path / "page.html").exists()
