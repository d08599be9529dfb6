"""Finds the prompts that several runs have answered, and each run's replies to them."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from softrl_jax.reporting import stored
from softrl_jax.reporting.puzzle_grids import grids
from softrl_jax.reporting.replies import Group, Row, group_of, prompt_of, sample_groups

_PROMPTS_SHOWN = 24
_SAMPLES_A_PROMPT = 4


class SharedPrompt(NamedTuple):
    prompt: str
    answers: list[Group | dict[str, Any] | None]  # One a run: its replies, a puzzle's sample, or nothing.


class _Place(NamedTuple):
    file: str
    offsets: list[int]


def shared_prompts(folders: Sequence[stored.Folder]) -> list[SharedPrompt]:
    """Those that the most runs share. The files are read once, and only the chosen rows are kept."""
    indexes = [_index(folder) for folder in folders]
    counts = Counter(key for index in indexes for key in index)
    shared = []
    for key, count in counts.most_common(_PROMPTS_SHOWN):
        if count >= min(len(folders), 2):
            rows = [_rows_at(folder, index.get(key), key) for folder, index in zip(folders, indexes, strict=True)]
            if first := next(filter(None, rows), None):
                shared.append(SharedPrompt(_question(first[0]), list(map(_answer, rows))))
    return shared


def _index(folder: stored.Folder) -> dict[int, _Place]:
    """Where each prompt's latest replies are. The samples come first, and then the groups, from the latest back."""
    samples = "samples.jsonl"
    completions = "completions.jsonl"
    offsets = defaultdict(list)
    for offset, row in stored.rows_with_offsets(folder.file(samples)):
        offsets[_key(row)].append(offset)
    index = {key: _Place(samples, found[:_SAMPLES_A_PROMPT]) for key, found in offsets.items()}
    for key, offset in reversed([(_key(row), at) for at, row in stored.rows_with_offsets(folder.file(completions))]):
        index.setdefault(key, _Place(completions, [offset]))
    return index


def _rows_at(folder: stored.Folder, place: _Place | None, key: int) -> list[Row]:
    """A run that resumes meanwhile rewrites its files, so each row is checked to be the one that was indexed."""
    found = [stored.row_at(folder.path / place.file, offset) for offset in place.offsets] if place else []
    return [row for row in found if row and _key(row) == key]


def _question(row: Row) -> str:
    return "\n".join(row["clues"]) if "solver_order" in row else prompt_of(row)


def _key(row: Row) -> int:
    return hash((_question(row), json.dumps(row.get("solution"))))


def _answer(rows: Sequence[Row]) -> Group | dict[str, Any] | None:
    if not rows:
        return None
    if "solver_order" in rows[0]:
        return {**rows[0], "grids": grids(rows[0])}
    return group_of(rows[0]) if "completions" in rows[0] else sample_groups(rows)[0]
