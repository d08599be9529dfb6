"""The JSON values in a stream of text, which is read a block at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from softrl_jax.errors import UserError

_BLOCK_CHARACTERS = 2**20
_CONTENT = re.compile(r"\S")


def json_values(path: str, stream: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on.

    Python's parser gives each row as it is written. Arrow's would give a column one type, and so round large
    integers, turn text into dates, and refuse rows that differ.
    """
    decode = json.JSONDecoder().raw_decode
    text = ""
    position = 0
    line = 1  # Of `position`.
    while True:
        if start := _CONTENT.search(text, position):
            line += text.count("\n", position, start.start())
            position = start.start()
            try:
                value, end = decode(text, position)
            except json.JSONDecodeError as error:
                # A block ends with a line, so a value that it cuts short fails at the block's very end.
                more = "" if _CONTENT.search(text, error.pos) else _lines(stream, 8 * (len(text) - position))
                if not more:
                    failed = line + text.count("\n", position, error.pos)
                    raise UserError(f"{path}, row {line}: not valid JSON: {error.msg} (line {failed})") from None
            except ValueError, RecursionError:
                raise UserError(f"{path}, row {line}: a number is too long, or lists are nested too deeply") from None
            else:
                yield line, value
                line += text.count("\n", position, end)
                position = end
                continue
        elif not (more := _lines(stream, 0)):
            return
        text = text[position:] + more
        position = 0


def _lines(stream: IO[str], at_least: int) -> str:
    return stream.read(max(at_least, _BLOCK_CHARACTERS)) + stream.readline()
