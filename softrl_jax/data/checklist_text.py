"""A checklist that is typed as text. Every line of it reaches the judge."""

import re
from collections.abc import Sequence

from softrl_jax.data.examples import Item
from softrl_jax.errors import UserError

LIST_MARKER = re.compile(r"^[ \t]*(?:\d+[.)]|[-*•])[ \t]+", re.MULTILINE)
_CHECKBOX = re.compile(r"\s*\[[ xX]\]\s+")
_ENTRY_NUMBER = re.compile(r"^[ \t]*(\d{1,6})[.)][ \t]", re.MULTILINE)
_NUMBER = r"\d{1,6}(?:\.\d+)?"
_SIGNED = rf"([-+−–]?{_NUMBER})"
_IMPORTANCE = re.compile(rf"\(importance:\s*{_SIGNED}\s*/\s*100\)", re.IGNORECASE)
_IN_BRACKETS = rf"[(\[](?:(?:weight|points) ?[:=]? ?{_SIGNED}|{_SIGNED} ?(?:points?|pts?))[)\]]"
# Points that say what they are: "(-9 points)", "[weight: 2]", "-9 points: ...".
_POINTS = re.compile(rf"^{_IN_BRACKETS}:?|{_IN_BRACKETS}\.?$|^{_SIGNED} ?(?:points?|pts?):", re.IGNORECASE)
# A number that stands where points would: "[-9] Says", "-9: says", "-9 Says", "Says (-9)", but not "-9 is the root".
_BARE_NUMBER = re.compile(
    rf"^[(\[]{_SIGNED}[)\]]:? |^{_SIGNED}(?:: | (?:[-–|] )?(?=[A-Z][a-z]))| [(\[]{_SIGNED}[)\]]\.?$"
)
_BEFORE_POINTS = tuple("([-+−–")


def parse_list(text: str, where: str = "a checklist") -> list[Item]:
    """Items from WildChecklists' `1) text (importance: 90/100)`, from a numbered or bulleted list, or one a line."""
    *parts, rest = _IMPORTANCE.split(text)
    pieces = [*parts[::2], rest]
    items = []
    for piece, following, importance in zip(pieces, pieces[1:], parts[1::2], strict=False):
        if _is_one_entry(piece, following):
            entries = [_plain_spacing(LIST_MARKER.sub("", piece.strip(), count=1))]
        else:
            entries = _entries(piece)
        if not entries or not entries[-1]:
            raise UserError(f"{where}: an item has no text")
        if len(entries) > 1:
            items += with_points(entries[:-1], where)
        items.append(Item(entries[-1], _number(importance) / 100))
    if rest.strip():
        items += with_points(_entries(rest), where)
    return items


def _is_one_entry(piece: str, following: str) -> bool:
    """Whether all the lines before an importance are its entry's. WildChecklists' entries may hold lists."""
    piece = piece.strip()
    if "\n" not in piece:
        return True
    first = _ENTRY_NUMBER.match(piece)
    if not first:
        return not LIST_MARKER.search(piece)
    successor = int(first[1]) + 1
    next_entry = _ENTRY_NUMBER.match(following.strip())
    if next_entry and int(next_entry[1]) == successor:
        return True
    return successor not in map(int, _ENTRY_NUMBER.findall(piece))


def _entries(text: str) -> list[str]:
    """One text for each item. A heading goes before each item under it, as it may be "The answer must not:"."""
    entries = []
    heading = ""
    heading_is_used = True
    for is_marked, entry in _paragraphs(text):
        if not is_marked and entry.rstrip("*_").endswith((":", "：")):
            heading = entry if heading_is_used else f"{heading} {entry}"
            heading_is_used = False
        elif any(character.isalnum() for character in entry) or entry.strip("-=*_•.,; "):  # Not a ruled line.
            entries.append(_under_heading(heading, entry))
            heading_is_used = True
    return entries if heading_is_used else [*entries, heading]


def _under_heading(heading: str, entry: str) -> str:
    if not heading:
        return entry
    points = _POINTS.match(entry) or _BARE_NUMBER.match(entry)
    end = points.end() if points else 0  # Points are looked for at the ends of an item.
    return _plain_spacing(f"{entry[:end]} {heading} {entry[end:]}")


def _paragraphs(text: str) -> list[tuple[bool, str]]:
    """Each line and whether it has a list marker, with a marked line's continuation joined to it."""
    paragraphs: list[tuple[bool, list[str]]] = []
    for line in filter(str.strip, text.splitlines()):
        marker = LIST_MARKER.match(line)
        rest = line[marker.end() :] if marker else line
        checkbox = _CHECKBOX.match(rest)
        if marker or checkbox:
            paragraphs.append((True, [rest[checkbox.end() :] if checkbox else rest]))
        elif paragraphs and paragraphs[-1][0] and _continues(paragraphs[-1][1][-1], line):
            paragraphs[-1][1].append(line)
        else:
            paragraphs.append((False, [line]))
    return [(is_marked, _plain_spacing(" ".join(lines))) for is_marked, lines in paragraphs]


def _continues(previous: str, line: str) -> bool:
    previous = previous.rstrip()
    if line[0].isspace() or not previous or previous.endswith((":", ",")):
        return True
    return line[0].islower() and not previous.endswith((".", "?", "!", ")"))


def with_points(entries: Sequence[str], where: str) -> list[Item]:
    """An item for each text, weighted by the points that are written at its start or its end."""
    if not any(map(_may_have_points, entries)):
        return list(map(Item, entries))
    stated = [_POINTS.search(entry) for entry in entries]
    bare = [_BARE_NUMBER.search(entry) for entry in entries]
    # Nobody writes "+2" for a quantity, so it shows that the numbers beside it are points.
    bare_are_points = any(stated) or any(match and _written(match).startswith("+") for match in bare)
    items = []
    for entry, points, number in zip(entries, stated, bare, strict=True):
        if match := points or (number if bare_are_points else None):
            if not (text := (entry[: match.start()] + entry[match.end() :]).strip()):
                raise UserError(f"{where}: an item has no text")
            items.append(Item(text, _number(_written(match))))
        elif number and _number(_written(number)) < 0:
            raise UserError(
                f"{where}: in '{entry[:60]}', {_written(number)} could be points or part of the criterion; "
                f"write '({_written(number)} points)', or move the number into the sentence"
            )
        else:
            items.append(Item(entry))
    return items


def _may_have_points(entry: str) -> bool:
    """Both patterns need a number or a bracket at one end, which is far quicker to see than they are to search for."""
    return entry[:1].isdigit() or entry.startswith(_BEFORE_POINTS) or entry.rstrip(".\n").endswith((")", "]"))


def _written(match: re.Match[str]) -> str:
    return next(group for group in match.groups() if group)


def with_plain_minus(number: str) -> str:
    """Word processors and papers write a minus sign or a dash."""
    return number.replace("−", "-").replace("–", "-")


def _number(written: str) -> float:
    return float(with_plain_minus(written))


def _plain_spacing(text: str) -> str:
    return " ".join(text.split())
