"""Training, validation and held-out prompts, and keeping them apart."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.data.prompt_keys import keys_of
from softrl_jax.data.stored import Examples

DATA_SEED = 0  # Runs with different seeds share their prompts, so that their results can be paired.


class Splits(NamedTuple):
    training: Sequence[Example]
    validation: Sequence[Example] = ()  # To tune on.
    held_out: Sequence[Example] = ()  # The test.

    def columns(self) -> list[Any]:
        """Every column that some row has."""
        return list(dict.fromkeys(column for split in self for column in Examples.of(split).store.columns))


def unencoded(*splits: Sequence[Example]) -> Iterator[Example]:
    """The examples of each in turn, for a pass that needs no ids and should not wait for the tokenizer."""
    for split in splits:
        yield from split.encoded_by(None) if isinstance(split, Examples) else split


class PromptSet:
    """Holds prompts as `Example.text` spells them. Case, spacing and an added system message make no difference."""

    def __init__(self, texts: Iterable[str]) -> None:
        keys = list(map(_numbers, texts))
        self._whole = {whole for whole, _ in keys}
        # Under two different system messages the same words may be two tasks, so bare is not compared with bare.
        self._whole_or_bare = self._whole | {bare for _, bare in keys}

    def __contains__(self, text: object) -> bool:
        whole, bare = _numbers(str(text))
        return whole in self._whole_or_bare or bare in self._whole

    def holds(self, examples: Examples) -> np.ndarray:
        """[N], whether each example's prompt is in the set."""
        whole, whole_or_bare = (np.fromiter(keys, np.uint64) for keys in (self._whole, self._whole_or_bare))
        return np.isin(examples.keys, whole_or_bare) | np.isin(examples.bare_keys, whole)


def _numbers(text: str) -> list[int]:
    return [int.from_bytes(key, "little") for key in keys_of(text)]


def set_aside(examples: Sequence[Example], count: int) -> tuple[Examples, Examples]:
    """The rest, and the rows of `count` prompts drawn at random. The draw does not depend on the rows' order."""
    examples = Examples.of(examples)
    drawn = np.isin(examples.keys, np.unique(examples.keys)[:count])  # Keys are hashes, so the least are a fair draw.
    return examples.select(~drawn), examples.select(drawn)
