"""Upper bounds on a text's tokens, which cost far less than the tokens do."""

import functools
import json
import math
import unicodedata
from collections.abc import Callable
from typing import Any

Count = Callable[[str], float]  # Infinite where it cannot tell.
_NORMAL_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
# Of the words whose counts are remembered.
_MOST_WORDS = 2**18
_LONGEST_WORD = 64


def counts_for(backend: Any) -> list[Count]:
    """For a `tokenizers.Tokenizer`, the cheapest first."""
    by_bytes = _by_bytes(backend)
    return [by_bytes, _WordCounts(backend, by_bytes).total]


def _by_bytes(backend: Any) -> Count:
    """A token spells at least one byte of the normalised text, also where the model falls back on bytes."""
    forms = []
    for step in _steps(json.loads(backend.normalizer.__getstate__())) if backend.normalizer else ():
        if step["type"] in _NORMAL_FORMS:
            forms.append(step["type"])
        elif not _marks_spaces(step, backend):
            return lambda text: math.inf

    def count(text: str) -> int:
        if text.isascii():
            return len(text)
        for form in forms:
            text = unicodedata.normalize(form, text)
        return len(text.encode())

    return count


def _steps(normalizer: dict[str, Any]) -> list[dict[str, Any]]:
    if normalizer["type"] != "Sequence":
        return [normalizer]
    return [step for inner in normalizer["normalizers"] for step in _steps(inner)]


def _marks_spaces(step: dict[str, Any], backend: Any) -> bool:
    """Whether it is one of SentencePiece's two steps, which write "▁" before a text and for each space."""
    prepends = step["type"] == "Prepend" and step["prepend"] == "▁"
    replaces = step["type"] == "Replace" and step["pattern"] == {"String": " "} and step["content"] == "▁"
    return (prepends or replaces) and backend.token_to_id("▁") is not None


class _WordCounts(dict[str, float]):
    """Tokenizers start a new token at a space, so a text's tokens are those of its words, which recur."""

    def __init__(self, backend: Any, by_bytes: Count) -> None:
        self._backend = backend
        self._by_bytes = by_bytes

    def total(self, text: str) -> float:
        return sum(map(self.__getitem__, text.split(" ")))

    def __missing__(self, word: str) -> float:
        if len(self) >= _MOST_WORDS or len(word) > _LONGEST_WORD:
            return self._by_bytes(word) + 1
        # Between other words, as it stands in a text. White space at its ends may be cut differently there.
        tokens = self._tokens(f"a {word} a") - self._around
        self[word] = count = max(tokens, 1) + len(word) - len(word.strip())
        return count

    @functools.cached_property
    def _around(self) -> int:
        return self._tokens("a a")

    def _tokens(self, text: str) -> int:
        return len(self._backend.encode(text, add_special_tokens=False))
