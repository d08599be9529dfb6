"""The content of a user's file, which may be compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from softrl_jax.errors import UserError

MAX_FILE_BYTES = 4 * 2**30


class File(NamedTuple):
    path: str
    suffix: str  # Of the format: ".csv" for both a.csv and a.csv.gz.
    content: IO[bytes]  # Unpacked.

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """From its start, for one reader at a time."""
        self.content.seek(0)
        yield self.content

    @contextlib.contextmanager
    def text(self) -> Iterator[IO[str]]:
        self.content.seek(0)
        stream = io.TextIOWrapper(self.content, encoding="utf-8-sig")
        try:
            yield stream
        except UnicodeDecodeError as error:
            place = self.content.tell() - len(error.object) + error.start  # The error knows only the last block.
            raise UserError(f"{self.path} is not UTF-8 text (at byte {place}); save it as UTF-8") from None
        finally:
            stream.detach()


def _open_zstandard(path: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


@contextlib.contextmanager
def file_at(path: str) -> Iterator[File]:
    if not Path(path).is_file():
        raise UserError(f"{path}: no such file")
    _require_within_limit(path, Path(path).stat().st_size)
    if _suffix(path) not in (".zip", *_DECOMPRESSORS):
        with open(path, "rb") as content:
            yield File(path, _suffix(path), content)
        return
    with tempfile.TemporaryFile() as content:
        try:
            name = _unpack(path, content)
        except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} could not be decompressed: {error}") from None
        yield File(path, _suffix(name), content)


def _unpack(path: str, content: IO[bytes]) -> str:
    """Writes the packed file to `content`, and returns its name."""
    if _suffix(path) != ".zip":
        with _DECOMPRESSORS[_suffix(path)](path) as stream:
            _copy(path, stream, content)
        return Path(path).stem
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own to an archive.
        names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files, {names[:5]}; unpack it and name one")
        with archive.open(names[0]) as stream:
            _copy(path, stream, content)
        return names[0]


def _copy(path: str, stream: IO[bytes], content: IO[bytes]) -> None:
    while block := stream.read(2**22):
        content.write(block)
        _require_within_limit(path, content.tell())


def _require_within_limit(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB; split it")


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()
