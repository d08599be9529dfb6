"""The text job: GRPO on a language model, with any list of rewards. `train`, `instruct` and sweeps only build it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.writing import plain, write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.jobs import evaluators, text_data, text_results
from softrl_jax.jobs.base import Headline, Results
from softrl_jax.jobs.base_model import BaseModel, ModelSettings
from softrl_jax.jobs.text_data import DataSettings, TextData
from softrl_jax.models.decoder import Variables
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.generation import Generation
from softrl_jax.policy.language_model import narrowed
from softrl_jax.rewards.base import AuditOptions, Reward, Setup, Training
from softrl_jax.rewards.completion_log import CompletionLog
from softrl_jax.rewards.scoring import Scoring, TrainingRewards, names_of
from softrl_jax.training import dashboards
from softrl_jax.training.batches import shuffled_batches
from softrl_jax.training.best import Best
from softrl_jax.training.evaluation import Evaluator
from softrl_jax.training.explaining import reported
from softrl_jax.training.identity import Identity
from softrl_jax.training.keys import step_key, step_seed
from softrl_jax.training.learner import Fixed, first_state
from softrl_jax.training.loop import Phase, train
from softrl_jax.training.optimizer import Metrics, State
from softrl_jax.training.policy import Policy
from softrl_jax.training.run_folder import BEST, COMPLETIONS, RESULTS, TRAINING, Run, open_run, start_time
from softrl_jax.training.settings import Compute, GrpoSettings
from softrl_jax.training.text_steps import GroupSampler, Samples, TextStep


class _Started(NamedTuple):
    run: Run
    identity: Identity
    base: BaseModel
    data: TextData
    grpo: GrpoSettings  # With its epochs as steps.
    policy: Policy
    scoring: Scoring


@dataclass(frozen=True)
class TextJob:
    config: Mapping[str, Any]  # What it was built from, for config.json.
    seed: int
    compute: Compute
    model: ModelSettings
    data: DataSettings
    rewards: Sequence[Reward]
    mixture: Mixture
    grpo: GrpoSettings
    max_new_tokens: int
    evaluation: Generation  # For benchmarks. Held-out prompts are sampled as training's are.
    scale_prompts: int = 0  # The training prompts that bootstrapped scales are measured on.
    always_reported: Sequence[str] = ()  # Figures that the results have even where they cannot be measured.
    stop_strings: Sequence[str] = ()
    keep_best: str = ""  # The logged figure by which best/ is chosen.
    reward_was_fixed: bool = False
    started: datetime | None = None  # A chat template's date, where runs must share it.

    def identity(self) -> Identity:
        return self._identity(*self._load(self.started or datetime.now()))

    def run(self, workdir: str) -> Results:
        with self._start(workdir) as started:
            run = started.run
            policy = started.policy
            for scorer in started.scoring.scorers.values():
                scorer.forecast(self.mixture, self.scale_prompts)
            if not run.checkpoints("grpo").steps():
                started.scoring.memory |= _predicted_error(_audit(started))
            phase = self._phase(started)
            state = first_state(policy.lm.mesh, started.grpo.optimizer, policy.trainable)
            state = train(phase, state, run, self.compute.profile)
            started.scoring.finish()
            started.base.export(state.trainable, run)
            results, samples = text_results.of_run(
                phase.memory, run.metrics("grpo"), started.data, self.always_reported
            )
            run.write("samples.jsonl", write_json_lines, samples)
            run.write("results.json", write_json, results)
        return results

    def audit(self, workdir: str, options: AuditOptions | None = None) -> dict[str, Any]:
        """The verifier as training would find it at its first step."""
        with self._start(workdir) as started:
            if not (report := _audit(started, options)):
                raise UserError("an audit needs probes, or a learned verifier and labels from gold.file or from rules")
        return report

    def headline(self, results: Results) -> Headline:
        return text_results.headline(results)

    def _load(self, now: datetime) -> tuple[BaseModel, TextData]:
        self.grpo.check_loss()
        dashboards.require_trackers(self.config)
        base = BaseModel(self.model, self.compute, self.seed, now, bool(self.grpo.objective.beta), self.rewards)
        base.lm = dataclasses.replace(base.lm, chat=dataclasses.replace(base.lm.chat, stop_strings=self.stop_strings))
        return base, text_data.load(self.data, base.lm, self.rewards, self.max_new_tokens, self.evaluation)

    def _identity(self, base: BaseModel, data: TextData) -> Identity:
        inputs = {**data.inputs(), **self._parameters()}
        for name, reward in zip(names_of(self.rewards), self.rewards, strict=True):
            inputs[f"data of {name}"] = reward.data_digest(data.splits)
        paths = [
            self.model.source.name,
            *self.data.paths,
            *(benchmark.source for benchmark in data.benchmarks.values()),
        ]
        paths += [self.model.adapter] if self.model.adapter else []
        paths += [path for reward in self.rewards for path in reward.reads]
        steps = self.grpo.over(len(data.splits.training)).steps
        config = {**self.config, "grpo": {**self.config["grpo"], "steps": steps}}
        return Identity(config, base.inputs | inputs, paths, self.reward_was_fixed)

    def _parameters(self) -> dict[str, Any]:
        found = self.grpo.loss_fingerprint()
        for name, reward in zip(names_of(self.rewards), self.rewards, strict=True):
            found |= reward.parameters(f"reward {name}", self.compute.cache)
        return found

    @contextlib.contextmanager
    def _start(self, workdir: str) -> Iterator[_Started]:
        """All that can be checked without weights is checked before the folder is touched."""
        now = start_time(workdir, self.started)
        base, data = self._load(now)
        outputs = [*RESULTS, *TRAINING, COMPLETIONS, "model", *([BEST] if self.keep_best else [])]
        outputs += [name for reward in self.rewards for name in reward.writes]
        identity = self._identity(base, data)
        grpo = self.grpo.over(len(data.splits.training))
        with open_run(workdir, identity, outputs, now) as run, reported(run), contextlib.ExitStack() as stack:
            policy = base.policy(run)
            if self.stop_strings:  # The cache must not give it replies that were sampled without them.
                policy.origin = policy.origin, self.stop_strings
            training = Training(run, grpo, self.max_new_tokens, self.evaluation.batch_size, data.held_out)
            setup = Setup(policy, data.splits, self.seed, self.compute, stack, training)
            yield _Started(run, identity, base, data, grpo, policy, Scoring(self.rewards, self.mixture, setup))

    def _phase(self, started: _Started) -> Phase:
        grpo = started.grpo
        policy = started.policy
        scoring = started.scoring
        examples = started.data.splits.training
        watchers = self._evaluators(started)
        sampler = GroupSampler(policy.lm, grpo.learner(policy.lm.model, self.max_new_tokens), examples, grpo.group_size)

        def sample_for_scales(variables: Variables, step: int) -> list[Samples]:
            """A fixed draw of the prompts, at the training temperature, in batches of a training step's size."""
            count = -(-self.scale_prompts // grpo.prompts)
            shuffled = np.random.default_rng(step_seed(self.seed, "scales")).permutation(len(examples))
            batches = []
            for number, indices in enumerate(np.resize(shuffled, (count, grpo.prompts))):
                key = step_key(self.seed, "scales", step * count + number)
                samples = sampler.sample(variables, indices, step, key)[1]
                batches.append(samples._replace(purpose="scales"))
            return batches

        def evaluate(state: State, step: int) -> Metrics:
            kept, metrics = evaluators.evaluate_all(watchers, policy.variables(state.trainable), step)
            scoring.memory["after" if step else "before"] = kept
            return metrics

        def check(state: State, step: int) -> str | None:
            guards = [x for x in watchers if x.can_stop]
            return next(filter(None, (x.reason_to_stop(policy.variables(state.trainable), step) for x in guards)), None)

        def forget_state() -> None:
            """A value that a function changes as it runs, such as a counter, is its state and not a parameter."""
            now = self._parameters()
            at_start = started.identity.inputs
            changed = [key for key, x in at_start.items() if key.startswith(("reward ", "loss")) and now.get(key) != x]
            started.run.note(inputs=started.run.record["inputs"] | dict.fromkeys(changed))

        # Under LoRA the reference is the adapter as it is now, over the one shared base.
        reference = narrowed(policy.lm.model, policy.trainable) if grpo.objective.beta else None
        indices = shuffled_batches(len(examples), grpo.prompts, step_seed(self.seed, "grpo"))
        completions = CompletionLog(started.run, grpo.objective.scale)
        rewards = TrainingRewards(
            scoring, sample_for_scales, evaluators.rule_metrics, completions.add, grpo.mask_truncated_completions
        )
        return Phase(
            name="grpo",
            steps=grpo.steps,
            advance=TextStep(
                sampler,
                Fixed(policy.frozen, reference),
                indices,
                self.seed,
                rewards,
                grpo.overlap,
                grpo.steps,
                scoring.memory,
            ),
            checkpoint_every=self.compute.checkpoint_every,
            evaluate=evaluate if watchers else None,
            evaluate_every=self.compute.evaluate_every,
            memory=scoring.memory,
            check=check,
            before_save=forget_state,
            best=self._best(started, watchers),
        )

    def _best(self, started: _Started, watchers: Sequence[Evaluator]) -> Best | None:
        if not self.keep_best:
            return None
        if not watchers:
            raise UserError("keep_best needs something to measure: give validation or held_out prompts, or a benchmark")
        return Best(self.keep_best, lambda trainable: started.base.export(trainable, started.run.exporting_to(BEST)))

    def _evaluators(self, started: _Started) -> list[Evaluator]:
        lm = started.policy.lm
        splits = started.data.splits
        as_trained = dataclasses.replace(self.evaluation, max_new_tokens=self.max_new_tokens, samples=1)
        found: list[Evaluator] = [
            evaluators.RewardEvaluator(purpose, examples, lm, started.scoring, self.grpo.sampling, as_trained)
            for purpose, examples in (
                (evaluators.HELD_OUT, splits.held_out),
                (evaluators.VALIDATION, splits.validation),
            )
            if examples
        ]
        found += [evaluator for scorer in started.scoring.scorers.values() for evaluator in scorer.evaluators]
        for label, benchmark in started.data.benchmarks.items():
            found.append(evaluators.BenchmarkEvaluator(label, benchmark, lm, self.evaluation))
        return found


def _audit(started: _Started, options: AuditOptions | None = None) -> dict[str, Any] | None:
    """Of the first reward that has labels."""
    reports = (scorer.audit(started.policy, started.run, options) for scorer in started.scoring.scorers.values())
    return next(filter(None, reports), None)


def _predicted_error(audit: Mapping[str, Any] | None) -> dict[str, float]:
    """What the theory expects of this run's gradient, where the audit has applied it."""
    return {"predicted_error": plain(audit["predicted_error"])} if audit and "predicted_error" in audit else {}
