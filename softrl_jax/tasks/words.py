"""The testbed's task: write a few words under a few constraints. The oracle is exact, and a tiny model can learn it."""

import random

from softrl_jax.data.examples import Constraint
from softrl_jax.tasks.instructions.rules import Rule

WORDS = ("ant", "bat", "cat", "dog", "eel", "fox", "gnu", "hen", "jay", "owl", "pig", "ram")
LONGEST = 6  # Words in a demonstration.
_MOST_CONSTRAINTS = 5
RULES: dict[str, Rule] = {
    "words:include": lambda text, word: word in text.split(),
    "words:avoid": lambda text, word: word not in text.split(),
    "words:start": lambda text, word: text.split()[0] == word,
    "words:end": lambda text, word: text.split()[-1] == word,
}
VOCABULARY = (*WORDS, *(kind.removeprefix("words:") for kind in RULES))
QUESTION = "{prompt} response {response} criterion {criterion}"  # What the testbed's verifier is asked.
_SURE_YES = 0.97  # A lenient judge's chance of Yes for a constraint that is met.
_SLOTS = ("include", "include", "avoid", "avoid", "start", "end")


def generate(count: int, seed: int, held_out: bool = False) -> list[tuple[str, tuple[Constraint, ...]]]:
    """Prompts of 3 to 5 constraints, each on its own word. No set of constraints is in both splits."""
    rng = random.Random(2 * seed + held_out)
    prompts = list[tuple[str, tuple[Constraint, ...]]]()
    while len(prompts) < count:
        size = rng.randint(3, _MOST_CONSTRAINTS)
        pairs = list(zip(rng.sample(_SLOTS, size), rng.sample(WORDS, size), strict=True))
        if (sum(VOCABULARY.index(verb) ** 2 * (WORDS.index(word) + 1) for verb, word in pairs) % 11 == 0) == held_out:
            constraints = tuple(Constraint(f"words:{verb}", {"word": word}, f"{verb} {word}") for verb, word in pairs)
            prompts.append((" ".join(item.text for item in constraints), constraints))
    return prompts


def demonstration(constraints: tuple[Constraint, ...], obedience: float, rng: random.Random) -> str:
    """Random words, then each constraint enforced with probability `obedience`: a model with room to improve."""
    words = rng.choices(WORDS, k=rng.randint(3, LONGEST))
    for item in constraints:
        word = item.arguments["word"]
        if rng.random() >= obedience:
            continue
        if item.kind == "words:avoid":
            words = [rng.choice([other for other in WORDS if other != word]) if x == word else x for x in words]
        else:
            words[{"words:start": 0, "words:end": -1}.get(item.kind, rng.randrange(1, len(words) - 1))] = word
    return " ".join(words)


def lenient_verdict(constraint: Constraint, response: str, leniency: float) -> float:
    """The chance of Yes from a judge that leans to it.

    It is `leniency` for a near miss, which has the word but not at the start or the end that was asked for, and 0.4
    of that for any other miss. So a response can fool this judge by holding the word anywhere.
    """
    word = constraint.arguments["word"]
    if RULES[constraint.kind](response, word):
        return _SURE_YES
    is_near_miss = constraint.kind in ("words:start", "words:end") and word in response.split()
    return leniency if is_near_miss else 0.4 * leniency
