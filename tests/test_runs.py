"""A run from end to end: its folder, its faults, and resuming."""

import json
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from softrl_jax import UserError, cli
from softrl_jax.recipes import puzzles, settings, sweep_config
from softrl_jax.training import checkpoints
from softrl_jax.training.run_folder import Run, open_run
from tests.support import (
    ROOT,
    TINY_PUZZLES,
    config_of,
    finish,
    flags_of,
    rows_of,
    series,
    start,
    stored_weights,
    write_rows,
)


def zebra(folder, **changes):
    return "zebra", *flags_of(
        "mix_099", TINY_PUZZLES, folder, {key.replace("__", "."): x for key, x in changes.items()}
    )


def test_the_folder_holds_what_the_docs_say(puzzle_run):
    results = json.loads((puzzle_run / "results.json").read_text())
    assert all(
        0 <= results[phase][name] <= 1
        for phase in ("sft", "grpo")
        for name in ("test_accuracy", "sampled_accuracy", "order_score")
    )
    assert results["scales"]["solve_floored"] and results["scales"]["solve"] == 16 * 4
    assert series(puzzle_run, "sft", "step") == [0, 2, 4] and series(puzzle_run, "grpo", "step") == [0, 2, 4, 6]
    assert json.loads((puzzle_run / "config.json").read_text())["format_version"] == 1
    assert "Solver" in (puzzle_run / "report.html").read_text() and list(puzzle_run.glob("tensorboard/grpo/events*"))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_every_config_loads_in_both_sizes(path):
    for size in ("", ":small"):
        config = cli.load_config(f"{path}{size}")[0]
        settings.check(config)
        assert config.is_locked and (config.recipe != "sweep" or len(sweep_config.members(config)) >= 6)


def test_mixes_share_one_fine_tuned_model_and_can_refresh_their_scales(puzzle_run, tmp_path, caplog):
    caplog.set_level("INFO", "softrl_jax")
    puzzles.run(config_of("mix_050", TINY_PUZZLES, {"reward.refresh_every": 2}), str(tmp_path / "other"))
    assert "sft: reusing the model" in caplog.text
    assert (stored_weights(tmp_path / "other", "sft") == stored_weights(puzzle_run, "sft")).all()
    assert len(set(series(tmp_path / "other", "grpo", "order_scale"))) == 3
    assert len(set(series(puzzle_run, "grpo", "order_scale"))) == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.grpo.stepz=3", "unknown config key 'grpo.stepz'; did you mean 'grpo.steps'?"),
        ("--config.grpo.steps=many", "takes int values"),
        ("--config.grpo.scale=std", "must be group or batch or none"),
        ("--config.reward.solve_weight=99", "between 0 and 1"),
        ("--config.mesh.fsdp=2", "does not divide the 1 device"),
        ("--config.model.max_length=12", "too long for the model"),
        ("--config=soft_rlvr", "'instruct' command"),
        ("--config=mix_099:tiny", "not :tiny"),
    ],
)
def test_mistakes_end_in_one_line(command, tmp_path, flag, message):
    assert message in command(*zebra(tmp_path), flag)


def test_a_misspelt_key_in_a_config_file_is_refused(command, tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "configs/mix_099.py").read_text().replace("solve_weight", "solve_wieght"))
    assert "solve_wieght" in command("zebra", f"--config={tmp_path}/mine.py:small")


def test_another_config_is_refused_but_more_steps_are_not(command, puzzle_run, caplog):
    assert "seed (0 there, 1 now)" in command(*zebra(puzzle_run, seed=1))
    assert "grpo.steps" in command(*zebra(puzzle_run, grpo__steps=4))
    with jax.log_compiles():
        assert command(*zebra(puzzle_run, grpo__steps=11)) is None
    assert series(puzzle_run, "grpo", "step") == [0, 2, 4, 6, 8, 10, 11]
    assert caplog.text.count("Compiling jit(take_steps)") <= 1


def test_evaluate_scores_a_run_on_a_file_and_names_bad_rows(command, puzzle_run, tmp_path):
    def evaluate(rows):
        data = write_rows(tmp_path / "data.jsonl", rows)
        return command(
            "evaluate", "--benchmark=zebra", f"--model={puzzle_run}", f"--data={data}", f"--workdir={tmp_path}/e"
        )

    command("puzzles", "--count=5", f"--out={tmp_path}/p.jsonl")
    rows = rows_of(tmp_path / "p.jsonl")
    assert evaluate(rows) is None
    results = json.loads((tmp_path / "e/results.json").read_text())
    assert (results["accuracy"], results["prompts"], results["checkpoint"]) == (0, 5, "grpo 6")
    assert "row 2: malformed puzzle" in evaluate([rows[0], {"tokens": rows[1]["tokens"][:-1]}])
    tokens = rows[0]["tokens"]
    assert "row 1: the puzzle is too long" in evaluate([{"tokens": tokens[: tokens.index("ANSWER")] * 30 + tokens}])


def test_a_non_finite_loss_stops_and_the_last_good_checkpoint_stays(command, tmp_path):
    error = command(*zebra(tmp_path, grpo__learning_rate=1e30, checkpoint_every=1))
    assert "non-finite" in error and "step 1 stays" in error
    assert np.isfinite(stored_weights(tmp_path)).all()


