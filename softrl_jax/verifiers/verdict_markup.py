"""A verifier's reply as plain prose in its own voice: quotations go, and JSON and tags become `verdict: yes`."""

import re
import unicodedata
from typing import NamedTuple

YES_WORDS = r"yes|true|pass(?:ed|es)?|met|satisfied|是"
NO_WORDS = r"no|false|fail(?:ed|s)?|not met|unmet|not satisfied|unsatisfied|否"
WORD = rf"(?:{YES_WORDS}|{NO_WORDS})"
_NAME = r"answer|verdict|judge?ment|decision|conclusion|result|grade|assessment|evaluation|rating"
LABEL = (
    rf"(?:(?:final |overall )?(?:{_NAME})|(?:criteri(?:a|on) )?(?:met|satisfied)|meets (?:the )?criteri(?:a|on)"
    r"|pass(?:ed|es)?|overall|(?:最终)?(?:答案|结论))"
)
# Words that give what follows to someone else: the response, the instructions or an example.
SAYING = (
    r"says?|said|saying|states?|stated|stating|claim(?:s|ed|ing)?|writes|wrote|reads|asserts?|argues|declares|insists"
    r"|concludes|answers|answered|replies|replied|responds|(?:end|begin|start|open|close)\w{0,4} with|asks|asked|tells"
    r"|told|instructs|instructed|quot\w{1,3}|according to|e\.g\.?|for example"
)
# These do so only when it follows at once: "it contains commas, so ..." reports nothing.
HOLDING = r"contain(?:s|ed|ing)?|includes?|outputs|returns|prints|gives|gave|appends|adds|uses|demands|expects"
_INTRODUCTION = re.compile(
    rf"(?:\b(?:{SAYING}|{HOLDING})(?: (?:only|just|this|the|a|following|line|text|phrase|string|json)){{0,3}}"
    r"|^ ?(?:here is )?(?:the )?response(?: is| was)?|\b(?:its|response's) (?:\w+ ){0,2}(?:line|text|output)(?: is)?):$"
)
QUOTATION = "◇"  # Stands where a quotation was.
UNSURE = "◈"  # Begins a last sentence that is in quotation marks, but may be the verifier's own.

_DATA_TAGS = "response|prompt|criterion|quote"
_SPAN = re.compile(
    r"""(?P<json>(?:\[\s?)?\{\s?["']?[\w -]{1,40}["']?\s?:)"""
    r"|```(?:[a-z]*\n|json)?(?P<fenced>(?:[^`]|`(?!``))*+)```"
    rf"|<(?P<tag>{_DATA_TAGS})>(?P<tagged>(?:[^<]|<(?!/?(?:{_DATA_TAGS})>))*+)</(?P=tag)>"
    r'|(?<![a-z0-9\\])"(?P<double>(?:[^"\\]|\\.)*+)(?<![ \n])"(?![a-z0-9])'
    r"|(?<![a-z0-9])'(?P<single>(?:[^'\n]|(?<=[a-z0-9])'(?=[a-z0-9]))*+)'"
    r"|[“„«「](?P<curly>[^“„«「”»」]*+)[”»」]|`(?P<code>[^`\n]++)`|^> ?(?P<block>[^\n]*)",
    re.MULTILINE | re.DOTALL,
)
# Models write loose JSON: single quotes, bare keys, and quotation marks left unescaped inside a string.
_RUN = r"(?:\\.|(?!(?P=quote)).)*+"
_DELIMITER = r"\s?(?:[,:}\]]|\Z)"
_TOKEN = re.compile(
    r"\s?(?:(?P<mark>[\[\]{}:,])"
    rf"""|(?P<quote>["'])(?P<string>{_RUN}(?:(?P=quote)(?!{_DELIMITER}){_RUN}){{0,40}}+)(?P=quote)"""
    rf"|(?P<bare>[\w.+-]++)(?={_DELIMITER}))",
    re.DOTALL,
)
_KEYS = (  # From the surest to the least sure: a field called "answer" may repeat the response's.
    rf"(?:final|overall) ?(?:{_NAME})",
    r"verdict|judge?ment|decision|(?:criteri(?:a|on) ?|is ?)?(?:met|satisfied)|meets ?criteri(?:a|on)|pass(?:ed|es)?",
    rf"{_NAME}|label|(?:is ?)?correct",
)
_WRAPPED = re.compile(
    rf"<(?P<tag>{LABEL})>\s?(?P<tagged>{WORD})(?:[.!]?\s?(?:</(?P=tag)>|\Z)|[.,] )"
    rf"|\[\[ ?(?P<bracketed>{WORD}) ?\]\]|\\(?:boxed|fbox) ?\{{[ {{]*+(?P<boxed>{WORD})[. ]?\}}"
)
_REASON_TAG = re.compile(r"<(reasoning|reason|explanation|analysis|rationale)>(?:[^<]|<(?!/?\1>))*+</\1>")


