"""Training prompts with 1 to 5 compatible, checkable constraints, and edits that make a text meet each one."""

import json
import random
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from softrl_jax.data.examples import Constraint
from softrl_jax.tasks.instructions import content
from softrl_jax.tasks.instructions.rules import sentences
from softrl_jax.tasks.instructions.wording import constraint, instruction

_REQUESTS = (
    "Describe {}.",
    "Tell me one fact about {}.",
    "Write a short note about {}.",
    "Give a tip on {}.",
    "Explain {} to a child.",
    "Write a slogan for {}.",
    "Say why people like {}.",
    "Write a postcard about {}.",
    "What is hard about {}?",
    "Share a memory of {}.",
)
_KEYWORDS = ("lantern", "silver", "morning", "puzzle", "window", "gentle", "journey", "secret", "bright", "friend")
_COMMON_WORDS = ("the", "and", "is", "of", "you", "with")
_ENDINGS = ("That sums it up.", "Over and out.", "More next time.", "Thanks for reading.")


class _Kind(NamedTuple):
    options: Sequence[dict[str, Any]]
    edit: Callable[..., str]  # (text, **arguments) -> a text that meets the constraint.
    claims: str = ""  # Two kinds that claim the same thing are never combined.


def _options(name: str, values: Iterable[Any], **fixed: Any) -> list[dict[str, Any]]:
    return [{name: value, **fixed} for value in values]


