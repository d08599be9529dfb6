"""Where metrics go beside metrics.jsonl: TensorBoard, and the trackers that `report_to` names.

A tracker is sent numbers and settings, and never a prompt, a completion or anything about a judge's server.
"""

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from softrl_jax.errors import UserError, blaming
from softrl_jax.runtime import buckets
from softrl_jax.training.migrations import Record

log = logging.getLogger(__name__)
_PROJECT = "softrl-jax"
_NO_TRACKER = ("none", "tensorboard")  # As TRL's scripts say it. TensorBoard's files are always written.
_WITHHELD = ("verifier.server.", "model.chat_template_kwargs", "cache_dir")  # These can hold anything.
_ADDRESS_WITH_A_SECRET = re.compile(r"://\S*[@?]")


class _TrackedRun(NamedTuple):
    id: str  # The same after a resume.
    name: str
    in_sweep: bool
    config: dict[str, Any]


class _Wandb:
    def __init__(self, run: _TrackedRun) -> None:
        import wandb

        # As in TRL, a run that the user's script has opened is logged to, and left open.
        self._is_ours = wandb.run is None or run.in_sweep
        # It would otherwise upload the command line, the output and the code, any of which may hold a key.
        private = wandb.Settings(x_disable_meta=True, console="off", save_code=False, disable_git=True)
        self._run: Any = wandb.run
        if self._is_ours:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", _PROJECT),
                name=os.environ.get("WANDB_NAME", run.name),
                id=run.id,
                resume="allow",
                reinit="create_new",
                settings=private,
            )
        self._run.config.update(run.config, allow_val_change=True)
        self._phases: set[str] = set()

    def log(self, phase: str, step: int, scalars: dict[str, float]) -> None:
        # Its own step can only rise, but each phase starts from 0, and a resume may go back.
        if phase not in self._phases:
            self._phases.add(phase)
            self._run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
        self._run.log(scalars | {f"{phase}/step": step})

    def close(self) -> None:
        if self._is_ours:
            self._run.finish()


class _Trackio:
    def __init__(self, run: _TrackedRun) -> None:
        import trackio

        # It resumes by name, so two folders of one name must differ.
        project = os.environ.get("TRACKIO_PROJECT", _PROJECT)
        name = f"{run.name}-{run.id[:8]}"
        # It sends the command line, which may hold a key, with the first row. Its monitors could write that row.
        monitors = {"auto_log_cpu": False, "auto_log_gpu": False}
        self._run = trackio.init(project=project, name=name, config=run.config, resume="allow", embed=False, **monitors)
        self._run.config.pop("_Command", None)

    def log(self, phase: str, step: int, scalars: dict[str, float]) -> None:
        self._run.log(scalars, step=step)

    def close(self) -> None:
        self._run.finish()


_TRACKERS: dict[str, Callable[[_TrackedRun], _Wandb | _Trackio]] = {"wandb": _Wandb, "trackio": _Trackio}


def _trackers_in(config: Mapping[str, Any]) -> list[str]:
    return [name for name in dict.fromkeys(config.get("report_to", ())) if name not in _NO_TRACKER]


def require_trackers(config: Mapping[str, Any]) -> None:
    for name in _trackers_in(config):
        if name not in _TRACKERS:
            raise UserError(f"config key 'report_to' takes {' and '.join(_TRACKERS)}, not {name!r}")
        if importlib.util.find_spec(name) is None:
            raise UserError(f"report_to names {name}, which is not installed: pip install 'softrl-jax[{name}]'")


def shareable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's dotted keys, without those that might hold a secret."""
    return {
        key: value
        for key, value in flatten_dict(dict(config), sep=".").items()
        if not key.startswith(_WITHHELD) and not _ADDRESS_WITH_A_SECRET.search(str(value))
    }


class Dashboards:
    """One run's, on the first host. A tracker that fails once it has started is dropped, and training goes on."""

    def __init__(self, run_folder: str, boards: Path) -> None:
        self._run_folder = run_folder
        self._boards_folder = boards
        self._boards: dict[str, Any] = {}
        self._trackers: dict[str, _Wandb | _Trackio] = {}
        self._failed: set[str] = set()

    def start(self, phase: str, step: int, record: Record) -> None:
        """Before a phase logs from `step` on."""
        self._board(phase, purge_step=step)
        for name in _trackers_in(record.get("config", {})):
            if name not in self._trackers:
                with blaming(f"report_to: {name} could not start:"):
                    self._trackers[name] = _TRACKERS[name](self._tracked(record))

    def log(self, phase: str, step: int, metrics: Mapping[str, Any]) -> None:
        scalars = {f"{phase}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        for name, value in scalars.items():
            self._board(phase).add_scalar(name, value, step)
        for name in self._trackers.keys() - self._failed:
            self._attempt(name, self._trackers[name].log, phase, step, scalars)

    def close(self) -> None:
        for board in self._boards.values():
            board.close()
        for name, tracker in self._trackers.items():
            self._attempt(name, tracker.close)

    def _attempt(self, name: str, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._failed.add(name)
            log.warning("%s failed, and is sent no more; metrics.jsonl has every row: %s", name, error)

    def _tracked(self, record: Record) -> _TrackedRun:
        folder = buckets.absolute(self._run_folder)
        in_sweep = folder.parent.name == "members"
        name = f"{folder.parent.parent.name}-{folder.name}" if in_sweep else folder.name
        return _TrackedRun(record["id"], name, in_sweep, shareable(record["config"]))

    def _board(self, phase: str, purge_step: int | None = None) -> Any:
        if phase not in self._boards:
            self._boards[phase] = _summary_writer()(str(self._boards_folder / phase), purge_step=purge_step)
        return self._boards[phase]


def _summary_writer() -> Any:
    """Imported with PyTorch hidden: where that is installed, tensorboardX spends seconds on it, for a type hint."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        from tensorboardX import SummaryWriter
    finally:
        if modules["torch"] is None:
            del modules["torch"]
    return SummaryWriter
