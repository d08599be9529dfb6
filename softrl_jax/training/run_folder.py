"""A run's folder: its config, metrics and results. Only the first process writes them."""

import contextlib
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath
from filelock import FileLock, Timeout
from flax.traverse_util import flatten_dict

from softrl_jax.data.writing import json_line, plain, whole_lines, write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers")
# These say where and how a run is computed, not what it computes.
FREE_KEYS = ("mesh.", "cache_dir", "profile", "verifier.server.base_url", "verifier.server.limits.")
_MIRRORED = ("config.json", "metrics.jsonl")


def stored_config(folder: Any) -> dict[str, Any]:
    path = epath.Path(folder) / "config.json"
    record = json.loads(path.read_text()) if path.exists() else {}
    if "format_version" not in record:
        raise UserError(f"{folder} is not a run's folder: it has no config.json of ours")
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {record['format_version']}; upgrade softrl-jax to open it")
    return record["config"]


def checkpoints_of(folder: Any, phase: str) -> Checkpoints:
    return Checkpoints(epath.Path(folder if "://" in str(folder) else Path(folder).resolve()) / "checkpoints" / phase)


class Run:
    """Files are written in `local`. For a gs:// folder, where nothing can be appended, that is a mirror."""

    def __init__(self, folder: str, local: Path) -> None:
        self.folder, self.local = folder, local
        self.leads = jax.process_index() == 0
        self._boards: dict[str, Any] = {}
        self._uploaded: dict[Path, int] = {}

    def checkpoints(self, phase: str) -> Checkpoints:
        return checkpoints_of(self.folder, phase)

    def metrics(self, phase: str | None = None) -> list[dict[str, Any]]:
        return [row for row in whole_lines(self.local / "metrics.jsonl") if phase in (None, row["phase"])]

    def rewind(self, phase: str, step: int | None) -> None:
        """Drops what was logged after the checkpoint that a phase resumes from: all of it, if there is none."""
        if self.leads:
            first = 0 if step is None else step + 1
            kept = [row for row in self.metrics() if row["phase"] != phase or row["step"] < first]
            write_json_lines(self.local / "metrics.jsonl", kept)
            self._board(phase, purge_step=first)

    def log(self, phase: str, step: int, metrics: Mapping[str, Any]) -> None:
        if self.leads:
            with (self.local / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(json_line({**metrics, "phase": phase, "step": step}))
            for name, value in plain(dict(metrics)).items():
                if isinstance(value, float):
                    self._board(phase).add_scalar(f"{phase}/{name}", value, step)

    def write(self, name: str, writer: Callable[[Path, Any], object], content: Any) -> None:
        if self.leads:
            writer(self.local / name, content)

    def upload(self) -> None:
        if not self.leads or self.local == Path(self.folder):
            return
        for path in self.local.rglob("*"):
            if path.is_file() and self._uploaded.get(path) != (changed := path.stat().st_mtime_ns):
                target = epath.Path(self.folder) / path.relative_to(self.local)
                target.parent.mkdir(parents=True, exist_ok=True)
                epath.Path(path).copy(target, overwrite=True)
                self._uploaded[path] = changed

    def close(self) -> None:
        for board in self._boards.values():
            board.close()
        self.upload()

    def _board(self, phase: str, purge_step: int | None = None) -> Any:
        if phase not in self._boards:
            self._boards[phase] = _summary_writer()(str(self.local / "tensorboard" / phase), purge_step=purge_step)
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


@contextlib.contextmanager
def open_run(folder: str | Path, config: dict[str, Any], extendable: str = "grpo.steps") -> Iterator[Run]:
    """Claims a folder for a config. A folder with work in it accepts only that config, with `extendable` no lower."""
    folder, config = str(folder), plain(config)
    with contextlib.ExitStack() as stack:
        if "://" in folder:
            run = Run(folder, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for name in _MIRRORED:
                if (source := epath.Path(folder) / name).exists():
                    source.copy(run.local / name)
        else:
            run = Run(folder, Path(folder))
            if run.leads:
                try:
                    stack.enter_context(FileLock(run.local / ".lock", timeout=0))
                except Timeout:
                    raise UserError(f"another run is using {folder}; wait for it, or give another --workdir") from None
        if (run.local / "config.json").exists():
            stored = stored_config(run.local)
            if any((epath.Path(folder) / name).exists() for name in ("checkpoints", "results.json", "members")):
                _check_same(folder, stored, config, extendable)
                if run.leads and _lookup(stored, extendable) != _lookup(config, extendable):
                    (epath.Path(folder) / "results.json").unlink(missing_ok=True)  # They are the shorter run's.
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        devices = [device.device_kind for device in jax.devices()]
        record = {"format_version": FORMAT_VERSION, "config": config, "libraries": versions, "devices": devices}
        run.write("config.json", write_json, record)
        stack.callback(run.close)
        yield run


def _lookup(config: dict[str, Any], key: str) -> Any:
    return flatten_dict(config, sep=".").get(key)


def _check_same(folder: str, stored: dict[str, Any], config: dict[str, Any], extendable: str) -> None:
    old, new = flatten_dict(stored, sep="."), flatten_dict(config, sep=".")
    differences = [
        f"{key} ({old.get(key)!r} there, {new.get(key)!r} now)"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
        and not key.removeprefix("base.").startswith(FREE_KEYS)
        and not (key == extendable and new.get(key, 0) > old.get(key, 0))
    ]
    if differences:
        raise UserError(f"{folder} holds a run with another config: {', '.join(differences)}. Give another --workdir")
