"""A verifier's questions in a chat template: thousands a step, with thinking switched off."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from softrl_jax.errors import UserError
from softrl_jax.models.chat_template import QUESTION, ChatTemplate, strings_in
from softrl_jax.policy.thinking import STYLES, WRAPPERS, Style, first_tag, open_thinking, pieces

_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and most others'; DeepSeek's and Granite's.
_AWKWARD = (
    " \n\tMixed case, \"quotes\", 'marks', <b> & \\ {é}  日本\r\n\n\n%s\t\n "  # For a template to trim or escape.
)


@dataclass(frozen=True)
class Questions:
    policy_template: ChatTemplate

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return self._switched(False)

    def render(self, texts: Sequence[str], direct: bool) -> list[str]:
        """Each text as a user's message. With `direct`, followed by all that comes before the answer's first token."""
        prompts = self._framed(texts)
        if not direct:
            return prompts
        usual = self.template.turn.prompted
        return [
            prompt + (self.lead_in if usual and prompt.endswith(usual) else self._end(prompt)) for prompt in prompts
        ]

    @functools.cached_property
    def lead_in(self) -> str:
        """What stands between the generation prompt and a direct answer: the end of thinking, and any wrapper."""
        turn = self.template.turn
        written = turn.opening.removeprefix(turn.prompted) if turn.opening.startswith(turn.prompted) else ""
        if not written.strip(" "):  # A space belongs to the answer's first token.
            written = ""
        so_far = turn.prompted + written
        settled = written.strip() or first_tag(so_far) < len(so_far) or WRAPPERS[0] in so_far
        if not settled and (style := self._own_style()):
            written += self._apart(so_far, style.start)
        written += self._closing(turn.prompted + written)
        if WRAPPERS[0] not in turn.prompted + written and self._knows(WRAPPERS[0]):
            written += self._apart(turn.prompted + written, WRAPPERS[0])
        return written

    def _apart(self, text: str, tag: str) -> str:
        """`tag` as it follows `text`: on a new line, unless it is a token that cannot merge with the last word."""
        return tag if self._is_token(tag) or text[-1:].isspace() else "\n" + tag

    def _end(self, prompt: str) -> str:
        """The lead-in of a prompt whose text changed the generation prompt, as "/think" can."""
        last_word = "".join(prompt.split()[-1:])
        return self._closing(last_word + prompt[len(prompt.rstrip()) :])

    def _closing(self, text: str) -> str:
        """What ends the thinking that `text` leaves open, and opens the answer."""
        style = open_thinking(text)
        if style is None:
            ended = next((style for style in STYLES if text.rstrip().endswith(style.end)), None)
            return self._before_answer(ended) if ended else ""
        gap = style.gap or ("" if self._is_token(style.end) else "\n")
        before_end = gap.removeprefix("\n") if text.endswith("\n") else gap
        return before_end + style.end + gap + self._before_answer(style)

    def _before_answer(self, style: Style) -> str:
        return style.before_answer + style.gap if style.before_answer and self._knows(style.before_answer) else ""

    def _own_style(self) -> Style | None:
        """The thinking that the model would open by itself."""
        if self._switched(True).ask(QUESTION) != self.template.ask(QUESTION):
            return None
        # An empty block costs a model that would not have thought far less than a verdict read in the wrong place.
        return next((style for style in STYLES if self._knows(style.start) or self._knows(style.end)), None)

    def _is_token(self, tag: str) -> bool:
        return any(piece in self.template.tokenizer.get_added_vocab() for piece in pieces(tag))

    def _knows(self, tag: str) -> bool:
        """Whether the template spells the tag, or the vocabulary has its control tokens."""
        controls = [piece for piece in pieces(tag) if not piece[0].isalpha()]
        token_to_id = self.template.tokenizer.backend_tokenizer.token_to_id
        return tag in self.template.source() or all(token_to_id(piece) is not None for piece in controls)

    def _switched(self, thinking: bool) -> ChatTemplate:
        options = {**self.policy_template.options, **dict.fromkeys(_SWITCHES, thinking)}
        return dataclasses.replace(self.policy_template, options=options)

    def _framed(self, texts: Sequence[str]) -> list[str]:
        """What the template gives for each text. It is run only for those that it would not simply copy."""
        if not texts or not self._copies(max(texts, key=len)):
            return [self.template.ask(text) for text in texts]
        return [
            self.template.ask(text) if self._is_special(text) else self._trim(text).join(self._frame) for text in texts
        ]

    def _is_special(self, text: str) -> bool:
        return not text.strip() or any(trigger in text for trigger in self._triggers)

    def _copies(self, longest: str) -> bool:
        """Whether the template neither escapes a text nor cuts it short."""
        return self._is_copied(_AWKWARD) and (self._is_special(longest) or self._is_copied(longest))

    def _is_copied(self, text: str) -> bool:
        try:
            return self.template.ask(text) == self._trim(text).join(self._frame)
        except UserError:
            return False

    @functools.cached_property
    def _frame(self) -> list[str]:
        return self.template.ask(QUESTION).split(QUESTION)

    @functools.cached_property
    def _trim(self) -> Callable[[str], str]:
        return str if self.template.ask(f" {QUESTION} ") == f" {QUESTION} ".join(self._frame) else str.strip

    @functools.cached_property
    def _triggers(self) -> list[str]:
        """The strings that the template looks for in a message."""
        strings = strings_in(self.template.source())
        return [string for string in strings if not self._is_copied(f"{string}a{string}b{string}")]