def _divided(text: str, count: int) -> list[str]:
    words = re.sub(r"(?m)^\s*-|\*", "", text).split()
    words += ["more"] * (count - len(words))
    return [" ".join(words[len(words) * part // count : len(words) * (part + 1) // count]) for part in range(count)]


# In the order that edits apply in, so that a later one keeps what an earlier one did.
_KINDS = {
    "length_constraints:number_sentences": _Kind(
        _options("num_sentences", (2, 3), relation="less than"),
        lambda text, **_: " ".join(sentences(text)[:1]).rstrip(".!?"),
        "length note ending",
    ),
    "length_constraints:number_words": _Kind(
        _options("num_words", (20, 25, 30), relation="less than"),
        lambda text, num_words, relation: re.sub(rf"(?s)^((?:\W*\w+\b){{{num_words - 15}}}).*", r"\1", text),
        "length",
    ),
    "keywords:forbidden_words": _Kind(
        _options("forbidden_words", ([word] for word in _COMMON_WORDS)),
        lambda text, forbidden_words: re.sub(rf"(?i)\b{forbidden_words[0]}\b ?", "", text),
    ),
    "keywords:existence": _Kind(
        _options("keywords", ([word] for word in _KEYWORDS)), lambda text, keywords: f"{text} {keywords[0]}", "keyword"
    ),
    "keywords:frequency": _Kind(
        _options("keyword", _KEYWORDS, frequency=2, relation="at least"),
        lambda text, keyword, **_: f"{keyword} {text} {keyword}",
        "keyword",
    ),
    "change_case:capital_word_frequency": _Kind(
        _options("capital_frequency", (1, 2), capital_relation="at least"), lambda text, **_: f"SO TRUE {text}", "case"
    ),
    "detectable_content:number_placeholders": _Kind(
        _options("num_placeholders", (1, 2)), lambda text, **_: f"[name] {text} [place]", "marks"
    ),
    "detectable_format:number_highlighted_sections": _Kind(
        _options("num_highlights", (1, 2)), lambda text, **_: f"{text.replace('*', '')} *so* *good*", "marks layout"
    ),
    "detectable_format:number_bullet_lists": _Kind(
        _options("num_bullets", (2, 3)),
        lambda text, num_bullets: "".join(f"\n- {part}" for part in _divided(text, num_bullets)),
        "layout",
    ),
    "length_constraints:number_paragraphs": _Kind(
        _options("num_paragraphs", (2, 3)),
        lambda text, num_paragraphs: "\n***\n".join(_divided(text, num_paragraphs)),
        "layout",
    ),
    "detectable_format:multiple_sections": _Kind(
        _options("section_spliter", ("Part", "Step"), num_sections=2),
        lambda text, section_spliter, **_: "{0} 1\n{1}\n{0} 2\n{2}".format(section_spliter, *_divided(text, 2)),
        "layout case",
    ),
    "combination:two_responses": _Kind([{}], lambda text: "{}\n******\nAlso {}".format(*_divided(text, 2)), "layout"),
    "detectable_format:title": _Kind([{}], lambda text: f"<<A Note>>\n{text}", "title"),
    "detectable_content:postscript": _Kind(
        [{"postscript_marker": "P.S."}], lambda text, **_: f"{text}\nP.S. Write back soon.", "note"
    ),
    "startend:end_checker": _Kind(
        _options("end_phrase", _ENDINGS), lambda text, end_phrase: f"{text} {end_phrase}", "ending"
    ),
    "punctuation:no_comma": _Kind([{}], lambda text: text.replace(",", "")),
    "change_case:english_capital": _Kind([{}], str.upper, "case"),
    "change_case:english_lowercase": _Kind([{}], str.lower, "case"),
    "startend:quotation": _Kind([{}], lambda text: f'"{text}"', "wrapping"),
    "detectable_format:json_format": _Kind(
        [{}], lambda text: json.dumps({"reply": text}), "wrapping layout case ending note title length"
    ),
}
KINDS = tuple(_KINDS)


def generate(
    count: int, seed: int, held_out: bool = False, kinds: Sequence[str] = KINDS, with_content: bool = True
) -> list[tuple[str, tuple[Constraint, ...]]]:
    """Prompts with their constraints. Held-out prompts have topics of their own.

    Without content, the constraints are on form alone, and a response that repeats the prompt meets many of them.
    """
    rng = random.Random(2 * seed + held_out)
    topics = [topic for index, topic in enumerate(content.QUESTIONS) if (index % 5 == 0) == held_out]
    prompts = []
    for _ in range(count):
        wanted = rng.randint(1, 5)
        claimed = set[str]()
        chosen = list[Constraint]()
        for name in rng.sample(kinds, len(kinds)):
            if len(chosen) < wanted and claimed.isdisjoint(claims := _KINDS[name].claims.split()):
                claimed.update(claims)
                chosen.append(constraint(name, rng.choice(_KINDS[name].options)))
        request = rng.choice(_REQUESTS)
        topic = rng.choice(topics)
        if with_content:
            prompt = _with_question(request, topic, chosen, rng)
            chosen += content.criteria(topic, prompt)
        else:
            prompt = " ".join([request.format(topic), *(item.text for item in chosen)])
        prompts.append((prompt, tuple(chosen)))
    return prompts


def _with_question(request: str, topic: str, constraints: Sequence[Constraint], rng: random.Random) -> str:
    """Each instruction is worded in one of several ways, so that what is learnt does not hang on one sentence."""
    question = rng.choice(content.ASKINGS).format(content.QUESTIONS[topic][0])
    instructions = [instruction(item, rng) for item in constraints]
    return " ".join([request.format(topic), question, *instructions])


def edited_to_meet(text: str, constraints: Sequence[Constraint]) -> str:
    """For gold data: a weak model alone gives next to no passing example of some rules. Edits may fail; relabel."""
    for answer in (item.arguments["answer"] for item in constraints if item.kind == content.ANSWER):
        text = re.sub(r"(?<=[.!?])\s|$", f" Think of the {answer}. ", text, count=1)
    known = [item for item in constraints if item.kind in _KINDS and item.arguments in _KINDS[item.kind].options]
    for item in sorted(known, key=lambda item: KINDS.index(item.kind)):
        text = _KINDS[item.kind].edit(text, **item.arguments)
    return text.strip()
