"""A file of responses, lined up with the prompts that they answer."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from softrl_jax.data.examples import Example
from softrl_jax.data.prompts import PROMPT_COLUMNS, example_of
from softrl_jax.data.rows import Row
from softrl_jax.data.tables import read_rows
from softrl_jax.errors import UserError

RESPONSE_COLUMNS = ("response", "completion", "responses")
ID_COLUMNS = ("key", "id", "unique_id")


def read_responses(path: str, examples: Sequence[Example], suffix: str = "") -> list[list[str]]:
    """The same number of responses for each prompt, joined on an id, or else the prompt, or else by position.

    `suffix` is an instruction that the prompts in the file may end with.
    """
    rows = read_rows(path, RESPONSE_COLUMNS)
    everyone = [*rows, *(example.row for example in examples)]
    if column := next((name for name in ID_COLUMNS if all(row.find(name) for row in everyone)), None):
        theirs = [_id(row, column) for row in rows]
        ours = [_id(example.row, column) for example in examples]
    elif all(row.find(*PROMPT_COLUMNS) for row in rows):
        theirs = [" ".join(example_of(row).text.removesuffix(suffix).split()) for row in rows]
        ours = [" ".join(example.text.split()) for example in examples]
        theirs = _with_context_restored(theirs, ours, examples)
        if len(theirs) == len(ours):
            theirs = _with_edits_forgiven(theirs, ours, rows)
    elif len(rows) == len(examples):
        theirs = ours = [str(index) for index in range(len(rows))]
    else:
        raise UserError(f"{path} has {len(rows)} rows for {len(examples)} prompts, and no id or prompt to join on")

    places = defaultdict(list)
    taken = defaultdict[str, int](int)
    for index, key in enumerate(ours):
        places[key].append(index)
    responses: list[list[str]] = [[] for _ in examples]
    for key, row in zip(theirs, rows, strict=True):
        if key not in places:
            raise UserError(f"{row.where}: this response lines up with no prompt: '{key[:60]}'")
        responses[places[key][taken[key] % len(places[key])]] += _texts(row)  # Repeated prompts alternate.
        taken[key] += 1
    most = max(map(len, responses))
    for example, texts in zip(examples, responses, strict=True):
        if len(texts) != most or not texts:
            raise UserError(f"{example.row.where} has {len(texts)} responses in {path}, where others have {most}")
    return responses


def _id(row: Row, column: str) -> str:
    """pandas turns the id 7 into 7.0 where its column has a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", row.text(column).strip())


def _with_context_restored(theirs: list[str], ours: list[str], examples: Sequence[Example]) -> list[str]:
    """A file of responses often has only the user's last message, which will do where no other prompt has it."""
    by_last_message = defaultdict(set)
    for key, example in zip(ours, examples, strict=True):
        if not isinstance(example.prompt, str):
            by_last_message[" ".join(example.prompt[-1]["content"].split())].add(key)
    known = set(ours)
    whole = {last: min(keys) for last, keys in by_last_message.items() if len(keys) == 1 and last not in known}
    return [whole.get(key, key) for key in theirs]


def _texts(row: Row) -> list[str]:
    columns = row.filled(*RESPONSE_COLUMNS)
    if columns[:2] == ["response", "completion"] and row.require("response") != row.require("completion"):
        raise UserError(f"{row.where}: the columns 'response' and 'completion' could each be the response; rename one")
    if columns[:1] != ["responses"]:
        return [row.text(*RESPONSE_COLUMNS)]
    texts = row.structured("responses")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{row.where}: 'responses' must be a list of texts")
    return texts


def _with_edits_forgiven(theirs: list[str], ours: list[str], rows: Sequence[Row]) -> list[str]:
    """A prompt with no partner takes the one in its own row if that has none either, and they nearly agree."""
    known = set(ours)
    answered = set(theirs)
    matched = list(theirs)
    for index, (their, our) in enumerate(zip(theirs, ours, strict=True)):
        alone = their not in known and our not in answered
        if alone and difflib.SequenceMatcher(None, their.split(), our.split(), autojunk=False).ratio() >= 0.9:
            logging.getLogger(__name__).warning("%s: the prompt differs slightly; joined by row", rows[index].where)
            matched[index] = our
    return matched
