"""A tokenizer's chat template: rendering it, and reading from it how a reply begins and ends."""

import functools
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from softrl_jax.errors import UserError

Messages = list[dict[str, Any]]
# Stand-ins for the messages' contents, by which a rendered conversation is cut up.
QUESTION, _THOUGHT, _REPLY, _FOLLOW_UP = (f"\ue000{name}\ue000" for name in ("question", "thought", "reply", "more"))
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_RESERVED = {"add_generation_prompt", "continue_final_message", "conversation", "messages", "tokenize"}
_DATE_CODES = [flag + letter for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"] + ["f", "s"]
# transformers hands a template only plain data, so the clock is replaced by a macro that shadows its own.
_CLOCK = """{% macro strftime_now(format) %}
{% set dates = DATES %}
{% for stretch in format.split('%%') %}
{{ '' if loop.first else '%' }}{% for part in stretch.split('%') %}
{% set code = part[:2] if part[:1] == '-' else part[:1] %}
{{ part if loop.first else dates.get(code, '%' ~ code) ~ part[code | length:] }}{% endfor %}
{% endfor %}
{% endmacro %}
"""


class Turn(NamedTuple):
    """The template's own text around a reply. A part is empty where the template does not show it."""

    prompted: str  # From the user's message to the end of the generation prompt.
    opening: str  # From the user's message to a finished reply.
    closing: str  # After a reply that ends the conversation.
    between: str  # From a reply to the user's next message.
    after_thought: str  # From a reply's thinking to its answer.


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    options: Mapping[str, Any] = field(default_factory=dict)  # Variables for the template.
    now: datetime = field(default_factory=datetime.now)

    def __post_init__(self) -> None:
        if reserved := sorted(_RESERVED & self.options.keys()):
            raise UserError(f"chat_template_kwargs cannot set {reserved[0]}: it follows from each prompt")
        stored = self.tokenizer.chat_template
        names = list(stored) if isinstance(stored, dict) else []
        if "chat_template" in self.options and self.options["chat_template"] not in names:
            # The stop tokens and the export follow the stored template.
            raise UserError("chat_template_kwargs cannot bring a new template; give it as model.chat_template")

    @property
    def exists(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def source(self, tools: list[dict[str, Any]] | None = None) -> str:
        """The Jinja text. A tokenizer may have one for conversations with tools, and one for the rest."""
        if not self.exists:
            raise UserError("the prompts are chat messages, but the model's tokenizer has no chat template")
        try:
            return self.tokenizer.get_chat_template(self.options.get("chat_template"), tools)
        except ValueError:
            names = ", ".join(self.tokenizer.chat_template)
            raise UserError(f"name a chat template with chat_template_kwargs' chat_template: {names}") from None

    def prompt(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
        """The text that the model continues: a new reply, or the last message if that is its own."""
        resumes = messages[-1]["role"] == "assistant"
        return self._render(messages, tools, add_generation_prompt=not resumes, continue_final_message=resumes)

    def ask(self, text: str) -> str:
        return self.prompt([{"role": "user", "content": text}])

    @functools.cached_property
    def turn(self) -> Turn:
        question = {"role": "user", "content": QUESTION}
        reply = {"role": "assistant", "content": _REPLY}
        follow_up = {"role": "user", "content": _FOLLOW_UP}
        return Turn(
            prompted=self._part([question], QUESTION, add_generation_prompt=True),
            opening=self._part([question, reply], QUESTION, _REPLY),
            closing=self._part([question, reply], _REPLY),
            between=self._part([question, reply, follow_up], _REPLY, _FOLLOW_UP),
            after_thought=self._part([question, {**reply, "reasoning_content": _THOUGHT}], _THOUGHT, _REPLY),
        )

    def end_of_turn(self, known_stops: Collection[int]) -> int | None:
        """The token with which the template ends a reply, if it has one."""
        turn = self.turn
        after_question = self.markers(turn.prompted)
        between = self.markers(turn.between)
        inside_reply = self.markers(turn.after_thought)
        if "<|channel|>" in self._added.values():  # In harmony this ends each of a reply's messages, thinking too.
            inside_reply += self.markers("<|end|>")
        closing = []
        for token in self.markers(turn.closing):
            if token not in inside_reply:
                closing.append(token)
            if token in known_stops:
                break
        # Most templates end every role's turn alike. What precedes that token wraps the reply.
        if after_question and after_question[0] in closing and after_question[0] in between:
            return after_question[0]
        # Some write the next reply's header unasked, and some add an EOS to the conversation's last turn alone.
        own = [token for token in closing if token not in after_question]
        every_turn = [token for token in own if token in between]
        return (every_turn or own)[-1] if own else None

    def markers(self, text: str) -> list[int]:
        """The ids of the control tokens in a piece of the template's text."""
        found = []
        for token in token_ids(self.tokenizer, [text])[0]:
            spelling = self.tokenizer.backend_tokenizer.id_to_token(token)
            if spelling.strip() and spelling in text and (token in self._added or _TAG.fullmatch(spelling)):
                found.append(token)
        return found

    @functools.cached_property
    def _added(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}

    @functools.cached_property
    def _clock(self) -> str:
        return _CLOCK.replace("DATES", json.dumps({code: self.now.strftime(f"%{code}") for code in _DATE_CODES}))

    def _part(self, messages: Messages, start: str, end: str = "", **flags: bool) -> str:
        """What the template writes after the stand-in `start`, up to `end` or to its own end."""
        try:
            _, started, rest = self._render(messages, None, **flags).rpartition(start)
        except UserError:  # A template may refuse these made-up turns and still serve the user's.
            return ""
        if not started or end not in rest:
            return ""
        return rest.partition(end)[0] if end else rest

    def _render(self, messages: Messages, tools: list[dict[str, Any]] | None, **flags: bool) -> str:
        options = {**self.options, **flags, "tools": tools or self.options.get("tools")}
        source = self.source(options["tools"])
        if tools and "tools" not in source:
            raise UserError("the model's chat template has no place for tools; drop or rename the tools column")
        options["chat_template"] = self._clock + source if "strftime_now" in source else source
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise UserError(f"the model's chat template refuses the conversation: {reason:.300}") from None


def strings_in(source: str) -> set[str]:
    """The quoted strings of a template, among which is any text that it looks for in a message."""
    import jinja2

    return {token.value for token in jinja2.Environment().lexer.tokenize(source) if token.type == "string"} - {""}


def token_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Each text's own tokens, with no BOS or EOS added."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # A tokenizer.json may ask for either.
    backend.no_padding()
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
