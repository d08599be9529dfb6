"""Reads a run's folder, local or in a bucket. The run may be under way or killed, so any file may be absent."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

_BLOCK = 1 << 16
_STAGES = "sft", "grpo", "before", "after"
AnyPath = Any  # From pathlib or epath.


class Folder(NamedTuple):
    path: AnyPath
    record: Mapping[str, Any]  # The content of config.json.

    def file(self, name: str) -> AnyPath | None:
        """None unless the run wrote it: a user may keep a completions.jsonl of their own beside an evaluation."""
        written = self.record.get("written", [name])  # The first format keeps no list.
        return self.path / name if name in written and (self.path / name).exists() else None


class Results(NamedTuple):
    """results.json, with nested figures under dotted names."""

    stages: dict[str, dict[str, Any]]  # Before and after training, or after each phase.
    gains: dict[str, dict[str, float | None]]  # A figure's mean gain and its margin.
    others: dict[str, Any]
    table: list[list[str]] | None  # A sweep's.


def read_json(path: AnyPath | None) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path else {}


def read_results(folder: Folder) -> Results | None:
    """None until the run has finished."""
    if not (path := folder.file("results.json")):
        return None
    results = read_json(path)
    if "table" in results:
        return Results({}, {}, {}, results["table"])
    stages = {name: flattened(results.pop(name)) for name in _STAGES if name in results}
    gains = {key.removesuffix("_gain"): results.pop(key) for key in list(results) if key.endswith("_gain")}
    others = {key: value for key, value in results.items() if not key.endswith("_intervals")}
    return Results(stages, gains, flattened(others), None)


def flattened(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flattened(value).items()}
        else:
            flat[key] = value
    return flat


def rows(path: AnyPath | None) -> Iterator[dict[str, Any]]:
    """A JSON Lines file's rows, one at a time."""
    return (row for _, row in rows_with_offsets(path))


def rows_with_offsets(path: AnyPath | None) -> Iterator[tuple[int, dict[str, Any]]]:
    if not path:
        return
    with path.open("rb") as file:
        offset = 0
        for line in file:
            if row := _parsed(line):
                yield offset, row
            offset += len(line)


def row_at(path: AnyPath, offset: int) -> dict[str, Any] | None:
    with path.open("rb") as file:
        file.seek(offset)
        return _parsed(file.readline())


def spread_rows(path: AnyPath | None, count: int, most_bytes: float = math.inf) -> list[dict[str, Any]]:
    """Up to `count` rows in the file's order: the last, the first, and others from evenly spaced places.

    Only those rows are read, and no more of them once they make `most_bytes`.
    """
    if not path:
        return []
    found: dict[int, dict[str, Any]] = {}
    with path.open("rb") as file:
        end = _line_start(file, file.seek(0, 2))  # Of the whole lines.
        places = [end - 1, 0, *(end * number // (count - 1) for number in range(count - 2, 0, -1))]
        for place in places[:count] if end else ():
            if (start := _line_start(file, place)) in found:
                continue
            file.seek(start)
            if row := _parsed(line := file.readline()):
                found[start] = row
            most_bytes -= len(line)
            if most_bytes <= 0:
                break
    return [found[start] for start in sorted(found)]


def _line_start(file: IO[bytes], place: int) -> int:
    while place > 0:
        start = file.seek(max(place - _BLOCK, 0))
        if (newline := file.read(place - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        place = start
    return 0


def _parsed(line: bytes) -> dict[str, Any] | None:
    """None for a line that is still being written, or that a kill cut short."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
