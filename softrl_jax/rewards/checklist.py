"""Soft-RLVR's reward: a verifier judges each item of the prompt's checklist, and the share that is met pays."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from softrl_jax.data.examples import Example, Item
from softrl_jax.data.prompts import example_of
from softrl_jax.data.splits import Splits
from softrl_jax.data.tables import Row, Source
from softrl_jax.errors import UserError
from softrl_jax.models.architectures import translate
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Variables
from softrl_jax.models.huggingface import read_config
from softrl_jax.models.sizes import parameters
from softrl_jax.objectives.checklist import ITEM_SCORES, Reduction
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.thinking import answer_of
from softrl_jax.rewards.base import Reward, Scorer, Setup
from softrl_jax.rewards.checklist_data import Ablation, digest_of_checklists, ready_to_judge
from softrl_jax.rewards.checklist_scorer import AUDIT_FILES, ChecklistScorer, HeldOutGold
from softrl_jax.rewards.gold_labels import GoldParts, RuleLabels, gold_parts
from softrl_jax.rewards.judging import verifier_in
from softrl_jax.runtime.digests import digest_of_value
from softrl_jax.training.text_steps import Samples
from softrl_jax.verifiers.gold import Gold, read_gold
from softrl_jax.verifiers.interface import HOLISTIC, Case, Verifier, columns_for
from softrl_jax.verifiers.judges import Judge, LocalJudge, RuleJudge
from softrl_jax.verifiers.opening import identity_of, open_verifier, reduction_of
from softrl_jax.verifiers.oracle import RuleVerifier


@dataclass(frozen=True, eq=False)
class ChecklistReward(Reward):
    """Goes in `train`'s list of rewards, and can be called as a TRL reward function.

    Attributes:
        judge: From `verifiers.remote`, `.local`, `.policy` or `.from_function`.
        partial_credit: 1 gives the share of points met, and 0 is all or nothing.
        item_score: An item's verdict ("pass"), its share of Yes ("votes"), or the verifier's "probability".
        gold: Labels, as a file, a table or rows. The judge is audited on them before training.
        ablation: The paper's comparisons. With one, the audit also sets the checklist against a holistic verdict.
        name: The reward's name in logs and results.
    """

    judge: Judge
    _: KW_ONLY
    partial_credit: float = 1.0
    item_score: str = "pass"
    gold: Source | Gold | RuleLabels | None = None
    ablation: Ablation | None = None
    name: str = "checklist"

    def __post_init__(self) -> None:
        if not isinstance(self.judge, Judge):
            raise UserError("ChecklistReward takes a judge from verifiers.remote, .local, .policy or .from_function")
        if not 0 <= self.partial_credit <= 1 or self.item_score not in ITEM_SCORES:
            raise UserError(f"partial_credit must be between 0 and 1, and item_score {' or '.join(ITEM_SCORES)}")
        object.__setattr__(self, "__name__", self.name)  # TRL logs a reward under this.

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """The reward of each completion, or None where the judge could not be asked. Each is text, or messages."""
        if len(prompts) != len(completions):
            raise UserError(f"there are {len(prompts)} prompts for {len(completions)} completions")
        cells = {name: x for name, x in columns.items() if _is_column(x, len(prompts))} | {"prompt": prompts}
        rows = [dict(zip(cells, values, strict=True)) for values in zip(*cells.values(), strict=True)]
        examples = [self.prepare([example_of(Row.of(f"row {n}", row))])[0] for n, row in enumerate(rows, 1)]
        if not examples:
            return []
        replies = [[Reply([], text, answer_of(text), True)] for text in map(_text_of, completions)]
        scorer, calls = self._standalone
        values = scorer.score(Samples(examples, replies, {}, next(calls)), {}).values[:, 0]
        return [None if math.isnan(value) else float(value) for value in values]

    def prepare(self, examples: Sequence[Example]) -> Sequence[Example]:
        examples = ready_to_judge(examples, self.judge.columns)
        if isinstance(self.judge, RuleJudge):
            oracle = RuleVerifier(examples)
            if not all(oracle.rules_for(x.text, item) for x in examples for item in self._items(x)):
                raise UserError(
                    "the oracle can judge only items that come from rules, and some of these are plain text"
                )
        return self.ablation.degraded(examples) if self.ablation else examples

    def start(self, setup: Setup) -> Scorer:
        return self.scorer(setup, verifier_in(setup, self.judge), self.gold_parts(setup).held_out)

    def parameters(self, name: str, cache: Path) -> dict[str, Any]:
        own = {"partial_credit": self.partial_credit, "item_score": self.item_score, "ablation": repr(self.ablation)}
        labels = self.labels.rows() if isinstance(self.labels, Gold) else ()
        own["gold"] = digest_of_value(list(labels))
        return {f"{name}.{key}": x for key, x in own.items()} | identity_of(self.judge, f"{name}.judge", cache)

    def data_digest(self, splits: Splits) -> str:
        files = [Path(name).read_bytes() for name in self._gold_files if Path(name).is_file()]
        return digest_of_checklists(splits, self._items, *files)

    def local_parameters(self, policy: ModelConfig) -> int:
        return parameters(self.local_architecture(policy)) if isinstance(self.judge, LocalJudge) else 0

    def local_architecture(self, policy: ModelConfig) -> ModelConfig:
        assert isinstance(self.judge, LocalJudge)
        return translate(read_config(self.judge.model)) if self.judge.model else policy

    @property
    def reads(self) -> Sequence[str | Path]:
        return [*self._gold_files, *([self.judge.model] if isinstance(self.judge, LocalJudge) else [])]

    @property
    def writes(self) -> Sequence[str]:
        return () if self.labels is None else AUDIT_FILES

    @functools.cached_property
    def labels(self) -> Gold | RuleLabels | None:
        if self.gold is None or isinstance(self.gold, Gold | RuleLabels):
            return self.gold
        return read_gold(self.gold, self.judge.columns)

    @property
    def reduction(self) -> Reduction:
        return reduction_of(self.judge, self.partial_credit, self.item_score)

    def case(self, example: Example, answer: str) -> Case:
        return Case(example.text, answer, self._items(example), columns_for(example, self.judge.columns))

    def gold_parts(self, setup: Setup, trains: bool = False) -> GoldParts:
        return gold_parts(self.labels, setup, self.judge.columns, trains)

    def as_judged(self, gold: Gold | None) -> Gold | None:
        """Labels for the questions that this reward asks, which in the holistic arm are about whole responses."""
        if gold and self.ablation and self.ablation.holistic:
            return gold.holistic(self.ablation.holistic_criterion)
        return gold

    def scorer(self, setup: Setup, verifier_for: Callable[[Variables], Verifier], gold: Gold | None) -> ChecklistScorer:
        """With held-out `gold`, it is audited and measured on that."""
        audit = None
        if setup.training and gold and (judged := self.as_judged(gold)):
            criterion = self.ablation.holistic_criterion if self.ablation else None
            audit = HeldOutGold(gold, judged, criterion, setup.training.grpo.prompts * setup.training.grpo.group_size)
        return ChecklistScorer(self.case, verifier_for, self.judge, self.reduction, setup, audit)

    def _items(self, example: Example) -> tuple[Item, ...]:
        if self.ablation and self.ablation.holistic:
            return (Item(self.ablation.holistic_criterion, kind=HOLISTIC),)
        return example.checklist

    @property
    def _gold_files(self) -> list[str | Path]:
        return [self.gold] if isinstance(self.gold, str | Path) else []

    @functools.cached_property
    def _standalone(self) -> tuple[ChecklistScorer, itertools.count[int]]:
        """For calls from another trainer: a scorer that lasts as long as this reward, and a count of the calls."""
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        verifier = open_verifier(self.judge, stack)
        return ChecklistScorer(self.case, lambda variables: verifier, self.judge, self.reduction), itertools.count()


def _is_column(value: Any, rows: int) -> bool:
    return not isinstance(value, str | dict) and hasattr(value, "__len__") and len(value) == rows


def _text_of(completion: Any) -> str:
    """TRL gives text, or messages, of which the assistant's last is the reply."""
    if isinstance(completion, str):
        return completion
    content = next((x.get("content") for x in reversed(completion) if x.get("role", "assistant") == "assistant"), "")
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""
