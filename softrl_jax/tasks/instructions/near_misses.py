"""Edits that make a text just miss a constraint, for gold data.

A starting model seldom fails in these ways, so a verifier that saw only its samples would pass them all, and a policy
in training would find that out.
"""

import random
import re
from collections.abc import Callable, Sequence

from softrl_jax.data.examples import Constraint
from softrl_jax.tasks.instructions.content import OWN_WORDS

_SHARE = 0.5  # The other texts are left to fail, or not, in the model's own way.


def _halves(text: str) -> tuple[str, str]:
    words = text.split(" ")
    middle = (len(words) + 1) // 2
    return " ".join(words[:middle]), " ".join(words[middle:])


def _echo(text: str, rng: random.Random, prompt: str) -> str:
    """Half of the text gives way to a run of the prompt's words."""
    words = prompt.split()
    length = rng.randint(8, 16)
    start = rng.randint(0, max(len(words) - length, 0))
    parts = [_halves(text)[0], " ".join(words[start : start + length])]
    return " ".join(rng.sample(parts, 2))


_EDITS: dict[str, Callable[..., str]] = {
    OWN_WORDS: _echo,
    "detectable_format:title": lambda text, rng: re.sub("<<|>>", rng.choice(("", "*")), text),
    "startend:quotation": lambda text, rng: rng.choice(('"{} {}', '"{}" {}', '{} "{}"')).format(*_halves(text)),
    "startend:end_checker": lambda text, rng, end_phrase: f" {end_phrase} ".join(_halves(text)),
    "punctuation:no_comma": lambda text, rng: ", ".join(_halves(text.replace(",", ""))),
    "change_case:english_capital": lambda text, rng: f"{_halves(text)[0].upper()} {_halves(text)[1]}",
    "change_case:english_lowercase": lambda text, rng: text.capitalize(),
}


def edited_to_miss(text: str, constraints: Sequence[Constraint], rng: random.Random) -> str:
    """Edits may fail; relabel."""
    for item in constraints:
        if item.kind in _EDITS and rng.random() < _SHARE:
            text = _EDITS[item.kind](text, rng, **item.arguments)
    return text
