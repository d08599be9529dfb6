"""The loop's faults, and resuming, on a tiny puzzle run."""

import shutil
import signal

import numpy as np
import pytest

from softrl_jax.training import checkpoints
from tests.puzzle_support import zebra
from tests.support import series, start, stored_weights, wait_for


def test_a_non_finite_loss_stops_and_the_last_good_checkpoint_stays(command, tmp_path):
    error = command(*zebra(tmp_path, grpo__learning_rate=1e30, checkpoint_every=1))
    assert "non-finite" in error and "step 1 stays" in error
    assert np.isfinite(stored_weights(tmp_path)).all() and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_scheduled_puzzle_run_with_an_entropy_bonus_resumes_exactly_but_cannot_grow(command, tmp_path):
    options = {"grpo__schedule": "linear", "grpo__warmup_steps": 0, "grpo__entropy_coef": 0.1}
    assert command(*zebra(tmp_path, **options)) is None
    expected, rates = stored_weights(tmp_path), series(tmp_path, "grpo", "learning_rate")
    np.testing.assert_allclose(np.divide(rates, rates[0]), [1, 7 / 11, 3 / 11], rtol=1e-5)
    shutil.rmtree(tmp_path / "checkpoints/grpo/6")
    assert command(*zebra(tmp_path, **options)) is None and (stored_weights(tmp_path) == expected).all()
    assert "cannot grow to 8" in command(*zebra(tmp_path, **options, grpo__steps=8))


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