def own_words(answer: str) -> str:
    """Lowercase, with single spaces and line breaks, and with no Markdown or LaTeX."""
    text = unicodedata.normalize("NFKC", answer).lower().translate(str.maketrans("。‘’_", ".'' ", "*"))
    text = _without_quotations(_squeezed(text))
    text = re.sub(r"\\(?:text|math)[a-z]*", "", text)
    text = _WRAPPED.sub(_unwrapped, text)
    text = _squeezed(_REASON_TAG.sub("\n", text))
    text = re.sub(r"</?[a-z][a-z ]{0,20}>|<\|[a-z ]{1,30}\|>|\\[\[\]()]|[#${}\[\]]", " ", text)
    # A label may have a line to itself, as a heading does.
    return re.sub(rf"(^{LABEL}|{LABEL}(?: is)?(?= ?:)) ?:?\n(?=\W{{0,3}}{WORD})", r"\1: ", _squeezed(text), flags=re.M)


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", lambda space: "\n" if "\n" in space[0] else " ", text).strip()


def _unwrapped(match: re.Match[str]) -> str:
    word = match["tagged"] or match["bracketed"] or match["boxed"]
    if _follows_label(match.string, match.start()):
        return f"{word} "
    return f" {match['tag'] or 'verdict'}: {word}; "


def _follows_label(text: str, position: int) -> bool:
    return bool(re.search(rf"{LABEL}[\"']?(?: is)? ?[:=>-]?[\s$]*\Z", text[max(0, position - 40) : position]))


def is_introduced(text: str, position: int) -> bool:
    """Whether what starts here follows words like `the response ends with:`."""
    before = text[max(0, position - 200) : position].rstrip()
    return before.endswith(":") and bool(_INTRODUCTION.search(re.split(r"[.!?]\s|\n", before)[-1]))


def _without_quotations(text: str) -> str:
    parts = []
    position = 0
    while span := _SPAN.search(text, position):
        parts.append(text[position : span.start()])
        if span["json"]:
            replacement, position = _read_json(text, span.start())
        else:
            replacement = _read_quotation(span)
            position = span.end()
        parts.append(replacement)
    return "".join(parts) + text[position:]


def _read_quotation(span: re.Match[str]) -> str:
    assert span.lastgroup
    text = span.string
    inside = span[span.lastgroup].strip()
    opens = span.start() == 0
    closes = text[span.end() : span.end() + 2] in ("", ".")
    if is_introduced(text, span.start()) and not _follows_label(text, span.start()):
        return QUOTATION
    if span.lastgroup == "fenced":
        is_own = opens or closes or inside.startswith(("{", "[", "<"))
        return f"\n{_without_quotations(inside)}\n" if is_own else f"{QUOTATION}\n"
    if re.fullmatch(LABEL, inside) and text.startswith(":", span.end()):
        return inside
    if re.fullmatch(rf"{WORD}[.!]?", inside) and _follows_label(text, span.start()):
        return inside
    starts_sentence = opens or text[max(0, span.start() - 2) : span.start()].endswith(("\n", ". "))
    if closes and starts_sentence and re.fullmatch(rf"(?:{LABEL}: ?)?{WORD}[.!]?", inside):
        return UNSURE + inside
    return QUOTATION


class _Field(NamedTuple):
    depth: int
    doubt: int  # Its key's place in _KEYS.
    value: str


def _read_json(text: str, start: int) -> tuple[str, int]:
    """The object at `start` as a sentence, and where it ends. Its outermost and surest verdict fields must agree."""
    fields = []
    depth = 0
    position = start
    key = previous = ""
    while token := _TOKEN.match(text, position):
        position = token.end()
        value = token["string"] or token["bare"] or ""
        if token["mark"] in ("{", "["):
            depth += 1
        elif token["mark"] in ("}", "]"):
            depth -= 1
        elif not token["mark"] and previous == ":":
            doubts = [doubt for doubt, pattern in enumerate(_KEYS) if re.fullmatch(pattern, key)]
            if doubts and (word := _field_word(value, doubts[0])):
                fields.append(_Field(depth, doubts[0], word))
        elif not token["mark"]:
            key = value
        previous = token["mark"]
        if depth == 0:
            break
    if not fields:
        return QUOTATION, position
    best = min(fields)
    words = {field.value for field in fields if (field.depth, field.doubt) == (best.depth, best.doubt)}
    word = best.value if len(words) == 1 else "unclear"
    return f"{word}; " if _follows_label(text, start) else f" verdict: {word}; ", position


def _field_word(value: str, doubt: int) -> str | None:
    """yes, no or unclear; None for a field that, going by its key and value, holds something else."""
    is_verdict_key = doubt < len(_KEYS) - 1
    for word, spellings, digit in (("yes", YES_WORDS, "1"), ("no", NO_WORDS, "0")):
        if re.match(rf" ?(?:{spellings})(?:[.!]|, | ?$)", value) or (is_verdict_key and value == digit):
            return word
    return "unclear" if is_verdict_key else None
