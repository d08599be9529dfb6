"""The kinds of criterion that a run reports pass rates for. There are few, however many criteria the data has."""

from collections import Counter
from collections.abc import Sequence

from softrl_jax.data.examples import Item

OTHER = "other"
MAX_KINDS = 64  # Of rules' ids, tags and categories.
MAX_CRITERIA = 16  # That are kinds of their own.
_RECURRING_SHARE = 0.02  # Of the checklists.
_NAME_CHARACTERS = 80


class Kinds:
    """Chosen from a fixed sample of the checklists, so that a name means the same at every step and after a resume."""

    def __init__(self, checklists: Sequence[Sequence[Item]] = ()) -> None:
        given = Counter(item.kind for items in checklists for item in items if item.kind != OTHER)
        kinds = [kind for kind, _ in given.most_common(MAX_KINDS)]
        criteria = _recurring(checklists)
        names = _short_names([*kinds, *criteria])
        self._by_kind = dict(zip(kinds, names[: len(kinds)], strict=True))
        self._by_criterion = dict(zip(criteria, names[len(kinds) :], strict=True))

    def of(self, item: Item) -> str:
        if item.kind == OTHER:
            return self._by_criterion.get(item.text, OTHER)
        return self._by_kind.get(item.kind, OTHER)


def _recurring(checklists: Sequence[Sequence[Item]]) -> list[str]:
    """Of the criteria with no kind: all, if they are few, or else the commonest of those that prompts share."""
    counts = Counter(item.text for items in checklists for item in items if item.kind == OTHER)
    if len(counts) <= MAX_CRITERIA:
        return list(counts)
    least = max(2, _RECURRING_SHARE * len(checklists))
    return [text for text, count in counts.most_common(MAX_CRITERIA) if count >= least]


def _short_names(texts: Sequence[str]) -> list[str]:
    """One line each, and no two alike."""
    names: list[str] = []
    for number, text in enumerate(texts, 1):
        name = " ".join(text.split())
        if len(name) > _NAME_CHARACTERS:
            name = name[: _NAME_CHARACTERS - 1] + "…"
        names.append(f"{name} ({number})" if name in (*names, OTHER) else name)
    return names
