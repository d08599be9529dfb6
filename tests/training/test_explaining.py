"""The report and the diagnosis while a phase runs, and the trackers."""

import contextlib
import importlib.util
import json
import os
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from softrl_jax.training import dashboards, explaining
from softrl_jax.training.best import Best
from softrl_jax.training.identity import Identity
from softrl_jax.training.loop import Phase, train
from softrl_jax.training.optimizer import State
from softrl_jax.training.run_folder import open_run
from tests.support import ROOT, series

SECRET = "sk-not-for-trackers"
CONFIG = {
    "seed": 7,
    "verifier": {"server": {"extra_body": json.dumps({"api_key": SECRET})}},
    "data": {"source": f"https://me:{SECRET}@example.invalid/rows"},
}


def run_phase(folder, steps, config=CONFIG, before_step=lambda step: None, finished=1.0):
    def advance(state, step, stop):
        before_step(step)
        return state, {"loss": float(stop), "grad_norm": 1.0, "finished": finished}

    with open_run(folder, Identity(config)) as run, explaining.reported(run):
        train(Phase("grpo", steps, advance, 0), State({"params": jnp.ones(2)}, None), run)


def test_the_report_is_refreshed_by_time_and_less_often_when_it_is_slow(tmp_path, monkeypatch):
    clock, written = SimpleNamespace(now=0.0), []

    def write_report(path, title):
        written.append(series(tmp_path, "grpo", "step")[-1])
        clock.now += 0.0 if len(written) < 2 else 1.0

    def take_ten_seconds(step):
        clock.now += 10

    monkeypatch.setattr(explaining, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(explaining, "write_report", write_report)
    run_phase(tmp_path, 20, before_step=take_ten_seconds)
    assert written == [3, 6, 16, 20]


def test_a_report_that_cannot_be_written_stops_nothing_and_hides_no_error(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(explaining, "REPORT_SECONDS", 0)
    monkeypatch.setattr(explaining, "write_report", lambda path, title: [][0])
    with pytest.raises(ZeroDivisionError):
        run_phase(tmp_path, 9, before_step=lambda step: 1 / (5 - step))
    assert series(tmp_path, "grpo", "step") == [1, 2, 3, 4, 5] and "could not write report.html" in caplog.text


@pytest.mark.parametrize(("finished", "times"), [(0.0, 1), (1.0, 0)])
def test_a_finding_is_said_once(tmp_path, monkeypatch, caplog, finished, times):
    monkeypatch.setattr(explaining, "TIME_SHARE", float("inf"))
    monkeypatch.setattr(explaining, "write_report", lambda path, title: None)
    run_phase(tmp_path, 30, finished=finished)
    said = [record.getMessage() for record in caplog.records if record.name == explaining.__name__]
    assert len(said) == times and all("cut off" in message for message in said)


@pytest.mark.parametrize(("figure", "step"), [("score", 2), ("-score", 4)])
def test_the_best_is_the_earliest_of_the_best_measured_after_the_start(figure, step):
    memory = {}
    for index, score in enumerate([9.0, float("nan"), 2.0, 2.0, 1.0, None]):
        Best(figure, print).consider(index, {"score": score}, memory)
    assert memory["best"]["step"] == step


def test_a_tracker_keeps_its_run_across_a_resume_gets_no_secret_and_may_fail(tmp_path, monkeypatch, caplog):
    runs, logged = [], []

    def log(phase, step, scalars):
        logged.append(scalars["grpo/loss"] / (3 - step))

    def start(run):
        runs.append(run)
        return SimpleNamespace(log=log, close=lambda: None)

    monkeypatch.setitem(dashboards._TRACKERS, "wandb", start)
    monkeypatch.setattr(explaining, "write_report", lambda path, title: None)
    for steps, trackers in ((1, ["wandb"]), (4, ["wandb"]), (5, ["none"])):
        run_phase(tmp_path, steps, CONFIG | {"report_to": trackers})
    assert len(runs) == 2 and runs[0] == runs[1] and runs[0].config == {"seed": 7, "report_to": ["wandb"]}
    assert logged == [0.5, 2] and caplog.text.count("wandb failed") == 1


def tracked_twice(tracker, folder):
    """In another process, as both libraries read the environment when they are imported."""
    if not importlib.util.find_spec(tracker):
        pytest.skip(f"{tracker} is not installed")
    script = f"""from tests.training.test_explaining import CONFIG, run_phase
for steps in (2, 3):
    run_phase({str(folder / "run")!r}, steps, CONFIG | {{"report_to": [{tracker!r}]}})"""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "TRACKIO_"))}
    ours |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    ours |= {name: str(folder / "kept") for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "TRACKIO_DIR")}
    (folder / "kept").mkdir()
    subprocess.run([sys.executable, "-c", script, f"--key={SECRET}"], env=ours, cwd=ROOT, check=True, timeout=100)
    files = [path for path in (folder / "kept").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    return files


@pytest.mark.slow
def test_wandb_offline(tmp_path):
    files = [path for path in tracked_twice("wandb", tmp_path) if path.suffix == ".wandb"]
    run_id = json.loads((tmp_path / "run/config.json").read_text())["id"]
    assert {path.name for path in files} == {f"run-{run_id}.wandb"}
    assert all(b"grpo/loss" in path.read_bytes() and b"seed" in path.read_bytes() for path in files)


@pytest.mark.slow
def test_trackio_offline(tmp_path):
    (file,) = [path for path in tracked_twice("trackio", tmp_path) if path.name == "softrl-jax.db"]
    with contextlib.closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT run_id, step, metrics FROM metrics ORDER BY step").fetchall()
    assert len({run for run, _, _ in rows}) == 1
    assert [(step, json.loads(metrics)["grpo/loss"]) for _, step, metrics in rows] == [(1, 1), (2, 2), (3, 3)]
