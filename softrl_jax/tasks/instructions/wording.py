"""Each rule as one sentence for a checklist, and the other ways in which a prompt may ask for it."""

import random
from collections.abc import Mapping
from typing import Any

from softrl_jax.data.examples import Constraint

_SENTENCES = {
    "keywords:existence": "Mention {keywords}.",
    "keywords:frequency": 'Use the word "{keyword}" {relation} {frequency} times.',
    "keywords:forbidden_words": "Never use {forbidden_words}.",
    "keywords:letter_frequency": 'Use the letter "{letter}" {let_relation} {let_frequency} times.',
    "language:response_language": 'Write only in the language whose ISO 639-1 code is "{language}".',
    "length_constraints:number_sentences": "Write {relation} {num_sentences} sentences.",
    "length_constraints:number_paragraphs": "Write exactly {num_paragraphs} parts with *** between them.",
    "length_constraints:number_words": "Write {relation} {num_words} words.",
    "length_constraints:nth_paragraph_first_word": (
        'Write exactly {num_paragraphs} paragraphs, and open number {nth_paragraph} with "{first_word}".'
    ),
    "detectable_content:number_placeholders": "Leave {num_placeholders} or more blanks in brackets, like [name].",
    "detectable_content:postscript": "Add a last note marked {postscript_marker}",
    "detectable_format:number_bullet_lists": "Give exactly {num_bullets} lines that start with a dash.",
    "detectable_format:constrained_response": 'Say "My answer is yes.", "My answer is no." or "My answer is maybe."',
    "detectable_format:number_highlighted_sections": "Put {num_highlights} or more phrases in *asterisks*.",
    "detectable_format:multiple_sections": 'Give {num_sections} parts, headed "{section_spliter} 1" and so on.',
    "detectable_format:json_format": "Reply with valid JSON and nothing else.",
    "detectable_format:title": "Give it a heading written <<like this>>.",
    "combination:two_responses": "Give two different answers with ****** between them.",
    "combination:repeat_prompt": "Begin by copying this exactly: {prompt_to_repeat}",
    "startend:end_checker": 'Make the last words "{end_phrase}"',
    "startend:quotation": "Put the whole reply inside double quotes.",
    "change_case:capital_word_frequency": "Have {capital_relation} {capital_frequency} words in full capitals.",
    "change_case:english_capital": "Write in English, in capital letters only.",
    "change_case:english_lowercase": "Write in English, in small letters only.",
    "punctuation:no_comma": "Leave out all commas.",
}
_PARAPHRASES = {
    "keywords:existence": ("Include the keyword {keywords} in your response.", "The word {keywords} must appear."),
    "keywords:frequency": (
        "The word {keyword} should appear {relation} {frequency} times.",
        'Make sure that "{keyword}" comes up {relation} {frequency} times in your answer.',
    ),
    "keywords:forbidden_words": (
        "Do not include the word {forbidden_words} in your response.",
        "Avoid the word {forbidden_words} throughout.",
    ),
    "length_constraints:number_sentences": (
        "Your response should contain {relation} {num_sentences} sentences.",
        "Keep it to {relation} {num_sentences} sentences.",
    ),
    "length_constraints:number_paragraphs": (
        "There should be exactly {num_paragraphs} paragraphs, separated by the markdown divider ***.",
        "Split your answer into {num_paragraphs} paragraphs, and put *** on a line between them.",
    ),
    "length_constraints:number_words": (
        "Answer in {relation} {num_words} words.",
        "Your whole response must have {relation} {num_words} words.",
    ),
    "detectable_content:number_placeholders": (
        "Include at least {num_placeholders} placeholders in square brackets, such as [address].",
        "Your answer needs {num_placeholders} or more placeholders marked with square brackets.",
    ),
    "detectable_content:postscript": (
        "Finish with a postscript starting with {postscript_marker}",
        "At the end of your response, add a postscript that begins with {postscript_marker}",
    ),
    "detectable_format:number_bullet_lists": (
        "Your answer must have exactly {num_bullets} bullet points, in markdown, such as: * A point.",
        "Use exactly {num_bullets} markdown bullet points.",
    ),
    "detectable_format:number_highlighted_sections": (
        "Highlight at least {num_highlights} sections with markdown, as in *highlighted section*.",
        "Italicize {num_highlights} or more parts of your answer by wrapping them in asterisks.",
    ),
    "detectable_format:multiple_sections": (
        "Your response must have {num_sections} sections. Start each with {section_spliter} X, where X is its number.",
        'Organize it in {num_sections} sections, marked "{section_spliter} 1" and "{section_spliter} 2".',
    ),
    "detectable_format:json_format": (
        "Wrap your entire output in JSON format.",
        "Your whole answer must be JSON. Markdown ticks are allowed.",
    ),
    "detectable_format:title": (
        "Include a title wrapped in double angular brackets, such as <<my title>>.",
        "Your answer needs a title in double angle brackets, i.e. <<title>>.",
    ),
    "combination:two_responses": (
        "Provide two different responses, separated by 6 asterisk symbols: ******.",
        "Write two versions, and separate them with ******.",
    ),
    "startend:end_checker": (
        'Finish your response with the exact phrase "{end_phrase}" Nothing may follow it.',
        "The very end of your answer should read: {end_phrase}",
    ),
    "startend:quotation": (
        "Wrap your entire response in double quotation marks.",
        "Your whole answer must begin and end with double quotes.",
    ),
    "change_case:capital_word_frequency": (
        "Words in all capital letters should appear {capital_relation} {capital_frequency} times.",
        "Stress {capital_relation} {capital_frequency} words by writing them in all caps.",
    ),
    "change_case:english_capital": (
        "Your entire response must be in English and in all capital letters.",
        "Use only uppercase letters. No lowercase letters are allowed.",
    ),
    "change_case:english_lowercase": (
        "Your entire response must be in English and in all lowercase letters.",
        "Use only lowercase letters. No capital letters are allowed.",
    ),
    "punctuation:no_comma": ("Do not use any commas in your response.", "Your answer must not contain a comma."),
}


def constraint(kind: str, arguments: Mapping[str, Any]) -> Constraint:
    return Constraint(kind, arguments, _filled(_SENTENCES[kind], kind, arguments))


def instruction(item: Constraint, rng: random.Random) -> str:
    """The constraint in one of its wordings."""
    sentence = rng.choice((_SENTENCES[item.kind], *_PARAPHRASES.get(item.kind, ())))
    return _filled(sentence, item.kind, item.arguments)


def _filled(sentence: str, kind: str, arguments: Mapping[str, Any]) -> str:
    joiner = " or " if kind == "keywords:forbidden_words" else " and "
    shown = {
        name: joiner.join(f'"{word}"' for word in value) if isinstance(value, list) else value
        for name, value in arguments.items()
    }
    return sentence.format(**shown)
