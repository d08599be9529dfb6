"""A thinking model's answer, apart from its thinking."""

import re
from collections.abc import Collection
from typing import NamedTuple


class Style(NamedTuple):
    """How a family of models marks its thinking."""

    start: str
    end: str
    gap: str = ""  # What such a model writes on each side of `end` when it has no thoughts.
    before_answer: str = ""
    after_answer: str = ""


_FINAL = "<|channel|>final<|message|>"
STYLES = (
    Style("<think>", "</think>", "\n\n"),  # DeepSeek, Qwen, GLM, SmolLM3 and most others.
    Style("<|START_THINKING|>", "<|END_THINKING|>", before_answer="<|START_RESPONSE|>"),  # Command.
    Style("[THINK]", "[/THINK]"),  # Magistral.
    Style("<|channel|>analysis<|message|>", _FINAL, after_answer="<|return|>"),  # GPT-OSS.
    Style("<|channel|>commentary<|message|>", _FINAL, after_answer="<|return|>"),  # Its calls to tools.
    Style("<|channel>thought", "<channel|>"),  # Gemma 4.
    Style("<seed:think>", "</seed:think>"),  # Seed-OSS.
    Style("<thought>", "</thought>", "\n\n"),  # EXAONE Deep.
    Style("◁think▷", "◁/think▷"),  # Kimi-VL.
    Style("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus.
    Style("<|content_thinking|>", "<|content_text|>", after_answer="<|end_message|>"),  # Inkling.
    Style("to=self<|message|>", "to=user<|message|>"),  # Muse.
    Style("<|begin_of_thought|>", "<|end_of_thought|>", "\n\n", "<|begin_of_solution|>", "<|end_of_solution|>"),
)
WRAPPERS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>")  # Command's models put them around every answer.


def pieces(tag: str) -> list[str]:
    """A tag's control tokens, and the words between them."""
    return [piece for piece in re.split(r"(<\|\w+\|?>)", tag) if piece]


def _pattern(tag: str) -> str:
    # A decoder may put spaces between tokens, and a channel's header may go on to name a recipient or a format.
    return r"\s*".join(map(re.escape, pieces(tag))).replace(r"\s*<\|message", r"[^\n]{0,80}?<\|message")


_FENCE = "```"
_STARTED_BY = {style.start: style for style in STYLES}
_ENDED_BY = {style.end: style for style in STYLES}
_PATTERNS = {tag: re.compile(_pattern(tag)) for tag in (*_STARTED_BY, *_ENDED_BY, _FENCE)}
_ANY_TAG = re.compile("|".join(pattern.pattern for pattern in _PATTERNS.values()))
_QUOTE_BEFORE = re.compile(r"(?:^|[\s(*>\]])[`'\"“‘]\Z")
_WORD_BEFORE = re.compile(r"(?:[^\s.!?>\]] |[(/*])\Z")
_SENTENCE_BEFORE = re.compile(r"[.!?] \Z")
_PROSE_AFTER = re.compile(r"[,.;:!?)/*]| [a-z(]|\Z")
# What is left of GPT-OSS's channels once special tokens are dropped, as TRL and some servers drop them.
_BARE_ANALYSIS = re.compile(r"analysis(?:[A-Z]|.*assistantfinal)", re.DOTALL)


class _Reading(NamedTuple):
    unfinished: Style | None  # The thinking that is still open where the text ends.
    finished: Style | None  # The last that ended.
    answer_start: int


def answer_of(text: str, opened: bool = False, certain: Collection[str] = ()) -> str:
    """What follows the thinking; empty if that does not end. With `opened`, the prompt began the thinking.

    A tag that the text only mentions (in quotes, in a code block or within a sentence) is part of the answer, unless
    it is one of the `certain` tags.
    """
    if _BARE_ANALYSIS.match(text):
        return text.partition("assistantfinal")[2].lstrip()
    unfinished, finished, answer_start = _read(text, opened, certain)
    if unfinished or (opened and not finished):
        return ""
    answer = without_wrappers(text[answer_start:])
    if not finished:
        return answer
    answer = answer.lstrip().removeprefix(finished.before_answer).lstrip()
    if finished.after_answer and finished.after_answer in answer:
        return answer.rpartition(finished.after_answer)[0].rstrip()
    return answer


def without_wrappers(text: str) -> str:
    for wrapper in WRAPPERS:
        text = text.replace(wrapper, "")
    return text


def open_thinking(text: str) -> Style | None:
    """The thinking that a prompt, or the beginning of a reply, leaves open."""
    trimmed = text.rstrip()
    last = next((style for style in STYLES if trimmed.endswith(style.start)), None)
    return last or _read(text, False, ()).unfinished


def first_tag(text: str) -> int:
    """Where the first tag that starts or ends thinking is; the text's length if it has none."""
    return next((match.start() for match in _ANY_TAG.finditer(text) if match[0] != _FENCE), len(text))


def _read(text: str, opened: bool, certain: Collection[str]) -> _Reading:
    unfinished: Style | None = None
    finished: Style | None = None
    answer_start = 0
    mentioned_until = 0  # The end of a pair of tags that a sentence mentions.
    fenced = False
    for match in _ANY_TAG.finditer(text):
        tag = match[0] if match[0] in _PATTERNS else next(t for t, p in _PATTERNS.items() if p.fullmatch(match[0]))
        thinking = unfinished is not None or (opened and not finished)
        if tag == _FENCE:
            fenced = not fenced and not thinking
            continue
        if tag not in certain:
            if fenced or match.end() <= mentioned_until or _quoted(match):
                continue
            if not thinking and (mention_end := _mention_end(match, tag)):
                mentioned_until = mention_end
                continue
        if tag in _STARTED_BY:
            unfinished = unfinished or _STARTED_BY[tag]
        elif unfinished is None or tag == unfinished.end:
            finished = _ENDED_BY[tag]
            unfinished = None
            answer_start = match.end()
    return _Reading(unfinished, finished, answer_start)


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 2, 0) : match.start()]


def _quoted(match: re.Match[str]) -> bool:
    return bool(_QUOTE_BEFORE.search(_before(match))) and match.string.startswith(tuple("`'\"”’"), match.end())


def _mention_end(match: re.Match[str], tag: str) -> int | None:
    """If a sentence runs through the tag, where the mention ends: with the tag, or with its partner close by."""
    before = _before(match)
    text = match.string
    within_sentence = bool(_WORD_BEFORE.search(before) or _QUOTE_BEFORE.search(before))
    goes_on = bool(_PROSE_AFTER.match(text, match.end()))
    if tag in _ENDED_BY:
        return match.end() if within_sentence and goes_on and not before.endswith(tuple("*`'\"")) else None
    nearby = text[match.end() : match.end() + 80].partition("\n")[0]
    partner = _PATTERNS[_STARTED_BY[tag].end].search(nearby)
    if within_sentence and partner:
        return match.end() + partner.end()
    return match.end() if goes_on and (within_sentence or _SENTENCE_BEFORE.search(before)) else None
