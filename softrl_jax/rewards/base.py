"""What a text job asks of a reward, and what it gives one to start from."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.data.splits import PromptSet, Splits
from softrl_jax.models.config import ModelConfig
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.reporting.intervals import Ratio
from softrl_jax.rewards.ledger import Ledger
from softrl_jax.training.evaluation import Evaluator
from softrl_jax.training.passes import Term
from softrl_jax.training.policy import Policy
from softrl_jax.training.run_folder import Run
from softrl_jax.training.settings import Compute, GrpoSettings
from softrl_jax.training.text_steps import Samples
from softrl_jax.verifiers.judges import Judge

RewardState = Mapping[str, Any]  # What a reward carries from step to step. It is checkpointed as JSON.


@dataclass(frozen=True)
class Training:
    """The run that a reward is started in."""

    run: Run
    grpo: GrpoSettings
    max_new_tokens: int
    batch_size: int  # Responses written at once outside a training step.
    held_out: PromptSet  # Nothing may be trained on these.
    ledgers: dict[str, Ledger] = field(default_factory=dict)  # Shared by the rewards that ask one model.


class Setup(NamedTuple):
    policy: Policy
    splits: Splits
    seed: int
    compute: Compute
    stack: contextlib.ExitStack  # Closed when the job ends.
    training: Training | None = None  # None where a model is only evaluated.


class AuditOptions(NamedTuple):
    """What an audit that the user has asked for does, beyond measuring a judge against labels."""

    probes: int  # How many prompts are probed.
    compare: Judge | None = None


class Scores(NamedTuple):
    values: np.ndarray  # [B, G], NaN where missing.
    metrics: Mapping[str, float] = {}  # Logged with a training step.
    figures: Mapping[str, Ratio] = {}  # Reported for held-out prompts.
    # For each of the B·G replies, in training too: more fields of its row in samples.jsonl, as JSON can hold them.
    # A checklist's has "verdicts", a list of {"criterion", "kind", "weight", "passed", "score", "judge_text"}.
    details: Sequence[Mapping[str, Any]] = ()
    side_terms: Sequence[Term] = ()  # Further terms of the objective, for the same update.
    state: RewardState | None = None  # The next state. It is kept only if the whole step is.


class Scorer(ABC):
    """A reward at work in one job."""

    evaluators: Sequence[Evaluator] = ()

    @abstractmethod
    def score(self, samples: Samples, state: RewardState) -> Scores: ...

    def preview(self, samples: Samples, whole: bool) -> None:
        """Sees samples that it will be asked to score, or a part of them, while more are being sampled."""
        return

    def begin(self, samples: Samples) -> None:
        """Called on every scorer before `score` is on any, so that those which wait can wait together."""
        return

    def forecast(self, mixture: Mixture, scale_prompts: int) -> None:
        """Says what the rest of the run will cost, if anything. Bootstrapped scales have their prompts scored too."""
        return

    def audit(self, policy: Policy, run: Run, options: AuditOptions | None = None) -> dict[str, Any] | None:
        """Measures the reward against labels, if it has any, and records that in the run's folder."""
        return None

    def finish(self) -> None:
        """Raises `UserError` if the scores that it gave should not be reported."""
        return


class Reward(ABC):
    """A description, which any number of jobs can start."""

    name: str
    # Whether a reward that is missing for a whole group means "does not apply here", and not "could not be had".
    optional: bool = False

    @abstractmethod
    def start(self, setup: Setup) -> Scorer: ...

    @abstractmethod
    def parameters(self, name: str, cache: Path) -> dict[str, Any]:
        """Whatever decides its scores, as values or digests under keys that start with `name`."""

    def prepare(self, examples: Sequence[Example]) -> Sequence[Example]:
        """One split, with what the reward needs from its rows. What it could not score is refused here."""
        return examples

    def data_digest(self, splits: Splits) -> str | None:
        """Of the data that it reads beyond the prompts."""
        return None

    def local_parameters(self, policy: ModelConfig) -> int:
        """Of the models that it keeps on the run's devices."""
        return 0

    @property
    def reads(self) -> Sequence[str | Path]:
        """The files and folders that it names."""
        return ()

    @property
    def writes(self) -> Sequence[str]:
        """The names that it adds to a run's folder."""
        return ()
