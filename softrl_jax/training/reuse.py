"""Finished phases, shared between runs: every mix starts from one fine-tuned model."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock

from softrl_jax.data.writing import plain, whole_lines, write_json_lines
from softrl_jax.training.checkpoints import Checkpoints
from softrl_jax.training.loop import Phase, train
from softrl_jax.training.optimizer import State
from softrl_jax.training.run_folder import Run

_PACKAGE = Path(__file__).parents[1]


def digest(*buffers: Any) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(buffer).digest() for buffer in buffers)).hexdigest()[:16]


def shelf(cache: Path, phase: str, settings: Any) -> Path:
    """Where a phase with these settings is kept. The key covers our source, so edited code trains afresh."""
    source = [path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))]
    return cache / phase / digest(json.dumps(plain(settings), sort_keys=True).encode(), *source)


def adopt(run: Run, phase: str, step: int, state: State, metrics: list[dict[str, Any]]) -> None:
    """Records in `run` a phase that was trained elsewhere, so that `train` finds it finished."""
    run.rewind(phase, None)
    for row in metrics:
        run.log(phase, row["step"], row)
    run.checkpoints(phase).save(step, state, {})


def train_once(phase: Phase, state: State, run: Run, folder: Path, profile: bool = False) -> State:
    """`train`, unless another run left this phase in `folder`. Either way the run's own folder ends up whole."""
    if jax.process_count() > 1:  # The hosts' caches are their own disks, which cannot hold a sharded checkpoint.
        return train(phase, state, run, profile)
    shared, metrics = Checkpoints(folder), folder / "metrics.jsonl"
    if shared.steps() and not run.checkpoints(phase.name).steps():
        logging.getLogger(__name__).info("%s: reusing the model in %s", phase.name, folder)
        adopt(run, phase.name, phase.steps, shared.restore(state)[1], whole_lines(metrics))
    # A phase resumed under edited code is not what that code would train, so it is not shared.
    fresh = not run.checkpoints(phase.name).steps()
    state = train(phase, state, run, profile)
    with FileLock(folder / ".lock"):
        if fresh and not shared.steps():
            write_json_lines(metrics, run.metrics(phase.name))
            shared.save(phase.steps, state, {})
    return state
