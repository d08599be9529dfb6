"""Puzzles as Shah et al. spell them: the clues, ANSWER, then `attribute house value` triples in solver order."""

import json

import numpy as np

from softrl_jax.tasks.grid import Puzzles
from softrl_jax.tasks.zebra.clues import ARITY, RELATIONS, SIZES, operand_houses, truth_table

DIGITS = tuple(map(str, range(max(SIZES))))
WORDS = (*DIGITS, "c", "n", "LHS", "RHS", "CLUE_END", "ANSWER", *RELATIONS)
_ID = {word: index for index, word in enumerate(WORDS)}
_BY_LOWER_CASE = {word.lower(): word for word in WORDS}


class Malformed(ValueError):
    """Says what is wrong with a puzzle. The reader adds where it is."""


def prompt_ids(clues: np.ndarray, houses: int, attributes: int) -> np.ndarray:
    """Indices [N, 13·K + 1] into WORDS for clues [N, K, 4], with -1 in the gaps."""
    attribute, value = np.divmod(clues[..., 1:], houses)
    is_house = attribute == attributes
    operands = np.stack([np.where(is_house, _ID["n"], _ID["c"]), np.where(is_house, 0, attribute), value], -1)
    operands = np.where(clues[..., 1:, None] < 0, -1, operands).reshape(*clues.shape[:2], 9)
    ids = np.empty((*clues.shape[:2], 13), np.int8)
    ids[..., 0] = clues[..., 0] + _ID[RELATIONS[0]]
    ids[..., [1, 5, 12]] = _ID["LHS"], _ID["RHS"], _ID["CLUE_END"]
    ids[..., 2:5] = operands[..., :3]
    ids[..., 6:12] = operands[..., 3:]
    ids[clues[..., 0] < 0] = -1
    return np.pad(ids.reshape(len(ids), -1), [(0, 0), (0, 1)], constant_values=_ID["ANSWER"])


def triples(houses: int, attributes: int) -> np.ndarray:
    """Indices [cells, values, 3] into WORDS."""
    return np.moveaxis(np.indices((attributes, houses, houses)), 0, -1).reshape(-1, houses, 3)


def to_json_lines(puzzles: Puzzles, houses: int, attributes: int) -> str:
    answers = triples(houses, attributes)[puzzles.order, np.take_along_axis(puzzles.solution, puzzles.order, -1)]
    ids = np.concatenate([prompt_ids(puzzles.clues, houses, attributes), answers.reshape(len(answers), -1)], -1)
    words = np.array(WORDS, object)
    return "".join(json.dumps({"tokens": words[row[row >= 0]].tolist()}) + "\n" for row in ids)


def from_tokens(tokens: object) -> tuple[tuple[int, int], Puzzles]:
    """One puzzle, checked against its own clues, and its size as (houses, attributes)."""
    tokens = tokens.split() if isinstance(tokens, str) else tokens
    if not isinstance(tokens, list | tuple):
        raise Malformed("its tokens are not a list")
    try:
        words = [_BY_LOWER_CASE[str(token).strip().lower()] for token in tokens]
    except KeyError as error:
        raise Malformed(f"unknown token {error}") from None
    if words.count("ANSWER") != 1:
        raise Malformed("it needs exactly one ANSWER")
    split = words.index("ANSWER")
    solution, order = _read_answer(words[split + 1 :])
    attributes, houses = solution.shape
    *spelt, rest = " ".join(words[:split]).split("CLUE_END")
    if rest or not spelt:
        raise Malformed("its clues must end with CLUE_END")
    clues = np.array([_read_clue(clue.split(), houses, attributes) for clue in spelt], np.int8)
    true = truth_table(houses)[clues[:, 0], *operand_houses(solution)[clues[:, 1:].T]]
    if not true.all():
        raise Malformed(f"its answer breaks the clue '{spelt[true.argmin()].strip()}'")
    return (houses, attributes), Puzzles(clues[None], solution.reshape(1, -1), order[None])


def _read_answer(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    if not words or len(words) % 3 or not set(words) <= set(DIGITS):
        raise Malformed("its answer is not a list of 'attribute house value' triples")
    attribute, house, value = np.array(words, np.int8).reshape(-1, 3).T
    attributes = int(attribute.max()) + 1
    houses = int(house.max()) + 1
    solution = np.full((attributes, houses), -1, np.int8)
    solution[attribute, house] = value
    whole = len(value) == solution.size and (np.sort(solution) == np.arange(houses)).all()
    if not whole or attributes not in SIZES or houses not in SIZES:
        raise Malformed("its answer does not fill a grid of 3 to 6 houses and attributes, with each value once")
    return solution, attribute * houses + house


def _read_clue(words: list[str], houses: int, attributes: int) -> list[int]:
    wrong = Malformed(f"cannot read the clue '{' '.join(words)}' for {houses} houses and {attributes} attributes")
    if not words or words[0] not in RELATIONS or words[1:2] + words[5:6] != ["LHS", "RHS"]:
        raise wrong
    relation = RELATIONS.index(words[0])
    spelt = words[2:5] + words[6:]
    if len(spelt) != 3 * ARITY[relation]:
        raise wrong
    clue = [relation, -1, -1, -1]
    for slot in range(ARITY[relation]):
        kind, attribute, value = spelt[3 * slot : 3 * slot + 3]
        if attribute not in {"c": DIGITS[:attributes], "n": ("0",)}.get(kind, ()) or value not in DIGITS[:houses]:
            raise wrong
        clue[1 + slot] = (int(attribute) if kind == "c" else attributes) * houses + int(value)
    return clue
