"""Splits of generated puzzles, cached as TFDS ArrayRecord."""

import contextlib
import hashlib
import inspect
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from softrl_jax.errors import UserError
from softrl_jax.tasks.grid import GridTask, Puzzles

SPLITS = ("train", "validation", "test")
_RECORD = 4096  # Puzzles a record: decoding a record costs more than generating a puzzle.
_PATIENCE = 20  # Blocks without a new puzzle before a size counts as exhausted.


def split_of(fingerprints: np.ndarray) -> np.ndarray:
    """Each puzzle's index in SPLITS. It depends on the puzzle alone, so no seed or count can leak one across."""
    return np.array([0] * 8 + [1, 2])[fingerprints % 10]


def distinct_puzzles(task: GridTask, count: int, seed: int, split: str | None) -> Iterator[Puzzles]:
    """Yields blocks that add up to `count` different puzzles of one split, or of any."""
    index = SPLITS.index(split) if split else len(SPLITS)
    rng, seen, idle = np.random.default_rng([seed, index]), set[int](), 0
    while len(seen) < count:
        block, fresh = task.generate(rng), []
        keys = task.fingerprints(block) if len(block.order) else np.zeros(0, np.uint64)
        rows = np.flatnonzero((split_of(keys) == index) | (split is None))
        for row, key in zip(rows, keys[rows].tolist(), strict=True):
            if key not in seen and len(seen) < count:
                seen.add(key)
                fresh.append(row)
        idle = 0 if fresh else idle + 1
        if idle > _PATIENCE:
            raise UserError(f"{task} gave only {len(seen)} different puzzles, of the {count} asked for")
        if fresh:
            yield block.take(fresh)


def cached_split(task: GridTask, count: int, seed: int, split: str, cache: Path) -> Puzzles:
    """Generates a split once. The key covers the task's source, so an edited generator is run afresh."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it asks Cloud Storage for a prepared copy.
    tfds.disable_progress_bar()

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = "puzzles"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            features = {field: tfds.features.Tensor(shape=(), dtype=np.object_) for field in Puzzles._fields}
            features["shape"] = tfds.features.Tensor(shape=(None,), dtype=np.int64)
            record = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=record, disable_shuffling=True)

        def _split_generators(self, downloads: Any) -> Any:
            return {split: self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
            puzzles = Puzzles.join(list(distinct_puzzles(task, count, seed, split)))
            for start in range(0, count, _RECORD):
                part = puzzles.take(slice(start, start + _RECORD))
                fields = {name: array.astype(np.int8).tobytes() for name, array in part._asdict().items()}
                yield start, {**fields, "shape": part.clues.shape}

    def decode(record: Any) -> Puzzles:
        clues, *rest = (np.frombuffer(record[field], np.int8) for field in Puzzles._fields)
        return Puzzles(clues.reshape(record["shape"]), *(field.reshape(record["shape"][0], -1) for field in rest))

    sources = sorted(Path(inspect.getfile(type(task))).parent.glob("*.py"))
    key = hashlib.sha256(repr((task, count, seed, split, [path.read_bytes() for path in sources])).encode())
    folder = cache / "puzzles" / key.hexdigest()[:16]
    with FileLock(folder.with_suffix(".lock")):
        builder = Builder(data_dir=folder, file_format="array_record")
        if not builder.is_prepared():
            logging.getLogger(__name__).info("generating %d %s puzzles", count, split)
            with contextlib.redirect_stdout(None):  # TFDS would announce a download.
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return Puzzles.join([decode(record) for record in builder.as_data_source(split=split)])
