"""A model's replies to examples."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.data.stored import Examples
from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Variables
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.prompt_lengths import lengths_within

_LONG_PROMPTS_COUNTED = 1000  # For a refusal, which should not wait for a million to be encoded.


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy.
    samples: int = 1
    batch_size: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.samples, self.batch_size) < 1 or not self.temperature >= 0:
            raise UserError("max_new_tokens, samples and batch_size must be above 0, and temperature not below it")
        if self.samples > 1 and not self.temperature:
            raise UserError("several samples at temperature 0 would all be the same; set a temperature")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Generation:
        return cls(**{key: flags[key] for key in cls.__dataclass_fields__ if key in flags})

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature) if self.temperature else Sampling(greedy=True)


def encoded(lm: LanguageModel, examples: Sequence[Example], new_tokens: int) -> list[Example]:
    """The examples with their ids. One that leaves no space for the new tokens is refused."""
    found = _with_ids(lm, examples)
    for example in found:
        lm.require_fit(len(example.ids), new_tokens, example.row.where)
    return found


def within_limit(lm: LanguageModel, examples: Examples, limit: int, skip_long: bool) -> Examples:
    """Those with at most `limit` tokens. A prompt is never cut: one too long is refused, or skipped and counted."""
    lengths = np.zeros(len(examples), int)
    long = []
    for position, tokens in lengths_within(lm.chat, examples, limit):
        lengths[position] = tokens
        if tokens > limit:
            long.append(position)
            if not skip_long and len(long) > _LONG_PROMPTS_COUNTED:
                break
    if long and (not skip_long or len(long) == len(examples)):
        count = f"{len(long)} or more" if len(long) > _LONG_PROMPTS_COUNTED and not skip_long else len(long)
        refusal = _too_long(examples[long[0]], lengths[long[0]], limit)
        raise UserError(f"{refusal}. data.skip_long skips all {count} such")
    if long:
        logging.getLogger(__name__).warning(
            "skipped %d of %d prompts as longer than %d tokens", len(long), len(examples), limit
        )
    return examples.select(lengths <= limit)


def encoded_when_read(lm: LanguageModel, examples: Sequence[Example], limit: int) -> Examples:
    """Each gets its ids when it is asked for. They have passed `within_limit`."""
    return Examples.of(examples).encoded_by(functools.partial(_with_ids_within, lm, limit))


def _with_ids_within(lm: LanguageModel, limit: int, examples: Sequence[Example]) -> list[Example]:
    found = _with_ids(lm, examples)
    for example in found:
        if len(example.ids) > limit:  # A template is a program, and may do to one message what it did to no probe.
            raise UserError(f"{_too_long(example, len(example.ids), limit)}; shorten or remove it")
    return found


def _too_long(example: Example, tokens: int, limit: int) -> str:
    return (
        f"{example.row.where}: the prompt is too long: {tokens} tokens, where "
        f"data.max_prompt_tokens and the model's length leave {limit}"
    )


def respond(
    lm: LanguageModel, variables: Variables, examples: Sequence[Example], generation: Generation
) -> list[list[Reply]]:
    limit = generation.max_new_tokens
    key = jax.random.key(generation.seed)
    ids = [example.ids for example in encoded(lm, examples, limit)]
    return lm.generate(variables, ids, limit, generation.sampling, key, generation.samples, generation.batch_size)


def _with_ids(lm: LanguageModel, examples: Sequence[Example]) -> list[Example]:
    examples = list(examples)
    return [example._replace(ids=ids) for example, ids in zip(examples, lm.chat.encode_examples(examples), strict=True)]
