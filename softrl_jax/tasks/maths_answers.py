"""Finding the final answer in a worked solution, and spelling its numbers so that a LaTeX parser reads them."""

import re
from decimal import Decimal
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+(?P<opens>\{)| (?P<bare>[^\s${}]+))|\\[{}]|(?P<brace>[{}])")
_MARK = re.compile(r"(?<!#)####(?!#)(?P<answer>[^\n#]*)")
_NUMBER = r"[-−+]?\\?[$€£]?-?(?:\d[\d,]*+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+|/\d+)?(?:\\?%)?"
_QUANTITY = re.compile(rf"({_NUMBER})(?: (?!(?:pi|thousand|[a-z]+illion)\b)[a-z]{{3,}})+")
_JOINER = re.compile(r"(?:[\s$,;]|\\[\[\]() ,]|\\q?quad|\\text\{|\}|and|or|\w{1,3} ?=)*+")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d++\.?\d*+|\.\d++)[eE]([-+]?\d{1,3})(?!\w|\.\d)")
_TIMES_TEN = re.compile(r"(-?\d++\.?\d*+) ?(?:\\times|\\cdot|[×x*]) ?10\^(?:\{([-+]?\d{1,3})\}|([-+]?\d{1,3}))")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d )(?<!\d\\,)[1-9]\d{0,2}(?:(?:\\[, ]| )\d{3}(?!\d))++")


class Box(NamedTuple):
    content: str | None  # None if the text ends inside it.
    start: int
    end: int


def boxes(text: str) -> list[Box]:
    """The outermost boxes that are not empty, in order."""
    found = []
    depth = 0
    opening = None
    for token in _BOX.finditer(text):
        if opening is None:
            if token["opens"]:
                opening = token
                depth = 1
            elif token["bare"]:
                found.append(Box(token["bare"], token.start(), token.end()))
        elif token["opens"] or token["brace"] == "{":
            depth += 1
        elif token["brace"]:
            depth -= 1
            if depth == 0:
                if content := text[opening.end() : token.start()].strip():
                    found.append(Box(content, opening.start(), token.end()))
                opening = None
    if opening:
        # A draft's missing brace must not hide the last box.
        last = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
        if last > opening.start():
            return found + [Box(box.content, last + box.start, last + box.end) for box in boxes(text[last:])]
        found.append(Box(None, opening.start(), len(text)))
    return found


def final_answer(text: str) -> str | None:
    """The last box or GSM8K's `#### N`, whichever comes later; None with neither, and empty for a box that is cut off.

    Boxes joined by "and", "or" or a comma are one answer, so that a response cannot offer several.
    """
    found = boxes(text)
    if marked := _marked_answer(text[found[-1].end :] if found else text):
        return marked
    if not found:
        return None
    first = len(found) - 1
    while first > 0 and _joins(text[found[first - 1].end : found[first].start]):
        first -= 1
    return listed(found[first:])


def listed(found: list[Box]) -> str:
    contents = dict.fromkeys(box.content for box in found)
    return "" if None in contents else ", ".join(spelt_out(content) for content in contents if content)


def _joins(between: str) -> bool:
    return bool(_JOINER.fullmatch(between) and re.search(r"and|or|(?<!\\)[,;]", between))


def _marked_answer(text: str) -> str | None:
    """`####` also starts a Markdown heading, which has words, or has text below it."""
    text = text.rstrip()
    for mark in reversed(list(_MARK.finditer(text))):
        answer = spelt_out(mark["answer"])
        has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", answer)
        if re.fullmatch(_NUMBER, answer) or (answer and mark.end() == len(text) and not has_words):
            return answer
    return None


def plain_number(number: Decimal) -> str:
    digits = format(number, "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def with_plain_numbers(text: str) -> str:
    """1e-7 as 0.0000001, which would otherwise be read as Euler's number less 7."""
    return _SCIENTIFIC.sub(lambda match: plain_number(Decimal(match[0])), text)


def spelt_out(answer: str) -> str:
    """An answer without its wrapping or a unit in words, and with each number in plain digits."""
    answer = " ".join(answer.split()).lstrip("*$ ").rstrip("$. ")
    answer = answer.removesuffix("**").rstrip("$. ")
    if answer.startswith(("\\(", "\\[")) and answer.endswith(("\\)", "\\]")):
        answer = answer[2:-2].strip()
    answer = _SPACED_THOUSANDS.sub(lambda match: re.sub(r"\D", "", match[0]), answer)
    if quantity := _QUANTITY.fullmatch(answer):
        answer = quantity[1]
    if product := _TIMES_TEN.fullmatch(answer):
        answer = f"{product[1]}e{product[2] or product[3]}"
    return with_plain_numbers(answer)
