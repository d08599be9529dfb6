"""Where a prompt's checklist comes from, and the ablations that change it."""

import itertools
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from softrl_jax.data import checklists
from softrl_jax.data.examples import Constraint, Example, Item
from softrl_jax.data.rows import Row
from softrl_jax.data.splits import DATA_SEED, Splits, unencoded
from softrl_jax.data.spool import Spool
from softrl_jax.data.stored import Examples
from softrl_jax.errors import UserError
from softrl_jax.runtime.digests import ListDigest, digest
from softrl_jax.tasks.instructions.columns import UnknownInstruction, constraints_of
from softrl_jax.verifiers import oracle
from softrl_jax.verifiers.interface import HOLISTIC_CRITERION, columns_for

# The sets that have rules also have their text, in a `constraint` column that joins them all.
_OWN_COLUMNS = (*checklists.LIST_COLUMNS, *(name for name in checklists.ITEM_COLUMNS if name != "constraint"))


@dataclass(frozen=True)
class Ablation:
    """The Soft-RLVR paper's comparisons: one verdict in place of the checklist, and worse checklists."""

    holistic: bool = False
    holistic_criterion: str = HOLISTIC_CRITERION
    drop_share: float = 0.0  # Of the items, lost.
    wrong_share: float = 0.0  # Of the items, swapped for another prompt's.

    def degraded(self, examples: Sequence[Example]) -> Sequence[Example]:
        if not self.drop_share and not self.wrong_share:
            return examples
        rng = random.Random(DATA_SEED)

        def other_item() -> Item:
            return rng.choice(rng.choice(examples).checklist)

        def items(own: tuple[Item, ...]) -> tuple[Item, ...]:
            kept = [item for item in own if rng.random() >= self.drop_share] or own[:1]
            return tuple(other_item() if rng.random() < self.wrong_share else item for item in kept)

        return Examples.of(example._replace(checklist=items(example.checklist)) for example in examples)


def with_checklists(examples: Sequence[Example], skip_unknown: bool = False) -> Examples:
    """Each example with its row's checklist, or else the wording of its rules. Rows of one item each are merged."""
    return _ChecklistReader(Examples.of(examples), skip_unknown).examples


def ready_to_judge(examples: Sequence[Example], columns: Sequence[str]) -> Examples:
    """With their checklists. One that has none, or lacks one of the `columns` that the judge reads, is refused."""
    examples = Examples.of(examples)
    if not examples.store.has_checklists and not examples.read_checklist:
        reader = _ChecklistReader(examples, columns=columns)
        require_checklists(reader.lacking)
        return reader.examples
    for example in examples if columns else ():
        columns_for(example, columns)
    return examples


def require_checklists(examples: Iterable[Example]) -> None:
    lacking = (example for example in examples if not example.checklist)
    if first := next(lacking, None):
        count = 1 + sum(1 for _ in lacking)
        raise UserError(
            f"{first.row.where}: the checklist is empty or missing ({count} prompts in all); "
            f"add a 'checklist' column to {list(first.row.cells)}, or have the checklists command write them"
        )


def one_for_each_prompt(examples: Iterable[Example]) -> Iterator[Example]:
    """The first row of each."""
    seen = set()
    for example in examples:
        if (name := _name_of(checklists.prompt_key(example))) not in seen:
            seen.add(name)
            yield example


def digest_of_checklists(splits: Splits, items_of: Callable[[Example], Sequence[Item]], *files: bytes) -> str:
    """Checklists that are read from the rows add nothing to the rows' own digest, and are left out."""
    judged = ListDigest()
    if Examples.of(splits.training).store.has_checklists:
        for example in unencoded(splits.training, splits.held_out):
            judged.add((example.text, [(item.text, item.weight) for item in items_of(example) if item.weight]))
    return judged.result(*files)


class _ChecklistReader:
    """One pass that checks every row. Only merged checklists are kept; the others are read again when needed."""

    def __init__(self, examples: Examples, skip_unknown: bool = False, columns: Sequence[str] = ()) -> None:
        self._skip_unknown = skip_unknown
        self._columns = columns
        self._kept = np.zeros(len(examples), bool)
        self._lacking = np.zeros(len(examples), bool)
        self._skipped = 0
        self._merged = Spool()
        self._places: dict[str, int] = {}  # In `_merged`.

        # The rows that may share a prompt come together, at the place of the first.
        _, firsts, groups, sizes = np.unique(examples.keys, return_index=True, return_inverse=True, return_counts=True)
        order = np.argsort(firsts[groups], kind="stable")
        rows = zip(map(int, order), examples.select(order), strict=True)
        for size in sizes[np.argsort(firsts)].tolist():
            self._read_group(itertools.islice(rows, size), is_alone=size == 1)
        if self._skipped:
            logging.getLogger(__name__).warning(
                "skipped %d of %d prompts for unknown instruction ids", self._skipped, len(examples)
            )
        self.examples = examples.select(self._kept).with_checklists_by(self._with_checklist)
        self.lacking = examples.select(self._lacking)

    def _read_group(self, rows: Iterable[tuple[int, Example]], is_alone: bool) -> None:
        collection = checklists.Collection()
        absorbed = set[str]()
        written_for = []
        for index, example in rows:
            key = "" if is_alone else checklists.prompt_key(example)
            row = example.row
            collection.add(key, row)
            if (constraints := self._constraints(row)) is None:
                self._skipped += 1
            elif key not in absorbed:
                self._kept[index] = True
                if self._columns:
                    columns_for(example._replace(constraints=constraints), self._columns)
                if not _follows_rules(row, constraints):
                    written_for.append((index, key))
                if not is_alone and not constraints and not row.find(*checklists.LIST_COLUMNS):
                    absorbed.add(key)
        written = collection.checklists()
        for index, key in written_for:
            if not written[key]:
                self._lacking[index] = True
        for key, items in () if is_alone else written.items():
            self._places[_name_of(key)] = len(self._merged)
            self._merged.append([(item.text, item.weight, item.kind) for item in items])

    def _constraints(self, row: Row) -> tuple[Constraint, ...] | None:
        """None for a row that is skipped."""
        try:
            return constraints_of(row)
        except UnknownInstruction as error:
            if self._skip_unknown:
                return None
            if not row.find(*_OWN_COLUMNS):
                raise UserError(f"{error}. Add a checklist, or in a config set data.skip_unknown") from None
            return ()

    def _with_checklist(self, example: Example) -> Example:
        constraints = self._constraints(example.row) or ()
        if _follows_rules(example.row, constraints):
            items = oracle.items_of(constraints)
        elif self._places and (place := self._places.get(_name_of(checklists.prompt_key(example)))) is not None:
            items = tuple(Item(*item) for item in self._merged[place])
        else:
            items = tuple(checklists.items_of(example.row))
        return example._replace(checklist=items, constraints=constraints)


def _follows_rules(row: Row, constraints: Sequence[Constraint]) -> bool:
    return bool(constraints) and not row.find(*_OWN_COLUMNS)


def _name_of(key: str) -> str:
    return digest(key.encode())
