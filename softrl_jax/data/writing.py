"""Output files that are whole or absent, never half-written."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def plain(value: Any) -> Any:
    """`value` as JSON can hold it: arrays become lists, and NaN becomes None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Any) -> str:
    return json.dumps(plain(row), ensure_ascii=False) + "\n"


def write_text(path: str | Path, parts: Iterable[str]) -> None:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, [json.dumps(plain(value), ensure_ascii=False, indent=2), "\n"])


def write_json_lines(path: str | Path, rows: Iterable[Any]) -> None:
    write_text(path, map(json_line, rows))


def whole_lines(path: Path) -> list[Any]:
    """The rows of a JSON Lines file that we append to, without a last line that a kill cut short."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()] if path.exists() else []
