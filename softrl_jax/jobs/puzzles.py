"""Puzzles end to end: fine-tune from scratch, measure the scales, run GRPO on the mixed reward, report."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from softrl_jax.data.writing import write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.jobs import puzzle_checks
from softrl_jax.jobs.base import Headline, Results
from softrl_jax.jobs.puzzle_data import encode
from softrl_jax.jobs.puzzle_trainer import PuzzleSettings, PuzzleTrainer
from softrl_jax.reporting.intervals import wilson
from softrl_jax.runtime.mesh import make_mesh
from softrl_jax.tasks import grid_answers
from softrl_jax.tasks.user_task import UserTask
from softrl_jax.training import dashboards, reuse
from softrl_jax.training.explaining import reported
from softrl_jax.training.identity import Identity, stored_record
from softrl_jax.training.loop import Phase, train
from softrl_jax.training.optimizer import State
from softrl_jax.training.run_folder import checkpoints_of, open_run

log = logging.getLogger(__name__)
_HEADLINE = ("test_accuracy", "sampled_accuracy", "order_score", "validation_accuracy")


@dataclass(frozen=True)
class PuzzleJob(PuzzleSettings):
    config: Mapping[str, Any] = field(hash=False)  # Only for the record: nothing is computed from it.
    code_files: tuple[str, ...] = ()  # Those of the user's task, rewards and loss.

    def identity(self) -> Identity:
        puzzle_checks.check(self)
        dashboards.require_trackers(self.config)
        inputs = {"data": self.data.digest(), **_task_fingerprint(self)}
        for reward in self.rewards:
            inputs |= reward.fingerprint
        inputs |= self.grpo.loss_fingerprint()
        return Identity(self.config, inputs, (*self.data.files, *self.code_files))

    def run(self, workdir: str) -> Results:
        trainer = PuzzleTrainer(self, self.compute.mesh())
        with open_run(workdir, self.identity()) as run, reported(run):
            test = trainer.splits["test"]
            phase, state = trainer.phase("sft", [trainer.sft_member()])
            state = reuse.train_once(phase, state, run, trainer.sft_cache_entry(), self.compute.profile)
            results: Results = {"sft": trainer.score(state.trainable, test)[0] | _validated(phase, state)}
            log.info("after fine-tuning: %s", {name: round(results["sft"][name], 3) for name in _HEADLINE})

            member, scales = trainer.grpo_member(state.trainable)
            for name in (reward.name for reward in self.rewards if scales[f"{reward.name}_floored"]):
                log.warning("the fine-tuned model's mean %s reward is near 0, so it is floored at 1 / samples", name)
            phase, state = trainer.phase("grpo", [member])
            state = train(phase, state, run, self.compute.profile)
            results["grpo"], samples = trainer.score(state.trainable, test)
            results["grpo"] |= _validated(phase, state)
            results |= {"scales": scales, "baselines": grid_answers.order_baselines(test.arrays.order)}

            run.write("samples.jsonl", write_json_lines, samples)
            run.write("results.json", write_json, results)
        return results

    def headline(self, results: Results) -> Headline:
        before, after = ({name: results[phase].get(name) for name in _HEADLINE} for phase in ("sft", "grpo"))
        return Headline(before, after)


def score_checkpoint(job: PuzzleJob, run_folder: str, data: str | None) -> tuple[Results, list[dict[str, Any]]]:
    """The results and samples of a run's newest weights, on a file or else on the run's own test split."""
    _require_unchanged(run_folder, _task_fingerprint(job) | ({} if data else {"data": job.data.digest()}))
    trainer = PuzzleTrainer(job, make_mesh())  # The mesh that trained it may not fit this machine.
    trained_on = None
    if data:
        puzzles, places = trainer.task.read(data)
        split = encode(trainer.task, puzzles, job.architecture.max_length, places)
        if all(Path(name).exists() for name in job.data.files):
            fingerprints = trainer.task.fingerprints
            trained_on = np.isin(fingerprints(puzzles), fingerprints(trainer.splits["train"].puzzles))
    else:
        split = trainer.splits["test"]
    phase = "grpo" if checkpoints_of(run_folder, "grpo").steps() else "sft"
    step, variables = trainer.stored_weights(run_folder, phase)
    results, samples = trainer.score(variables, split, trained_on)
    accuracy = results.pop("test_accuracy")
    count = len(split.arrays.order)
    details = {"intervals": {"accuracy": wilson(accuracy, count)}, "prompts": count, "checkpoint": f"{phase} {step}"}
    return {"accuracy": accuracy, **results, **details}, samples


def _validated(phase: Phase, state: State) -> Results:
    """Settings are to be chosen by this, and not by the test accuracy."""
    assert phase.evaluate
    return {name: float(value) for name, value in phase.evaluate(state, phase.steps).items()}


def _task_fingerprint(job: PuzzleJob) -> dict[str, str]:
    return dict(job.data.task.fingerprint) if isinstance(job.data.task, UserTask) else {}


def _require_unchanged(run_folder: str, inputs: Mapping[str, str]) -> None:
    """Other data could move training puzzles into the test split, and another task could spell answers differently."""
    stored = (stored_record(run_folder) or {}).get("inputs", {})
    if changed := [key for key, value in inputs.items() if stored.get(key, value) != value]:
        raise UserError(f"{run_folder} was trained on other inputs: {changed[0]} has changed since")
