"""Splits of generated puzzles, cached as TFDS ArrayRecord."""

import contextlib
import io
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.runtime import locks
from softrl_jax.runtime.digests import digest, digest_of_files
from softrl_jax.tasks.grid import GridTask, Puzzles, narrowed

SPLITS = ("train", "validation", "test")
_RECORD = 4096  # Puzzles a record: decoding a record costs more than generating a puzzle.
# A task counts as exhausted after this many blocks without a new puzzle, and this many puzzles, as blocks may be tiny.
_IDLE_BLOCKS = 20
_IDLE_PUZZLES = 1000

log = logging.getLogger(__name__)


def split_of(fingerprints: np.ndarray) -> np.ndarray:
    """Each puzzle's index in SPLITS. It depends on the puzzle alone, so no seed or count can leak one across."""
    return np.array([0] * 8 + [1, 2])[fingerprints % 10]


def distinct_puzzles(task: GridTask, count: int, seed: int, split: str | None) -> Iterator[Puzzles]:
    """Yields blocks that add up to `count` different puzzles of one split, or of any."""
    index = SPLITS.index(split) if split else len(SPLITS)
    rng = np.random.default_rng([seed, index])
    seen = set[int]()
    idle = list[int]()  # The sizes of the blocks since the last new puzzle.
    while len(seen) < count:
        block = task.generate(rng)
        fresh = []
        keys = task.fingerprints(block) if len(block.order) else np.zeros(0, np.uint64)
        rows = np.flatnonzero((split_of(keys) == index) | (split is None))
        for row, key in zip(rows, keys[rows].tolist(), strict=True):
            if key not in seen and len(seen) < count:
                seen.add(key)
                fresh.append(row)
        idle = [] if fresh else [*idle, max(len(keys), 1)]
        if len(idle) > _IDLE_BLOCKS and sum(idle) > _IDLE_PUZZLES:
            raise UserError(f"{task} gave only {len(seen)} different puzzles, of the {count} asked for")
        if fresh:
            yield block.take(fresh)


def cached_split(task: GridTask, count: int, seed: int, split: str, cache: Path) -> Puzzles:
    """Generates a split once. The key covers the task's code, so an edited generator is run afresh."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    key = digest(repr((task, count, seed, split)).encode(), *(path.read_bytes() for path in sources))
    folder = cache / "puzzles" / key
    checksum = folder.with_suffix(".checksum")

    def contents() -> bytes:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return f"{key} {digest_of_files(files, cache)}".encode()

    def generate() -> Puzzles:
        log.info("generating %d %s puzzles", count, split)
        blocks = distinct_puzzles(task, count, seed, split)
        return Puzzles.join([Puzzles(*map(narrowed, block)) for block in blocks])

    with locks.held(folder.with_suffix(".lock"), wait=True):
        if checksum.exists() and checksum.read_bytes() == contents():
            return _read(folder, split)
        if folder.exists():
            log.info("the puzzles in %s are damaged, and are made again", folder)
            shutil.rmtree(folder)
        puzzles = generate()
        _write(folder, split, puzzles)
        checksum.write_bytes(contents())
        return puzzles


def _write(folder: Path, split: str, puzzles: Puzzles) -> None:
    def as_bytes(array: np.ndarray) -> bytes:
        buffer = io.BytesIO()
        np.save(buffer, array)
        return buffer.getvalue()

    def records() -> Iterator[tuple[int, dict[str, bytes]]]:
        for start in range(0, len(puzzles.order), _RECORD):
            part = puzzles.take(slice(start, start + _RECORD))
            yield start, {name: as_bytes(array) for name, array in part._asdict().items()}

    tfds = _tfds()

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg, name-defined]
        name = "puzzles"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            features = {field: tfds.features.Tensor(shape=(), dtype=np.object_) for field in Puzzles._fields}
            record = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=record, disable_shuffling=True)

        def _split_generators(self, downloads: Any) -> Any:
            return {split: self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, bytes]]]:
            return records()

    builder = Builder(data_dir=folder, file_format="array_record")
    with contextlib.redirect_stdout(None):  # TFDS would announce a download.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def _read(folder: Path, split: str) -> Puzzles:
    records = _tfds().builder_from_directory(folder / "puzzles/1.0.0").as_data_source(split=split)
    return Puzzles.join([Puzzles(*(np.load(io.BytesIO(row[name])) for name in Puzzles._fields)) for row in records])


def _tfds() -> Any:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it asks Cloud Storage for a prepared copy.
    tfds.disable_progress_bar()
    return tfds
