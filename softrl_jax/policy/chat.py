"""Text to token ids and back."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.examples import Example, Prompt
from softrl_jax.errors import UserError
from softrl_jax.models.chat_template import ChatTemplate, token_ids
from softrl_jax.policy import thinking
from softrl_jax.policy.questions import Questions
from softrl_jax.policy.stop_strings import StopStrings

_TAG_PIECES = {
    piece for style in thinking.STYLES for piece in thinking.pieces(style.start) + thinking.pieces(style.end)
}


class Reply(NamedTuple):
    ids: list[int]  # With the stop token.
    text: str  # All of it, as users' reward functions get it.
    answer: str  # Without the thinking, as built-in scorers and verifiers get it.
    finished: bool  # It ended by itself, and not at the limit.


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    stop_ids: tuple[int, ...]
    wrap_text: bool = True  # A text prompt becomes a user's message, where the model has a chat template.
    template_options: Mapping[str, Any] = field(default_factory=dict)  # The user's `chat_template_kwargs`.
    now: datetime = field(default_factory=datetime.now)  # What a template takes for today.
    vocab_size: int | None = None  # The rows of the model's embedding. A text with a token beyond them is refused.
    stop_strings: Sequence[str] = ()  # A reply ends with the token that completes one of these.

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Exactly the chat template's tokens, or for a model without one the tokenizer's, with no EOS added."""
        return self._encode(prompts, [None] * len(prompts), [f"prompt {n + 1}" for n in range(len(prompts))])

    def encode_examples(self, examples: Sequence[Example]) -> list[list[int]]:
        """As `encode`, with each example's tools."""
        prompts = [example.prompt for example in examples]
        return self._encode(prompts, [example.tools for example in examples], [e.row.where for e in examples])

    def encode_plain(self, texts: Sequence[str], direct: bool = True) -> list[list[int]]:
        """As `encode`, for a verifier's many questions, with thinking switched off where the template has a switch.

        With `direct`, thinking is also closed and the answer's wrapper opened, so that the next token is the verdict.
        """
        if self._wraps:
            encoded = self._ids(self._questions.render(texts, direct))
        else:
            encoded = [self._start + ids for ids in self._ids(texts)]
        return [self._embedded(ids, "a verifier's question") for ids in encoded]

    def encode_reply(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole answers, as the model would write them after a direct question, ended as the template ends them."""
        # An answer's first token depends on what precedes it: "Yes" after a line break, " Yes" after a colon.
        context, context_ids = self._reply_context
        encoded = []
        for text, ids in zip(texts, self._ids([context + text for text in texts]), strict=True):
            follows = ids[: len(context_ids)] == context_ids
            own = ids[len(context_ids) :] if follows else self._ids([text])[0]
            encoded.append(self._embedded(own + self._ending, "a reply"))
        return encoded

    def replies(self, prompt: Sequence[int], completions: np.ndarray) -> list[Reply]:
        """The replies in completions [G, T], which all follow the ids in `prompt`."""
        opened = self._opens_thinking(prompt)
        texts = self.decode(completions)
        tagged = list(texts)
        # Decoding drops the tags that are special tokens, so a row that has one is decoded again with them.
        rows = np.flatnonzero(np.isin(completions, list(self._special_tags)).any(-1))
        if rows.size:
            dropped = [*self._hidden_ids, *(self._special.keys() - self._special_tags.keys())]
            for row, text in zip(rows, self._decode(completions[rows], dropped, skip_special=False), strict=True):
                tagged[row] = text
        answers = [thinking.answer_of(text, opened, self._special_tags.values()) for text in tagged]
        ids = [row[row >= 0].tolist() for row in completions]
        return list(map(Reply, ids, texts, answers, self.finished(completions).tolist(), strict=True))

    def decode(self, completions: np.ndarray) -> list[str]:
        """One text for each row of ids [..., T], without padding, stop tokens, wrappers or other special tokens."""
        rows = completions.reshape(-1, completions.shape[-1])
        return [thinking.without_wrappers(text) for text in self._decode(rows, self._hidden_ids, skip_special=True)]

    def finished(self, completions: np.ndarray) -> Any:
        """Whether each row of ids [..., T] ended by itself, and not at the limit."""
        ended = np.isin(completions, self.stop_ids).any(-1)
        if self.stop_strings:
            rows = completions.reshape(-1, completions.shape[-1]).tolist()
            ended |= np.reshape([self.stop_length(row) is not None for row in rows], ended.shape)
        return ended

    def stop_length(self, ids: Sequence[int]) -> int | None:
        """How many of a reply's ids so far to keep, if they complete a stop string. Padding may follow them."""
        return self._stops.length(ids) if self.stop_strings else None

    @functools.cached_property
    def special_tokens(self) -> tuple[str, ...]:
        """The spellings that a text must not bring into a question: control tokens, and tokens with no embedding."""
        controls = {*self._special, *self._hidden_ids}
        return tuple(
            token.content
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if index in controls or token.content in _TAG_PIECES or not self._has_embedding(index)
        )

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template_options, self.now)

    @functools.cached_property
    def _stops(self) -> StopStrings:
        return StopStrings(self.tokenizer, self.stop_strings)

    @functools.cached_property
    def _questions(self) -> Questions:
        return Questions(self._template)

    @property
    def _wraps(self) -> bool:
        return self.wrap_text and self._template.exists

    def _encode(self, prompts: Sequence[Prompt], tools: Sequence[Any], places: Sequence[str]) -> list[list[int]]:
        texts = []
        starts = []
        for prompt, its_tools, where in zip(prompts, tools, places, strict=True):
            if isinstance(prompt, str) and not self._wraps:
                if its_tools:
                    raise UserError(f"{where}: tools need a chat template, and this prompt goes through none")
                texts.append(prompt)
                starts.append(self._start)
                continue
            if isinstance(prompt, str) and self._is_rendered(prompt):
                raise UserError(
                    f"{where}: the prompt has been through the chat template already, and would go through it again; "
                    "set chat to False"
                )
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            try:
                texts.append(self._template.prompt(messages, its_tools))
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            starts.append([])
        rows = zip(starts, self._ids(texts), places, strict=True)
        # A text that a template has rendered brings its own BOS.
        return [self._embedded(ids if ids[: len(start)] == start else start + ids, where) for start, ids, where in rows]

    def _is_rendered(self, text: str) -> bool:
        """Whether a text starts with a control token, and has the template's own header of a reply."""
        return text.startswith(self.special_tokens) and bool(self._header) and self._header in text

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return token_ids(self.tokenizer, list(texts))

    def _has_embedding(self, token: int) -> bool:
        return self.vocab_size is None or token < self.vocab_size

    def _embedded(self, ids: list[int], where: str) -> list[int]:
        """`ids`, checked: JAX would read another token's row in place of a missing one."""
        if self.vocab_size is not None and (largest := max(ids, default=0)) >= self.vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise UserError(
                f"{where}: the token {token!r} has no embedding: its id is {largest}, and the model has "
                f"{self.vocab_size} rows"
            )
        return ids

    @functools.cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a text: BOS, or nothing."""
        framed = self.tokenizer("a")["input_ids"]
        bare = self._ids(["a"])[0]
        return framed[: framed.index(bare[0])]

    @functools.cached_property
    def _reply_context(self) -> tuple[str, list[int]]:
        """The template's text before a direct answer, and those of its ids that the question ends with."""
        if not self._wraps:
            return "", []
        turn = self._questions.template.turn
        asked = turn.prompted + self._questions.lead_in
        context = turn.opening if turn.opening.rstrip(" ") == asked else asked
        asked_ids, answered = self._ids([asked, context + "Yes"])
        return (context, asked_ids) if len(answered) > len(asked_ids) else ("", [])

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The ids with which the template ends a reply, up to the first that stops it. Empty if none does."""
        ids = self._ids([self._template.turn.closing])[0]
        return next((ids[: index + 1] for index, token in enumerate(ids) if token in self.stop_ids), [])

    @functools.cached_property
    def _ending(self) -> list[int]:
        if self._wraps and self._closing:
            return self._closing
        eos = self.tokenizer.eos_token_id
        return list(self.stop_ids[:1]) if eos is None else [eos]

    @functools.cached_property
    def _hidden_ids(self) -> list[int]:
        """Stop tokens and wrappers, which no reader sees even if the tokenizer does not mark them special."""
        template = self._template
        backend = self.tokenizer.backend_tokenizer
        turn = template.turn
        wrappers = [token for token in template.markers(turn.closing) if token in self._closing[:-1]]
        if wrappers:  # The token that opens the pair is the last before the reply.
            wrappers += template.markers(turn.opening)[-1:]
        wrappers += [token for token in map(backend.token_to_id, thinking.WRAPPERS) if token is not None]
        return [*self.stop_ids, *(token for token in wrappers if backend.id_to_token(token) not in _TAG_PIECES)]

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @functools.cached_property
    def _special_tags(self) -> dict[int, str]:
        return {index: spelling for index, spelling in self._special.items() if spelling in _TAG_PIECES}

    @functools.cached_property
    def _header(self) -> str:
        """What a decoded prompt has between the user's last message and the reply, before any thinking."""
        prompted = self._template.turn.prompted
        return self._spell(self._ids([prompted[: thinking.first_tag(prompted)]])[0]).strip()

    def _opens_thinking(self, prompt: Sequence[int]) -> bool:
        text = self._spell([int(token) for token in prompt if token >= 0])
        reply_so_far = text.rpartition(self._header)[2] if self._header else text
        return thinking.open_thinking(reply_so_far) is not None

    def _spell(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _decode(self, rows: np.ndarray, dropped: list[int], skip_special: bool) -> list[str]:
        """An id that the tokenizer lacks, from a spare row of the embedding, decodes to nothing, as in transformers."""
        kept = (rows >= 0) & ~np.isin(rows, dropped)
        ids = [row[keep].tolist() for row, keep in zip(rows, kept, strict=True)]
        return self.tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=skip_special)
