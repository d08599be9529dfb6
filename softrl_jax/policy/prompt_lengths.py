"""Which prompts fit a limit, found without rendering and tokenising most of them.

A prompt's tokens are those of its messages and those that the chat template adds. The first have cheap upper bounds.
The second are measured once for each layout of a conversation, by giving the template probes in place of the messages.
A prompt is encoded only if that sum passes the limit, or if the sum was too low for any probe.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from softrl_jax.data.examples import Example
from softrl_jax.models.chat_template import strings_in
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.token_counts import Count, counts_for

_ENCODED_FIRST = 2048  # Prompts. So few take no time, and their exact lengths are the more useful.
_PROBED_AFTER = 256  # Prompts of one layout, which take about as long to encode as the probes do.
_BATCH = 256
_SEAM = 8  # Tokens for each message, whose ends may be cut differently beside the template's text.
# What a template might escape or change, and a tokenizer might cut finely or normalise to more.
_AWKWARD = 'Say "it\'s" <b>&amp;</b> a1b2,c\\d\n\n  é É 日本語 \ufdfa \U0001f600\t\x01 '


class Length(NamedTuple):
    position: int  # Among the examples.
    tokens: int  # Exact if it is above the limit, and otherwise perhaps an upper bound.


def lengths_within(chat: Chat, examples: Iterable[Example], limit: int) -> Iterator[Length]:
    """For each example, in any order but that those above the limit keep theirs. Raises what encoding them would."""
    bounds = _Bounds(chat, limit)
    waiting = dict[int, Example]()

    def encode_waiting() -> list[Length]:
        found = list(map(Length, waiting, map(len, chat.encode_examples(list(waiting.values()))), strict=True))
        waiting.clear()
        return found

    for index, example in enumerate(examples):
        if index >= _ENCODED_FIRST and (bound := bounds.of(example)) <= limit:
            yield Length(index, int(bound))
            continue
        waiting[index] = example
        if len(waiting) == _BATCH:
            yield from encode_waiting()
    yield from encode_waiting()


class _Rule(NamedTuple):
    """For one layout."""

    overhead: int = 0  # The most tokens that the template adds.
    counts: Sequence[Count] = ()  # Those that held for every probe.
    refused: Sequence[str] = ()  # Texts that a message may be refused for.


class _Bounds:
    def __init__(self, chat: Chat, limit: int) -> None:
        self._chat = chat
        self._limit = limit
        self._counts = counts_for(chat.tokenizer.backend_tokenizer)
        self._seen: Counter[int] = Counter()
        self._rules: dict[Hashable, _Rule] = {}

    def of(self, example: Example) -> float:
        """An upper bound on its tokens that is within the limit, or else infinity."""
        layout, texts = _taken_apart(example)
        if (rule := self._rules.get(layout)) is None:
            self._seen[hash(layout)] += 1  # Not the layout itself, as every row may have its own tools.
            if self._seen[hash(layout)] < _PROBED_AFTER:
                return math.inf
            rule = self._rules[layout] = self._rule_for(example)
        if rule.refused and any(refused in text for refused in rule.refused for text in texts):
            return math.inf
        for count in rule.counts:
            if (bound := rule.overhead + sum(map(count, texts))) <= self._limit:
                return bound
        return math.inf

    def _rule_for(self, example: Example) -> _Rule:
        chat = self._chat
        own = _taken_apart(example)[1]
        backend = chat.tokenizer.backend_tokenizer
        if chat.vocab_size is not None and backend.get_vocab_size(with_added_tokens=False) > chat.vocab_size:
            return _Rule()  # Any word may lack an embedding.
        added = chat.tokenizer.added_tokens_decoder
        unembedded = [token.content for index, token in added.items() if index >= (chat.vocab_size or math.inf)]

        # A template that looks for some text in a message, such as "/think", has that text in its source.
        overheads = {word: self._overhead(example, f"{word} a {word}") for word in ("a", *_strings_in(chat))}
        accepted = [word for word, overhead in overheads.items() if overhead < math.inf]
        together = " ".join(accepted)
        overheads[together] = self._overhead(example, f"{together} a")
        overhead = max(overheads[word] for word in ("a", *accepted, together)) + _SEAM * len(own)
        if overhead == math.inf:
            return _Rule()

        # Long messages show whether it repeats one, escapes it, replaces a part of it, or tests its length.
        places = range(len(own))
        repeats = 4 * _SEAM
        probes = [own, [f"{together} " * repeats] * len(own)]
        probes += [[_AWKWARD * repeats if place == chosen else "a" for place in places] for chosen in places]
        probes += [[*own[:-1], _AWKWARD * (self._limit // len(_AWKWARD) + 1)]]
        counts = self._counts
        for texts in probes:
            tokens = self._tokens(example, texts)
            # A count that is honest but loose would hide what the template does, so that is checked by itself.
            if tokens == math.inf or tokens > overhead + sum(map(self._own_tokens, texts)):
                return _Rule()
            counts = [count for count in counts if tokens <= overhead + sum(map(count, texts))]
        return _Rule(int(overhead), counts, [*unembedded, *(word for word in overheads if overheads[word] == math.inf)])

    def _overhead(self, example: Example, text: str) -> float:
        """The tokens that the template adds where every message is `text`."""
        texts = [text] * len(_taken_apart(example)[1])
        tokens = self._tokens(example, texts)
        return tokens if tokens == math.inf else tokens - len(texts) * self._own_tokens(text)

    def _tokens(self, example: Example, texts: Sequence[str]) -> float:
        try:
            return len(self._chat.encode_examples([_with_texts(example, texts)])[0])
        except Exception:  # A tokenizer's errors have no narrower type. A real prompt raises its own when encoded.
            return math.inf

    def _own_tokens(self, text: str) -> int:
        return len(self._chat.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False))


def _taken_apart(example: Example) -> tuple[Hashable, list[str]]:
    """Its layout, and the texts of its messages. A blank message is a part of the layout, as templates test for it."""
    tools = repr(example.tools) if example.tools else None
    if isinstance(example.prompt, str):
        return tools, [example.prompt]
    layout = [tools]
    texts = []
    for message in example.prompt:
        if _is_blank(message["content"]):
            layout.append(repr(message))
        else:
            layout.append(message["role"] if len(message) == 2 else repr(message | {"content": None}))
            texts.append(message["content"])
    return tuple(layout), texts


def _with_texts(example: Example, texts: Sequence[str]) -> Example:
    if isinstance(example.prompt, str):
        return example._replace(prompt=texts[0])
    remaining = iter(texts)
    messages = [x if _is_blank(x["content"]) else x | {"content": next(remaining)} for x in example.prompt]
    return example._replace(prompt=messages)


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _strings_in(chat: Chat) -> list[str]:
    """The quoted strings in the source of the model's templates."""
    stored = chat.tokenizer.chat_template or {}
    sources = stored.values() if isinstance(stored, dict) else [stored]
    return sorted({string for source in sources for string in strings_in(source)})
