"""Finding the token at which a reply completes a stop string."""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from softrl_jax.models.chat_template import token_ids

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class StopStrings:
    """It searches bytes, as a token may hold part of a character. So what is found does not depend on what follows."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._strings = [string.encode() for string in strings]
        self._context = token_ids(tokenizer, ["a"])[0]  # Decoders drop the space of a text's first token.
        self._bytes_of = functools.cache(self._spell)

    def length(self, ids: Sequence[int]) -> int | None:
        """The fewest of `ids` whose text holds a stop string, or None if all of them do not."""
        pieces = list(map(self._bytes_of, ids))
        text = b"".join(pieces)
        ends = [start + len(string) for string in self._strings if (start := text.find(string)) >= 0]
        if not ends:
            return None
        return bisect.bisect_left(list(itertools.accumulate(map(len, pieces))), min(ends)) + 1

    def _spell(self, token: int) -> bytes:
        """What a token adds to a text. Padding and the embedding's spare rows add nothing."""
        name = self._backend.id_to_token(token) if token >= 0 else None
        if name is None:
            return b""
        before, after = self._backend.decode_batch([self._context, [*self._context, token]], skip_special_tokens=False)
        text = after.removeprefix(before)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        if byte := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(byte[1])
        if set(name) <= _byte_alphabet().keys():
            return bytes(_byte_alphabet()[letter] for letter in name)
        return text.encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """The letters with which byte-level vocabularies spell bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
