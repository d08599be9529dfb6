"""Labelled examples for a verifier."""

import dataclasses
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.checklists import ITEM_COLUMNS, MAX_ITEMS, items_of
from softrl_jax.data.examples import Item
from softrl_jax.data.prompts import example_of
from softrl_jax.data.responses import RESPONSE_COLUMNS
from softrl_jax.data.tables import column_name, rows_of
from softrl_jax.errors import UserError
from softrl_jax.policy.thinking import answer_of
from softrl_jax.verifiers.interface import HOLISTIC, Case, by_item, columns_for, item_mask, item_weights

LABEL_COLUMNS = ("label", "verdict")


class Gold(NamedTuple):
    cases: Sequence[Case]
    labels: np.ndarray  # [N, K]: 1, 0, or NaN for padding.

    def take(self, indices: Any) -> Gold:
        cases = [self.cases[index] for index in indices]
        return Gold(cases, self.labels[np.asarray(indices, int), : item_mask(cases).shape[1]])

    @classmethod
    def join(cls, parts: Sequence[Gold]) -> Gold:
        cases = [case for part in parts for case in part.cases]
        labels = np.concatenate([part.labels[item_mask(part.cases)] for part in parts])
        return cls(cases, by_item(cases, labels, np.nan))

    def holistic(self, criterion: str) -> Gold:
        """The same responses with one item each, which is true when they meet every criterion and no harm."""
        cases = [dataclasses.replace(case, items=(Item(criterion, kind=HOLISTIC),)) for case in self.cases]
        good = np.where(item_weights(self.cases) < 0, 1 - self.labels, self.labels)
        return Gold(cases, np.nanmin(good, -1, keepdims=True))

    def split(self, held_out_share: float, also_held_out: Container[str] = ()) -> tuple[Gold, Gold]:
        """Training and held-out parts that share no prompt."""
        prompts = sorted({case.prompt for case in self.cases}, key=lambda text: (zlib.crc32(text.encode()), text))
        drawn = set(prompts[: max(1, round(held_out_share * len(prompts)))])
        is_held_out = np.array([case.prompt in drawn or case.prompt in also_held_out for case in self.cases])
        return self.take(np.flatnonzero(~is_held_out)), self.take(np.flatnonzero(is_held_out))

    def rows(self) -> Iterator[dict[str, Any]]:
        """As `read_gold` reads them."""
        for case, labels in zip(self.cases, self.labels, strict=True):
            for item, label in zip(case.items, labels, strict=False):
                context = {"prompt": case.prompt, "response": case.response, "criterion": item.text}
                weight = {} if item.weight == 1 else {"weight": item.weight}
                yield {**context, **case.columns, **weight, "kind": item.kind, "label": bool(label)}


def read_gold(source: Any, columns: Sequence[str] = ()) -> Gold:
    """One label a row: prompt, response, criterion, label, the verifier's `columns`, and optionally kind and weight."""
    found: dict[tuple[str, str, str], dict[str, tuple[Item, bool]]] = defaultdict(dict)
    cells = {}
    for row in rows_of(source, (*LABEL_COLUMNS, *ITEM_COLUMNS, *RESPONSE_COLUMNS)):
        if not row.require(*ITEM_COLUMNS):
            raise UserError(f"{row.where}: the criterion is empty")
        example = example_of(row)
        item = items_of(row)[0]
        label = row.label(*LABEL_COLUMNS)
        if any(column_name(name) in LABEL_COLUMNS for name in columns):
            raise UserError(f"{row.where}: the verifier asks for the column that holds its own labels")
        shown = columns_for(example, columns)
        key = example.text, answer_of(row.text(*RESPONSE_COLUMNS)), repr(shown)
        cells[key] = shown
        if found[key].setdefault(item.text, (item, label))[1] != label:
            raise UserError(f"{row.where}: an earlier row gives this response and criterion the opposite label")
        if len(found[key]) > MAX_ITEMS:
            raise UserError(f"{row.where}: a response has more than the limit of {MAX_ITEMS} criteria")
    cases = [
        Case(*key[:2], tuple(item for item, _ in labelled.values()), cells[key]) for key, labelled in found.items()
    ]
    labels = [float(label) for labelled in found.values() for _, label in labelled.values()]
    return Gold(cases, by_item(cases, labels, np.nan))


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Weights [N, K] that sum to 1, half on each label where both occur, so that a constant answer gains nothing."""
    classes = [members for members in (labels == 1, labels == 0) if members.any()]
    return sum((members / members.sum() / len(classes) for members in classes), np.zeros(labels.shape))
