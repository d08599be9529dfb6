"""What every verifier takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from softrl_jax.data.examples import Example, Item
from softrl_jax.data.tables import column_name
from softrl_jax.errors import UserError
from softrl_jax.objectives.checklist import INVALID, NO, YES

HOLISTIC = "holistic"  # The kind of an item that stands for a whole checklist.
HOLISTIC_CRITERION = "The response does everything that the prompt asks."
_RULE_COLUMNS = ("instruction_id_list", "kwargs", "ground_truth")
_KEPT_START = 400  # Characters of a judge's reply.
_KEPT_END = 600


@dataclass(frozen=True)
class Case:
    """A response to judge against each item of a checklist. It is all that a verifier is handed."""

    prompt: str
    response: str
    items: tuple[Item, ...]
    columns: Mapping[str, Any] = field(default_factory=dict)  # Those of the data that the verifier asked for.


def columns_for(example: Example, names: Sequence[str]) -> dict[str, Any]:
    """The example's cells in the columns that a verifier reads. One that holds the prompt's rules is refused."""
    if example.constraints and (hidden := [name for name in names if column_name(name) in _RULE_COLUMNS]):
        raise UserError(f"the verifier asks for '{hidden[0]}', which holds the rules that measure it")
    return {name: example.row.require(*dict.fromkeys([name, column_name(name)])) for name in names}


class Verdicts(NamedTuple):
    """For N cases, padded to the longest checklist K, with J votes an item."""

    votes: np.ndarray  # [N, K, J] int8: YES, NO, INVALID or FAILED
    probability: np.ndarray  # [N, K] float32: P(Yes), or the valid votes' share of Yes; NaN with none
    unread: str | None = None  # One reply that had no verdict, to show the user.
    texts: np.ndarray | None = None  # [N, K, J] objects: an `excerpt` of each vote's reply, or None


class Verifier(Protocol):
    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        """Judges every item of every case. `seed` fixes the votes of a verifier that draws them locally."""


def by_item(cases: Sequence[Case], values: ArrayLike, empty: Any) -> np.ndarray:
    """Values for every item of every case, in order, as [N, K, ...] with `empty` as padding."""
    real = item_mask(cases)
    flat = np.asarray(values)
    array = np.full((*real.shape, *flat.shape[1:]), empty, np.result_type(flat, empty))
    array[real] = flat
    return array


def item_weights(cases: Sequence[Case]) -> np.ndarray:
    """[N, K], with 0 for padding."""
    return by_item(cases, [item.weight for case in cases for item in case.items], 0.0)


def item_mask(cases: Sequence[Case]) -> np.ndarray:
    counts = np.array([len(case.items) for case in cases], int)
    return np.arange(counts.max(initial=1)) < counts[:, None]


def from_votes(
    cases: Sequence[Case],
    item_votes: Sequence[Sequence[int]],
    unread: str | None = None,
    item_texts: Sequence[Sequence[str | None]] | None = None,
) -> Verdicts:
    """Verdicts from J votes on every item of every case, for a verifier that gives no probability."""
    votes = by_item(cases, item_votes, INVALID).astype(np.int8)
    valid = (votes >= NO).sum(-1)
    share = np.where(valid > 0, (votes == YES).sum(-1) / np.maximum(valid, 1), np.nan)
    texts = None if item_texts is None else excerpts(cases, item_texts)
    return Verdicts(votes, share.astype(np.float32), unread, texts)


def excerpts(cases: Sequence[Case], item_texts: Sequence[Sequence[str | None]]) -> np.ndarray:
    """[N, K, J], from the J replies about every item of every case."""
    short = [[excerpt(text) if text else None for text in texts] for texts in item_texts]
    return by_item(cases, np.array(short, object), np.array(None))


def excerpt(text: str) -> str:
    """A reply's start and its end, as either may hold the verdict."""
    if len(text) > _KEPT_START + _KEPT_END:
        text = f"{text[:_KEPT_START]} … {text[-_KEPT_END:]}"
    return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair, which no file can hold.


def shown_reply(text: str | None, finished: bool) -> str:
    """Its end, where a verdict should be."""
    return repr((text or "")[-300:]) + ("" if finished else ", cut off at the token limit")


def with_flips(verifier: Verifier, rate: float) -> Verifier:
    """A worse verifier: each item's verdict, which is all of its votes, is reversed with probability `rate`."""

    def flipped(cases: Sequence[Case], seed: int) -> Verdicts:
        votes, probability, unread, texts = verifier(cases, seed)
        flip = np.random.default_rng([seed, 1]).random(probability.shape) < rate
        votes = np.where(flip[..., None] & (votes >= NO), 1 - votes, votes)
        return Verdicts(votes, np.where(flip, 1 - probability, probability), unread, texts)

    return flipped if rate else verifier
