"""Runs that version 0.2.0 stored. `continued.jsonl` holds the metrics with which that version went on from them."""

import json
import runpy
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from softrl_jax import UserError, cli
from softrl_jax.policy import decoding, streaming
from softrl_jax.recipes import puzzle_config, settings, text_config
from softrl_jax.recipes.resuming import as_started
from softrl_jax.training import migrations
from softrl_jax.training.identity import Identity, require_same, stored_record
from tests.support import ROOT, flags_of, rows_of, series

SHIPPED = {row["name"]: row["config"] for row in rows_of(ROOT / "tests/format_1_configs.jsonl")}


@pytest.fixture
def draws_of_that_version(monkeypatch):
    """It took each row's noise from one array for the whole batch. With its samples, its figures must follow."""

    def draw_by_row(key, rows, drawn, logits, sampling):
        def of_row(row, count, logits):
            log_probs = jax.nn.log_softmax(logits / sampling.temperature)
            noise = jax.random.gumbel(jax.random.split(jax.random.fold_in(key, count))[1], (256, len(logits)))[row]
            token = (log_probs if sampling.greedy else log_probs + noise).argmax()
            return token, log_probs[token]

        return jax.vmap(jax.vmap(of_row))(rows, drawn, logits)

    monkeypatch.setattr(decoding, "draw_by_row", draw_by_row)
    monkeypatch.setattr(streaming, "decode", jax.jit(lambda *a: decoding.Decoding.decode(*a), static_argnums=0))


def assert_continued(fixture, names):
    expected, found = rows_of(fixture / "continued.jsonl"), rows_of(fixture / "run/metrics.jsonl")[-2:]
    assert [row["step"] for row in found] == [3, 4]
    for name in names:
        np.testing.assert_allclose([x[name] for x in found], [x[name] for x in expected], rtol=1e-3, atol=1e-6)


def test_a_zebra_run_opens_and_resumes(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/format_1", tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())["grpo"]
    config = flatten_dict(json.loads((folder / "config.json").read_text())["config"], sep=".")
    del config["data_digest"]
    assert command("evaluate", "--benchmark=zebra", f"--model={folder}", f"--workdir={tmp_path}/e") is None
    found = json.loads((tmp_path / "e/results.json").read_text())
    assert found["greedy_order_score"] == pytest.approx(stored["greedy_order_score"]) != 0
    assert command("zebra", *flags_of("mix_099", config, folder, {"grpo.steps": 40})) is None
    assert series(folder, "grpo", "step") == [0, 20, 40]


def test_a_train_run_goes_on_as_it_would_have(tmp_path, monkeypatch, draws_of_that_version):
    fixture = shutil.copytree(ROOT / "tests/format_1_train", tmp_path / "fixture")
    monkeypatch.chdir(fixture)
    script, stored = runpy.run_path("call.py"), json.loads((fixture / "run/results.json").read_text())
    (fixture / "run/model/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="data.source"):
        script["call"](4, data=script["DATA"][1:])
    results = script["call"](4).results
    assert_continued(fixture, ("loss", "reward", "grad_norm"))
    assert (results["before"], results["scales"]) == (stored["before"], stored["scales"])
    assert (fixture / "run/model/notes.txt").exists() and stored_record("run")["started_in"] == 1


def test_a_soft_sverl_run_goes_on_as_it_would_have_and_keeps_its_defaults(command, tmp_path, draws_of_that_version):
    fixture = shutil.copytree(ROOT / "tests/format_1_sverl", tmp_path / "fixture")
    flags, stored = (json.loads((fixture / name).read_text()) for name in ("flags.json", "run/results.json"))
    assert command("export", f"--workdir={fixture}/run") is None
    for steps in (2, 4):
        assert command("instruct", *flags_of("soft_sverl", flags, fixture / "run", {"grpo.steps": steps})) is None
        results = json.loads((fixture / "run/results.json").read_text())
        assert results["before"] == stored["before"] and "validation" not in results["after"]
        if steps == 2:
            assert results["oracle_item_pass_gain"] == pytest.approx(stored["oracle_item_pass_gain"])
    assert_continued(fixture, ("loss", "reward", "verifier_loss", "partition_penalty", "replay_size"))


@pytest.mark.parametrize(
    ("folder", "defaults"),
    [
        ("format_1", puzzle_config.defaults),
        ("format_1_train/run", text_config.api_defaults),
        ("format_1_sverl/run", text_config.defaults),
    ],
)
def test_every_key_that_was_added_has_a_migration(folder, defaults):
    upgraded = flatten_dict(stored_record(ROOT / "tests" / folder)["config"], sep=".")
    assert upgraded.keys() == settings.flatten(defaults()).keys()


def test_a_key_is_added_only_to_a_section_that_the_run_has():
    def upgraded(**sections):
        return migrations.upgraded_record({"format_version": 1, "config": {"recipe": "rewards", **sections}})["config"]

    assert upgraded(warmup={"steps": 2})["warmup"] == {"steps": 2, "depth": 0}
    assert "warmup" not in upgraded()


def stored_by_that_version(folder, config):
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"format_version": 1, "config": config}))
    return str(folder)


def test_a_run_of_any_shipped_config_goes_on_with_the_same_command(tmp_path):
    for name, stored in SHIPPED.items():
        folder = stored_by_that_version(tmp_path / name, stored)
        config = as_started(cli.load_config(name)[0], folder, ())
        require_same(folder, stored_record(folder), Identity(config.to_dict()))


def test_a_value_that_the_user_gives_is_not_taken_for_a_default(command, tmp_path):
    folder = stored_by_that_version(tmp_path, SHIPPED["sudoku:small"])

    def kept(overrides):
        config = as_started(cli.load_config("sudoku:small", overrides)[0], folder, overrides)
        return config.puzzles.encoding, config.grpo.steps

    assert kept({}) == ("compact", 200)
    assert kept({"grpo.steps": "800"}) == ("compact", 800)
    refusal = command("zebra", "--config=sudoku:small", f"--workdir={folder}", "--config.model.layers=1")
    assert "another config: model.layers (3 there, 1 now). Give" in refusal


def test_a_renamed_key_keeps_its_value_in_a_sweep_too(monkeypatch):
    monkeypatch.setattr(migrations, "CHANGES", [migrations.Change(2, ("puzzles",), "a.new", 0, renamed_from="a.old")])
    record = {"format_version": 1, "config": {"recipe": "sweep", "base": {"recipe": "puzzles", "a": {"old": 7}}}}
    assert migrations.upgraded_record(record)["config"]["base"]["a"] == {"new": 7}
