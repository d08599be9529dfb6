"""How much of a response is copied from its prompt."""

import re

_RUN = 4  # Words. Shorter runs, such as "the capital of", are what any answer shares with its question.
# Thai, Japanese and Chinese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")


def copied_share(prompt: str, response: str) -> float:
    """The share of the response's words that lie in a run of four or more that the prompt has too.

    Case, punctuation and spacing are ignored. A prompt of fewer words counts where it is repeated whole. A response
    with no words gives 0. The time is linear in the two lengths.
    """
    source = _WORD.findall(prompt.casefold())
    words = _WORD.findall(response.casefold())
    if not source or not words:
        return 0.0
    length = min(_RUN, len(source))
    known = set(_runs(source, length))
    copied = counted_until = 0
    for start, run in enumerate(_runs(words, length)):
        if run in known:
            copied += start + length - max(start, counted_until)
            counted_until = start + length
    return copied / len(words)


def _runs(words: list[str], length: int) -> zip[tuple[str, ...]]:
    return zip(*(words[shift:] for shift in range(length)), strict=False)
