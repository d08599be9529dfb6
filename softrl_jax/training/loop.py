"""The one training loop: resume, advance, log, evaluate, checkpoint, and stop safely."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from softrl_jax.errors import Diverged, Interrupted, UserError
from softrl_jax.runtime import heap, interrupts
from softrl_jax.runtime.mesh import to_host
from softrl_jax.training import migrations
from softrl_jax.training.best import Best
from softrl_jax.training.checkpoints import NotSaved, is_finite
from softrl_jax.training.explaining import Explainer
from softrl_jax.training.optimizer import Metrics, State
from softrl_jax.training.run_folder import Run

log = logging.getLogger(__name__)
_NON_FINITE = "non-finite {} (try a lower learning rate)"


@dataclasses.dataclass
class Phase:
    name: str
    steps: int
    advance: Callable[[State, int, int], tuple[State, Metrics]]  # Takes steps [start, stop); returns mean metrics.
    checkpoint_every: int
    stride: int = 1  # Steps a call of `advance`, and so a logged row.
    evaluate: Callable[[State, int], Metrics] | None = None  # At the start, at the end, and every so often.
    evaluate_every: int = 0
    members: int = 1  # Of a sweep that trains as one program.
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)  # Host state, checkpointed as JSON.
    check: Callable[[State, int], str | None] = lambda state, step: None  # Why a state must not be kept, if so.
    before_save: Callable[[], None] = lambda: None
    best: Best | None = None


def train(phase: Phase, state: State, run: Run, profile: bool = False) -> State:
    """Runs a phase to its end from its newest checkpoint, or else from `state`, whose buffers it consumes."""
    checkpoints = run.checkpoints(phase.name)
    step = 0
    saved = None
    if checkpoints.steps():
        for leaf in jax.tree.leaves(state):
            leaf.delete()
        step, state, memory = checkpoints.restore(state)
        phase.memory.update(migrations.upgraded_memory(memory))
        saved = step
        log.info("%s: %s step %d", phase.name, "resuming from" if step < phase.steps else "finished at", step)
    run.rewind(phase.name, saved)
    explainer = Explainer(run, phase.name, enabled=phase.members == 1)

    def stop_if(fault: str | None) -> None:
        if fault:
            kept = "nothing was saved" if saved is None else f"the checkpoint of step {saved} stays"
            raise Diverged(f"{phase.name} stopped by step {step}: {fault}; {kept}")

    def save() -> None:
        nonlocal saved
        if saved != step:
            stop_if(None if phase.members > 1 or is_finite(state) else _NON_FINITE.format("weights"))
            stop_if(phase.check(state, step))
            phase.before_save()
            run.remove_model()  # It would be older than this checkpoint.
            run.upload()  # First, so that the metrics never lag behind a checkpoint.
            checkpoints.save(step, state, phase.memory | {"format_version": migrations.FORMAT_VERSION})
            saved = step

    @contextlib.contextmanager
    def saving_on_error() -> Iterator[None]:
        """A signal, or a reward or judge that fails, leaves the weights sound, so they are saved first."""
        try:
            yield
        except Diverged, NotSaved:
            raise
        except UserError as error:
            if not jax.tree.leaves(state)[0].is_deleted():
                save()
            if isinstance(error, Interrupted):
                message = f"stopped; the same command resumes {phase.name} from step {step}"
                raise Interrupted(message, error.signal_number) from None
            raise

    def save_if_alone() -> None:
        if jax.process_count() == 1:  # Several hosts save together, once they all know of the signal.
            save()

    def evaluation() -> Metrics:
        """Owed until it is done, so that one cut short by an outage is made up on resuming."""
        phase.memory["owes_evaluation"] = True
        metrics = to_host(phase.evaluate(state, step)) if phase.evaluate else {}
        del phase.memory["owes_evaluation"]
        if phase.best:
            phase.best.consider(step, metrics, phase.memory)
        return metrics

    def record(metrics: Metrics) -> None:
        run.log(phase.name, step, metrics)
        explainer.add(step, metrics)

    def keep_if_best() -> None:
        """After a checkpoint that says so. A resume then never goes back past it, and makes up an unfinished export."""
        if phase.best and phase.best.is_at(step, phase.memory):
            save()
            phase.best.export(state.trainable)

    if phase.evaluate and (saved is None or "owes_evaluation" in phase.memory):
        record(evaluation())
    keep_if_best()
    bar = tqdm(desc=phase.name, initial=step, total=phase.steps, disable=not run.leads or step >= phase.steps)
    with bar, interrupts.deferred(save_if_alone) as signals, saving_on_error():
        calls = 0
        usual_memory = None
        while step < phase.steps:
            # Aligned to absolute step numbers, so that a resume changes nothing.
            periods = phase.stride, phase.checkpoint_every, phase.evaluate_every
            stop = min(phase.steps, *(step - step % period + period for period in periods if period))
            calls = calls + 1
            started = time.perf_counter()
            with jax.profiler.trace(run.local / "profile") if profile and calls == 2 else contextlib.nullcontext():
                state, metrics = phase.advance(state, step, stop)
                metrics = to_host(metrics)
            seconds = (time.perf_counter() - started) / (stop - step)
            step = stop
            # In a sweep each metric is a vector, and training goes on while any member is finite.
            if not np.isfinite(metrics["loss"] + metrics["grad_norm"]).any():
                stop_if(_NON_FINITE.format("loss"))
            metrics |= {"seconds_per_step": seconds, "tokens_per_second": metrics.pop("tokens", np.nan) / seconds}
            evaluates = step == phase.steps or (phase.evaluate_every and step % phase.evaluate_every == 0)
            try:
                metrics |= evaluation() if evaluates else {}
            finally:
                record(metrics)
            stop_if(phase.check(state, step) if evaluates else None)
            keep_if_best()

            shown = [name for name in ("loss", "reward") if np.isfinite(metrics.get(name, np.nan)).any()]
            bar.set_postfix({name: f"{np.nanmean(metrics[name]):.3g}" for name in shown}, refresh=False)
            bar.update(step - bar.n)
            if calls == 2 and run.leads:  # The first call compiles.
                _announce(phase.name, seconds * (phase.steps - step))
            if caught := _on_any_host(signals):
                raise Interrupted("stopped by a signal", caught)
            if phase.checkpoint_every and step % phase.checkpoint_every == 0:
                save()
            usual_memory = heap.release_if_grown(usual_memory)
        save()
    explainer.diagnose()
    return state


def _announce(phase: str, seconds: float) -> None:
    hint = "; the config's :small size is made for a laptop" if seconds > 7200 else ""
    tqdm.write(f"{phase}: about {tqdm.format_interval(seconds)} to go{hint}")


def _on_any_host(signals: list[int]) -> int:
    mine = max(signals, default=0)
    return mine if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(mine)).max())
