"""Short digests of bytes, values and files."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_REMEMBERED_FROM = 2**24  # Bytes. Smaller files are quicker to read again.
_VALUES_AT_ONCE = 16
_as_json = json.JSONEncoder(default=str, sort_keys=True).encode


def digest(*buffers: Any) -> str:
    return _joined(map(hashlib.sha256, buffers))


def _joined(hashes: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(part.digest() for part in hashes)).hexdigest()[:16]


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) is not None


def digest_of_value(value: Any) -> str:
    """Of what JSON can hold. Anything else counts as its text."""
    return digest(_as_json(value).encode())


class ListDigest:
    """`digest_of_value` of a list that is never in memory whole."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256(b"[")
        self._separator = b""
        self._waiting: list[Any] = []

    def add(self, value: Any) -> None:
        self._waiting.append(value)
        if len(self._waiting) == _VALUES_AT_ONCE:
            self._take_waiting()

    def result(self, *buffers: Any) -> str:
        """Ends the list. `buffers` follow it, as in `digest`."""
        self._take_waiting()
        self._hash.update(b"]")
        return _joined([self._hash, *map(hashlib.sha256, buffers)])

    def _take_waiting(self) -> None:
        if not self._waiting:
            return
        try:
            text = _as_json(self._waiting)
        except TypeError, ValueError:  # Keys that JSON cannot hold or sort, such as a table's numbered columns.
            text = ascii(self._waiting)
        self._hash.update(self._separator + text[1:-1].encode())
        self._separator = b", "
        self._waiting.clear()


def digest_of_files(paths: Iterable[Path], cache: Path) -> str:
    """Of their names and contents, wherever they are."""
    return digest_of_value([(path.name, digest_of_file(path, cache)) for path in paths])


def digest_of_file(path: Path, cache: Path) -> str:
    """A large file is read again only when it has been touched."""
    notes = cache / "digests"
    status = path.stat()
    # No program can put a file's ctime back, as `cp -p` does with its mtime.
    note = notes / digest_of_value([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if note.exists() and is_digest(noted := note.read_text("latin-1")):
        return noted
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if status.st_size >= _REMEMBERED_FROM:
        notes.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found