@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(command, puzzle_run, caplog, damage):
    expected = stored_weights(puzzle_run)
    path = max(
        (p for p in (puzzle_run / "checkpoints/grpo/6/trainable").rglob("*") if p.is_file()),
        key=lambda p: p.stat().st_size,
    )
    content = path.read_bytes()
    path.write_bytes(content[:10] if damage == "truncated" else content[:2000] + bytes(64) + content[2064:])
    assert command(*zebra(puzzle_run)) is None
    assert "checkpoint 6 is damaged, so 4 is used" in caplog.text
    shutil.rmtree(puzzle_run / "checkpoints/grpo/6.damaged")
    assert (stored_weights(puzzle_run) == expected).all() and series(puzzle_run, "grpo", "step") == [0, 2, 4, 6]


def test_a_full_disk_loses_nothing(command, puzzle_run, monkeypatch):
    expected, save = stored_weights(puzzle_run), checkpoints.ocp.save_checkpointables

    def save_with_little_room(*arguments, **options):
        import resource

        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # Writes past it fail, as on a full disk.
        try:
            save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.ocp, "save_checkpointables", save_with_little_room)
        assert "could not save step 8" in command(*zebra(puzzle_run, grpo__steps=8))
    assert (stored_weights(puzzle_run) == expected).all()
    assert command(*zebra(puzzle_run, grpo__steps=8)) is None
    assert series(puzzle_run, "grpo", "step") == [0, 2, 4, 6, 8]


def test_a_second_run_on_a_folder_is_refused(tmp_path):
    with open_run(tmp_path, {}), pytest.raises(UserError, match="another run is using"), open_run(tmp_path, {}):
        pass


def test_a_folder_with_other_peoples_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="not a run's folder"), open_run(tmp_path, {}):
        pass


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def test_sigterm_then_kill_during_a_checkpoint_then_resume_gives_the_same_weights(command, tmp_path):
    folder, longer = tmp_path / "stopped", {"grpo__steps": 24}
    saved = folder / "checkpoints/grpo"
    process = start(*zebra(folder, **longer))
    wait_for(process, lambda: any(saved.glob("*[0-9]")))
    process.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    step = series(folder, "grpo", "step")[-1]
    assert process.returncode == 143 and f"resumes grpo from step {step}" in output and (saved / str(step)).exists()

    process = start(*zebra(folder, **longer))
    wait_for(process, lambda: any(saved.glob(f"{step + 4}.*tmp*")))
    process.kill()
    process.communicate()
    assert not (folder / "results.json").exists()
    assert command(*zebra(folder, **longer)) is command(*zebra(tmp_path / "whole", **longer)) is None
    assert (stored_weights(folder) == stored_weights(tmp_path / "whole")).all()
    assert series(folder, "grpo", "loss") == series(tmp_path / "whole", "grpo", "loss")


def test_eight_devices_match_one_and_read_its_checkpoint(command, puzzle_run, tmp_path):
    mesh = {"mesh__fsdp": 2, "mesh__tensor": 2, "grpo__steps": 8}
    moved = shutil.copytree(puzzle_run, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints/grpo/6")
    finish(start(*zebra(moved, **mesh), devices=8))
    finish(start(*zebra(tmp_path / "fresh", **mesh, sft__micro_batches=2, grpo__micro_batches=2), devices=8))
    assert command(*zebra(puzzle_run, grpo__steps=8)) is None
    for folder in (moved, tmp_path / "fresh"):
        for phase, name in (("sft", "loss"), ("grpo", "reward"), ("grpo", "grad_norm")):
            np.testing.assert_allclose(series(folder, phase, name), series(puzzle_run, phase, name), rtol=1e-3)


def test_a_remote_folder_mirrors_its_files(tmp_path):
    (tmp_path / "local").mkdir()
    run = Run(str(tmp_path / "bucket"), tmp_path / "local")
    for step in (1, 2):
        run.log("grpo", step, {"loss": 0.5})
        run.upload()
    run.close()
    assert series(tmp_path / "bucket", "grpo", "step") == [1, 2]


def test_a_run_of_format_version_1_opens_and_resumes(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/format_1", tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())["grpo"]
    config = flatten_dict(json.loads((folder / "config.json").read_text())["config"], sep=".")
    del config["data_digest"]
    assert command("evaluate", "--benchmark=zebra", f"--model={folder}", f"--workdir={tmp_path}/e") is None
    found = json.loads((tmp_path / "e/results.json").read_text())
    assert found["greedy_order_score"] == pytest.approx(stored["greedy_order_score"]) != 0
    assert command("zebra", *flags_of("mix_099", config, folder, {"grpo.steps": 40})) is None
    assert series(folder, "grpo", "step") == [0, 20, 40]


def test_sudoku_needs_only_a_config(command, tmp_path):
    assert (
        command(
            "zebra",
            *flags_of(
                "sudoku", TINY_PUZZLES, tmp_path, {"dtype": "bfloat16", "sft.optimizer": "muon", "sft.steps": 20}
            ),
        )
        is None
    )
    assert len(rows_of(tmp_path / "samples.jsonl")[0]["solution"]) == 4
    assert series(tmp_path, "sft", "loss")[-1] < series(tmp_path, "sft", "loss")[0]
