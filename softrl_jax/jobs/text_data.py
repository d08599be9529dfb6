"""A text job's prompts, made ready: kept apart from what is held out, encoded, and checked by each reward."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from softrl_jax.data.examples import Example
from softrl_jax.data.splits import PromptSet, Splits
from softrl_jax.data.stored import Examples
from softrl_jax.errors import UserError
from softrl_jax.jobs.benchmarks import Benchmark
from softrl_jax.policy.generation import Generation, encoded, encoded_when_read, within_limit
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.rewards.base import Reward
from softrl_jax.runtime.digests import digest_of_value


@dataclass(frozen=True)
class DataSettings:
    read: Callable[[], Splits]  # Called when needed, so that a sweep's members do not all hold their data.
    paths: Sequence[str | Path]  # The files that it reads.
    max_prompt_tokens: int
    skip_long: bool
    exclude_held_out: bool
    benchmarks: Sequence[str]  # Each is NAME or NAME=FILE.


class TextData(NamedTuple):
    splits: Splits  # A training example is read and encoded each time that it is asked for.
    benchmarks: dict[str, Benchmark]
    held_out: PromptSet  # Every prompt that is measured, and so must not be trained on.
    skipped: int  # As too long.
    excluded: int  # As held out.

    def inputs(self) -> dict[str, str]:
        measured = {"validation": self.splits.validation, "held-out": self.splits.held_out}
        measured |= {label: benchmark.examples for label, benchmark in self.benchmarks.items()}
        digests = {"training": Examples.of(self.splits.training).digest}
        for name, examples in measured.items():
            digests[name] = digest_of_value([(x.prompt, list(x.row.cells.items())) for x in examples])
        return {f"the {name} data": found for name, found in digests.items()}


def load(
    settings: DataSettings, lm: LanguageModel, rewards: Sequence[Reward], max_new_tokens: int, evaluation: Generation
) -> TextData:
    benchmarks: dict[str, Benchmark] = {}
    for entry in settings.benchmarks:
        name, _, data = entry.partition("=")
        label = Path(data).stem if name in benchmarks else name
        benchmarks[label] = Benchmark(name, data)
        encoded(lm, benchmarks[label].prompts(), evaluation.max_new_tokens)

    given = splits = Splits(*map(Examples.of, settings.read()))
    held_out = PromptSet(())
    if settings.exclude_held_out:
        tests = [x.text for part in (given.held_out, *(b.examples for b in benchmarks.values())) for x in part]
        held_out = PromptSet([*tests, *(example.text for example in given.validation)])
        validation = _without(given.validation, PromptSet(tests), "validation")
        splits = Splits(_without(given.training, held_out, "training"), validation, given.held_out)
    excluded = len(given.training) - len(splits.training)

    limit = min(settings.max_prompt_tokens, lm.model.config.max_length - max_new_tokens)
    fitting = [within_limit(lm, Examples.of(split), limit, settings.skip_long) for split in splits]
    skipped = sum(map(len, splits)) - sum(map(len, fitting))
    splits = Splits(*fitting)
    for reward in rewards:
        splits = Splits(*map(reward.prepare, splits))
    splits = Splits(*(encoded_when_read(lm, split, limit) for split in splits))
    # Every evaluation goes through all of these two.
    splits = Splits(splits.training, list(splits.validation), list(splits.held_out))
    return TextData(splits, benchmarks, held_out, skipped, excluded)


def _without(examples: Sequence[Example], held_out: PromptSet, name: str) -> Examples:
    examples = Examples.of(examples)
    kept = examples.select(~held_out.holds(examples))
    if examples and not kept:
        raise UserError(
            f"every {name} prompt is also held out or in a benchmark, such as that of {examples[0].row.where}; "
            "give other prompts, or set data.exclude_held_out to False"
        )
    if len(kept) < len(examples):
        logging.getLogger(__name__).info(
            "left %d %s prompts out, as they are held out too", len(examples) - len(kept), name
        )
    return kept
