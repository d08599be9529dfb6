"""A run's folder: its config, metrics, results and model. Only the first process writes them.

Every host calls each function here, except `log`, `append`, `write_alone` and `note`, which only the first need call.
config.json lists every name that the run has written. Nothing else in the folder is ever replaced or deleted.
"""

import contextlib
import copy
import fnmatch
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
from etils import epath

from softrl_jax.data.writing import json_line, plain, whole_lines, write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.runtime import buckets, locks
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.training.checkpoints import Checkpoints
from softrl_jax.training.dashboards import Dashboards
from softrl_jax.training.identity import Identity, new_record, record_of_work, require_same, steps_of, stored_record
from softrl_jax.training.migrations import Record

RESULTS = ("results.json", "samples.jsonl", "report.html")
TRAINING = ("metrics.jsonl", "checkpoints", "tensorboard", "profile")
COMPLETIONS = "completions.jsonl"
BEST = "best"
# These are appended to, or libraries and other runs write in them.
_CLAIMED_AT_ONCE = ("config.json", *TRAINING, COMPLETIONS, "members", "cohorts")
_STAGING = ".model-being-written"


def checkpoints_of(folder: Any, phase: str) -> Checkpoints:
    return Checkpoints(buckets.absolute(folder) / "checkpoints" / phase)


def start_time(folder: Any, default: datetime | None = None) -> datetime:
    """When the run in `folder` began, or else `default`, or else now. Every host gets the same answer."""
    stored = (record_of_work(buckets.absolute(folder)) or {}).get("started")
    time = datetime.fromisoformat(stored) if stored else default or datetime.now().replace(microsecond=0)
    return on_first_host(lambda: time)


def _on_first_host(method: Callable[..., Any]) -> Callable[..., Any]:
    """The other hosts wait for it, and get its result or its error."""
    return functools.wraps(method)(lambda *arguments: on_first_host(lambda: method(*arguments)))


class Run:
    """Files are written in `local`. For a gs:// folder, where nothing can be appended, that is a mirror."""

    def __init__(self, folder: str, local: Path, record: Record) -> None:
        self.folder = folder
        self.local = local
        self.record = record
        self.leads = jax.process_index() == 0
        self.require_lock: Callable[[], None] = lambda: None
        self._model = "model"
        self._dashboards = Dashboards(folder, local / "tensorboard")
        self._uploaded: dict[Path, int] = {}

    def checkpoints(self, phase: str) -> Checkpoints:
        return checkpoints_of(self.folder, phase)

    @_on_first_host
    def metrics(self, phase: str | None = None) -> list[dict[str, Any]]:
        return [row for row in whole_lines(self.local / "metrics.jsonl") if phase in (None, row["phase"])]

    @_on_first_host
    def rewind(self, phase: str, step: int | None) -> None:
        """Drops what was logged after the checkpoint that a phase resumes from: all of it, if there is none."""
        first = 0 if step is None else step + 1
        kept = [row for row in self.metrics() if row["phase"] != phase or row["step"] < first]
        write_json_lines(self.local / "metrics.jsonl", kept)
        if phase == "grpo" and COMPLETIONS in self.record["written"]:
            groups = whole_lines(self.local / COMPLETIONS)
            write_json_lines(self.local / COMPLETIONS, [group for group in groups if group["step"] < first])
        self._dashboards.start(phase, first, self.record)

    def log(self, phase: str, step: int, metrics: Mapping[str, Any]) -> None:
        self.append("metrics.jsonl", {**metrics, "phase": phase, "step": step})
        if self.leads:
            self._dashboards.log(phase, step, plain(dict(metrics)))

    def append(self, name: str, row: Mapping[str, Any]) -> None:
        if self.leads:
            with (self.local / name).open("a", encoding="utf-8", errors="replace") as file:
                file.write(json_line(row))

    @_on_first_host
    def write(self, name: str, writer: Callable[[Path, Any], object], content: Any) -> None:
        self._claim([name])
        writer(self.local / name, content)

    def write_alone(self, name: str, writer: Callable[[Path, Any], object], content: Any) -> None:
        """Writes and uploads without meeting the other hosts, whose clocks differ, and which may have failed."""
        if self.leads:
            self.require_lock()
            self._claim([name])
            writer(self.local / name, content)
            self._upload()

    def exporting_to(self, name: str) -> Run:
        """This run, with another folder in the place of model/."""
        run = copy.copy(self)
        run._model = name
        return run

    def write_model(self, export: Callable[[Path], None]) -> None:
        """Every host calls export(folder), and the first host's files become model/. None returns before they have."""
        staging = self.local / _STAGING
        self._make_empty(staging)
        try:
            export(staging)
            self._publish(staging)
        finally:
            if self.leads:
                buckets.delete(epath.Path(staging))

    @_on_first_host
    def _make_empty(self, staging: Path) -> None:
        buckets.delete(epath.Path(staging))
        staging.mkdir()

    @_on_first_host
    def _publish(self, staging: Path) -> None:
        self.remove_model()
        # A folder counts as a model once it has its config, so that comes last.
        parts = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
        self._claim([f"{self._model}/{path.name}" for path in parts])
        self.upload()  # The claim, before what it claims.
        for path in parts:
            if self._is_mirrored:
                buckets.copy(path, epath.Path(self.folder) / self._model / path.name)
            else:
                (self.local / self._model).mkdir(exist_ok=True)
                path.rename(self.local / self._model / path.name)

    @_on_first_host
    def remove_model(self) -> None:
        """The exported files, and none that the user has put beside them."""
        if exported := [name for name in self.record["written"] if name.startswith(f"{self._model}/")]:
            self.remove(sorted(exported, key=lambda name: name != f"{self._model}/config.json"))
            for folder in (root / self._model for root in self._roots()):
                if folder.exists() and buckets.is_empty(folder):
                    buckets.delete(folder)

    @_on_first_host
    def remove(self, names: Sequence[str]) -> None:
        """Those of `names` that this run wrote."""
        if ours := [name for name in names if name in self.record["written"]]:
            self.require_lock()
            for path in [path for root in self._roots() for name in ours for path in root.glob(name)]:
                buckets.delete(path)
            self.note(written=[name for name in self.record["written"] if name not in ours])

    def note(self, **fields: Any) -> None:
        """Changes config.json."""
        self.record |= fields
        if self.leads:
            write_json(self.local / "config.json", self.record)

    @_on_first_host
    def upload(self) -> None:
        self._upload()

    def close(self) -> None:
        """It waits for no other host, since this one may be alone in failing."""
        self._dashboards.close()
        if self.leads:
            self._upload()

    @property
    def _is_mirrored(self) -> bool:
        return self.local != Path(self.folder)

    def _upload(self) -> None:
        self.require_lock()
        paths = self.local.rglob("*") if self._is_mirrored else ()
        # config.json goes first, as it says that the others are ours.
        for path in sorted(paths, key=lambda path: path != self.local / "config.json"):
            name = path.relative_to(self.local)
            if path.is_file() and name.parts[0] != _STAGING:
                if self._uploaded.get(path) != (changed := path.stat().st_mtime_ns):
                    buckets.copy(path, epath.Path(self.folder) / name)
                self._uploaded[path] = changed

    def _claim(self, names: Sequence[str]) -> None:
        written = self.record["written"]
        _require_ours(self.folder, _existing(self.folder, names), written)
        if new := [name for name in (*names, *_parents(names)) if name not in written]:
            self.note(written=[*written, *new])

    def _roots(self) -> set[Any]:
        return {epath.Path(self.folder), epath.Path(self.local)}


