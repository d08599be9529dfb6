"""Checkers for IFEval's 25 instructions (Zhou et al. 2023). Each takes the response and the instruction's kwargs."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from softrl_jax.data.examples import Constraint

Rule = Callable[..., bool]
_ABBREVIATIONS = (
    "mr mrs ms dr prof st sr jr vs inc ltd co corp mt gen sen rep u.s u.k a.m p.m jan feb aug sept oct nov dec"
)


def _compare(count: int, relation: str, limit: int) -> bool:
    return {"less than": count < limit, "at least": count >= limit}[relation]


@functools.cache
def _tokenizers() -> tuple[Any, Any]:
    """Punkt's algorithm with a list of abbreviations, as its trained model would need a download."""
    from nltk.tokenize import NLTKWordTokenizer, punkt

    parameters = punkt.PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return punkt.PunktSentenceTokenizer(parameters), NLTKWordTokenizer()


def sentences(text: str) -> list[str]:
    return _tokenizers()[0].tokenize(text)


@functools.lru_cache(64)
def _language(text: str) -> str | None:
    import langdetect

    langdetect.DetectorFactory.seed = 0
    try:
        return langdetect.detect(text)
    except langdetect.LangDetectException:
        return None


def _in_language(text: str, language: str) -> bool:
    return _language(text) in (language, None)


def _parts(text: str, separator: str) -> list[str] | None:
    """The non-empty parts, or None if one in the middle is empty."""
    parts = [part.strip() for part in text.split(separator)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _two_responses(text: str) -> bool:
    parts = _parts(text, "******") or []
    return len(parts) == len(set(parts)) == 2


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = text.split("\n\n")
    count = sum(bool(paragraph.strip()) for paragraph in paragraphs)
    if count != num_paragraphs or nth_paragraph > count or not (words := paragraphs[nth_paragraph - 1].split()):
        return False
    return re.split(r"""[.,?!'"]""", words[0].lstrip("'").lstrip('"'))[0].lower() == first_word.lower()


def _postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    pattern = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}.get(marker, re.escape(marker.lower()))
    return bool(re.search(pattern, text.lower()))


def _highlights(text: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(json|Json|JSON)?", "", text.strip()).removesuffix("```"))
    except ValueError, RecursionError:
        return False
    return True


def _capital_words(text: str, capital_frequency: int, capital_relation: str) -> bool:
    words = [word for sentence in sentences(text) for word in _tokenizers()[1].tokenize(sentence)]
    return _compare(sum(word.isupper() for word in words), capital_relation, capital_frequency)


def _count(pattern: str, text: str, flags: int = re.IGNORECASE) -> int:
    return sum(1 for _ in re.finditer(pattern, text, flags))


RULES: dict[str, Rule] = {
    "keywords:existence": lambda text, keywords: all(_count(keyword, text) for keyword in keywords),
    "keywords:frequency": lambda text, keyword, frequency, relation: _compare(
        _count(keyword.strip(), text), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(_count(rf"\b{word}\b", text) for word in forbidden_words)
    ),
    "keywords:letter_frequency": lambda text, letter, let_frequency, let_relation: _compare(
        text.lower().count(letter.strip().lower()), let_relation, let_frequency
    ),
    "language:response_language": _in_language,
    "length_constraints:number_sentences": lambda text, num_sentences, relation: _compare(
        len(sentences(text)), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_parts(text, "***") or []) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, num_words, relation: _compare(
        _count(r"\w+", text), relation, num_words
    ),
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        _count(r"\[[^\]\n]*\]", text) >= num_placeholders
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        _count(r"^[^\S\n]*(\*[^*]|-).*$", text, re.MULTILINE) == num_bullets
    ),
    "detectable_format:constrained_response": lambda text: bool(re.search(r"My answer is (yes|no|maybe)\.", text)),
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        _count(rf"{re.escape(section_spliter.strip())}\s?\d+", text, 0) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": lambda text: any(
        title.lstrip("<").rstrip(">").strip() for title in re.findall(r"<<[^\n]+>>", text)
    ),
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'".*"', text.strip(), re.DOTALL)),
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": lambda text: text.isupper() and _in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and _in_language(text, "en"),
    "punctuation:no_comma": lambda text: "," not in text,
}


def clean_arguments(kind: str, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """A rule's kwargs without the nulls that pad hub rows. Raises ValueError if they do not fit the rule."""
    cleaned = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in (arguments or {}).items()
        if value is not None
    }
    if set(cleaned) != set(wanted := _argument_names(kind)):
        raise ValueError(f"{kind} takes the kwargs {wanted}, not {list(cleaned)}")
    for name, value in cleaned.items():
        expected = _type_of(name)
        if not isinstance(value, expected):
            raise ValueError(f"{kind}: {name} must be of type {expected.__name__}, not {value!r}")
        if name.endswith("relation") and value not in ("less than", "at least"):
            raise ValueError(f"{kind}: {name} must be 'less than' or 'at least', not {value!r}")
        if kind.startswith("keywords:") and "word" in name:
            for pattern in value if isinstance(value, list) else [value]:
                try:
                    re.compile(str(pattern))
                except re.error:
                    raise ValueError(f"{kind}: keywords are regular expressions, and {pattern!r} is not one") from None
    return cleaned


def _type_of(argument: str) -> type:
    if argument.startswith(("num_", "nth_")) or argument.endswith("frequency"):
        return int
    return list if argument.endswith("words") else str


@functools.cache
def _argument_names(kind: str) -> list[str]:
    return list(inspect.signature(RULES[kind]).parameters)[1:]


def strict(constraint: Constraint, response: str) -> bool:
    return bool(response.strip()) and RULES[constraint.kind](response, **constraint.arguments)


def loose(constraint: Constraint, response: str) -> bool:
    """Passes if the response does, perhaps without its first line, its last line, or its asterisks."""
    lines = response.split("\n")
    variants = [response, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    return any(strict(constraint, text) for variant in variants for text in {variant, variant.replace("*", "")})
