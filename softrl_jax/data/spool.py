"""A list that grows on disk and not in memory."""

import array
import pickle
import tempfile
import threading
import weakref
from typing import Any

from softrl_jax.errors import UserError

_BYTES_IN_MEMORY = 2**24


class Spool:
    """Values go in one after another, and come back by position as equal copies of the same types.

    Its file has no name, so nothing else can write to it, and it goes when the process does, however that ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, buffering=2**16)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._unpicklable: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, value: Any) -> None:
        """All values are appended before any is read."""
        try:
            content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception:  # A row may hold any object, such as a lambda that checks its answer.
            self._unpicklable[len(self)] = value
            content = b""
        try:
            self._file.write(content)
        except OSError as error:
            raise UserError(
                f"the data could not be copied to {tempfile.gettempdir()}: {error}; set TMPDIR to a folder with space"
            ) from None
        self._offsets.append(self._offsets[-1] + len(content))

    def __getitem__(self, position: int) -> Any:
        start = self._offsets[position]
        end = self._offsets[position + 1]
        if start == end:
            return self._unpicklable[position]
        with self._lock:
            self._file.seek(start)
            content = self._file.read(end - start)
        return pickle.loads(content)