@contextlib.contextmanager
def open_run(
    folder: str | Path,
    identity: Identity,
    outputs: Sequence[str] = (*RESULTS, *TRAINING),
    started: datetime | None = None,
) -> Iterator[Run]:
    """Claims a folder in which the names in `outputs` will be written. One with work in it accepts only that run."""
    folder = str(folder)
    outputs = ("config.json", *outputs)
    _require_inputs_apart(folder, identity.paths, outputs)
    with contextlib.ExitStack() as stack:
        mirror = stack.enter_context(tempfile.TemporaryDirectory()) if buckets.is_remote(folder) else None
        run = Run(folder, Path(mirror or folder), {})
        run.record = on_first_host(lambda: _take(run, identity, outputs, started or datetime.now(), stack))
        yield run
        on_first_host(stack.close)  # No host goes on, or exits, before the folder is whole and free.


def _take(
    run: Run, identity: Identity, outputs: Sequence[str], started: datetime, stack: contextlib.ExitStack
) -> Record:
    """Checks and locks the folder, and starts its record. `stack` closes the run and frees the lock."""
    folder = run.folder
    _written_by_us(folder, outputs)  # A stranger's folder is not even locked.
    try:
        run.require_lock = stack.enter_context(locks.held(buckets.absolute(folder) / ".lock"))
    except locks.Busy:
        raise UserError(f"another run is using {folder}; wait for it, or give another workdir") from None
    written = _written_by_us(folder, outputs)
    if earlier := record_of_work(folder):
        require_same(folder, earlier, identity)
    if buckets.is_remote(folder):
        for name in _existing(folder, {"metrics.jsonl", COMPLETIONS}.intersection(written)):
            (epath.Path(folder) / name).copy(run.local / name)
    claimed = list(dict.fromkeys([*written, *(name for name in outputs if name in _CLAIMED_AT_ONCE)]))
    run.note(**new_record(identity, earlier or {}, started), written=claimed)
    if not earlier:
        run.remove([name for name in outputs if name not in (*_CLAIMED_AT_ONCE, "model", BEST)])  # Another config's.
    elif steps_of(earlier["config"]) != steps_of(identity.config):
        run.remove(RESULTS)  # They are the shorter run's.
    stack.callback(run.close)
    run.upload()
    return run.record


def _written_by_us(folder: str, outputs: Sequence[str]) -> list[str]:
    """All that runs have written in `folder`. Anything else under one of the names in `outputs` is refused."""
    existing = _existing(folder, outputs)  # Before the record is read: another process may be starting the same run.
    written = (stored_record(folder) or {}).get("written", [])
    _require_ours(folder, existing, written)
    return written


def _require_inputs_apart(folder: str, paths: Iterable[str | Path], outputs: Sequence[str]) -> None:
    written = {name: buckets.absolute(epath.Path(folder) / name) for name in outputs}
    for path in paths:
        if not path or buckets.is_remote(path) != buckets.is_remote(folder):
            continue
        for name, output in written.items():
            if buckets.absolute(os.path.expanduser(path)).is_relative_to(output):
                raise UserError(f"{path} is an input, and this run would write {name} over it; give another workdir")


def _require_ours(folder: str, existing: Sequence[str], written: Sequence[str]) -> None:
    if theirs := [name for name in existing if not any(fnmatch.fnmatchcase(name, ours) for ours in written)]:
        what = f"{folder} holds" if written else f"{folder} is not a run's folder, and holds"
        raise UserError(
            f"{what} {', '.join(theirs)}, which softrl-jax did not write and would replace; "
            "move it away, or give another workdir"
        )


def _existing(folder: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if (path := epath.Path(folder) / name).exists() and not buckets.is_empty(path)]


def _parents(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}
