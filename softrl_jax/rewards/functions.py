"""A user's reward function, called as TRL calls it."""

import copy
import functools
import inspect
import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from softrl_jax.data.writing import plain
from softrl_jax.errors import UserError, blaming
from softrl_jax.rewards.base import Reward, RewardState, Scorer, Scores, Setup
from softrl_jax.runtime.awaiting import begun
from softrl_jax.runtime.fingerprints import fingerprint, name_of, signature_of
from softrl_jax.runtime.hosts import share_work
from softrl_jax.training.text_steps import Samples

RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class FunctionReward(Reward):
    function: RewardFunction
    optional = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return name_of(self.function)

    @property
    def source(self) -> str:
        """Its code where that can be found, so that a run notices an edited reward."""
        inner = self.function.func if isinstance(self.function, functools.partial) else self.function
        try:
            return inspect.getsource(inner if inspect.isroutine(inner) else type(inner))
        except OSError, TypeError:
            return self.name

    def parameters(self, name: str, cache: Path) -> dict[str, Any]:
        """What has changed since an earlier job of the same call, such as a table loaded on first use, is None."""
        first = self._first_fingerprint
        now = fingerprint(self.function, "")
        return {name + key: value if first.get(key) == value else None for key, value in now.items()}

    @functools.cached_property
    def _first_fingerprint(self) -> dict[str, str]:
        return fingerprint(self.function, "")

    def takes(self, keyword: str) -> bool:
        return any(x.name == keyword or x.kind is x.VAR_KEYWORD for x in self._signature.parameters.values())

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return signature_of(self.function)

    def start(self, setup: Setup) -> Scorer:
        columns = [column for column in setup.splits.columns() if column != "prompt"]
        return _FunctionScorer(self, columns, setup)


class _FunctionScorer(Scorer):
    def __init__(self, reward: FunctionReward, columns: Sequence[str], setup: Setup) -> None:
        self._reward = reward
        self._columns = columns
        self._max_steps = setup.training.grpo.steps if setup.training else 0
        self._prompts_a_step = setup.training.grpo.prompts if setup.training else 0
        self._prompts_an_epoch = len(setup.splits.training) or 1
        self._extra: dict[str, list[Any]] = defaultdict(list)
        self._misfits: set[str] = set()  # Columns that have been warned of.
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._result: Callable[[], Any] = list

    def begin(self, samples: Samples) -> None:
        def call(share: slice) -> list[Any]:
            own = samples._replace(examples=samples.examples[share], replies=samples.replies[share])
            with self._blame():
                self._result = begun(self._reward.function(**self._arguments(own)) if own.examples else [])
            return []

        self._logged.clear()
        self._extra.clear()
        share_work(call, len(samples.examples))

    def score(self, samples: Samples, state: RewardState) -> Scores:
        def collect(share: slice) -> list[tuple[float, dict[str, Any]]]:
            with self._blame():
                result = self._result()
            count = sum(map(len, samples.replies[share]))
            return list(zip(_numbers(self._reward.name, result, count), self._extra_rows(count), strict=True))

        numbers, extras = zip(*share_work(collect, len(samples.examples)), strict=True)
        metrics = {f"logged_{name}": float(np.mean(logged)) for name, logged in self._logged.items()}
        details = [{"extra": extra} for extra in extras] if any(extras) else []
        return Scores(np.array(numbers, np.float32).reshape(samples.shape), metrics, details=details)

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extra[str(column)] += map(_as_json, values)

    def _extra_rows(self, count: int) -> list[dict[str, Any]]:
        """`log_extra`'s columns, for each completion. One that cannot be matched to them is not worth a run."""
        fitting = {column: values for column, values in self._extra.items() if len(values) == count}
        for column in self._extra.keys() - fitting.keys() - self._misfits:
            self._misfits.add(column)
            message = "'%s' gave log_extra %d values of '%s' for %d completions, so that column is left out"
            logging.getLogger(__name__).warning(message, self._reward.name, len(self._extra[column]), column, count)
        return [{column: values[index] for column, values in fitting.items()} for index in range(count)]

    def _arguments(self, samples: Samples) -> dict[str, Any]:
        """Those that the function takes. Each value is a copy, so that it can change nothing that is seen again."""
        pairs = list(samples.pairs())
        lists: dict[str, list[Any]] = {
            **{key: [example.row.cells.get(key) for example, _ in pairs] for key in self._columns},
            "prompts": [example.prompt for example, _ in pairs],
            "completions": [
                reply.text if isinstance(example.prompt, str) else [{"role": "assistant", "content": reply.text}]
                for example, reply in pairs
            ],
        }
        epoch = samples.step * self._prompts_a_step / self._prompts_an_epoch
        arguments = {
            **{key: list(map(copy.deepcopy, x)) for key, x in lists.items() if self._reward.takes(key)},
            "completion_ids": [list(reply.ids) for _, reply in pairs],
            "trainer_state": SimpleNamespace(global_step=samples.step, max_steps=self._max_steps, epoch=epoch),
            "log_metric": lambda name, value: self._logged[name].append(float(value)),
            "log_extra": self._log_extra,
        }
        return {key: value for key, value in arguments.items() if self._reward.takes(key)}

    def _blame(self) -> Any:
        def hint(error: Exception) -> str:
            return f" (the data's columns are {self._columns})" if "required" in str(error) else ""

        return blaming(f"the reward function '{self._reward.name}' raised", hint)


def _as_json(value: Any) -> Any:
    """A copy that a checkpoint and a UTF-8 file can hold, with text in place of what JSON lacks."""
    text = json.dumps(plain(value), ensure_ascii=False, default=str, skipkeys=True)
    return json.loads(text.encode(errors="replace"))


def _numbers(name: str, result: Any, count: int) -> list[float]:
    # Iterating over one of these gives keys, characters or another order, any of which may look like numbers.
    misleading = isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns")
    try:
        values = None if misleading else [math.nan if value is None else float(value) for value in result]
    except TypeError, ValueError:
        values = None
    if values is None:
        raise UserError(
            f"the reward function '{name}' must return a list of numbers or None, "
            f"not the {type(result).__name__} {result!r:.80}"
        )
    if len(values) != count:
        raise UserError(f"the reward function '{name}' returned {len(values)} rewards for {count} completions")
    if any(abs(value) > float(np.finfo(np.float32).max) for value in values):
        raise UserError(f"the reward function '{name}' returned an infinite reward")
    return values
