"""Which metrics share a chart, under which title, and in which order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from softrl_jax.reporting.charts import Chart
from softrl_jax.reporting.series import Curves, Series, is_benchmark

MOST_CHARTS = 60
KIND_PREFIX = "criterion_pass/"
_SPLITS = {"": "training", "held_out_": "held out", "validation_": "validation"}


class Panel(NamedTuple):
    title: str
    labels: Mapping[str, str]  # By the metric's name.
    is_share: bool = False


class PhaseCharts(NamedTuple):
    name: str
    main: list[Chart]
    others: list[Chart]
    left_out: int


_HELD_OUT = (
    Panel(
        "Held-out criteria passed",
        {
            "verifier_item_pass": "by the judge",
            "oracle_item_pass": "by the rules",
            "validation_verifier_item_pass": "validation, by the judge",
            "validation_oracle_item_pass": "validation, by the rules",
        },
    ),
    Panel("Validation accuracy (greedy)", {"validation_accuracy": ""}),
)
_HEALTH = (
    Panel("Tied groups", {"tied_groups": ""}, True),
    Panel("Replies cut off", {f"{prefix}cut_off": split for prefix, split in _SPLITS.items()}, True),
    Panel(
        "Missing scores",
        {"missing_verdicts": "verdicts", "no_verdict": "unreadable verdicts", "missing_rewards": "rewards"},
        True,
    ),
    Panel("Reply length (tokens)", {"completion_length": ""}),
    Panel("Entropy (nats a token)", {"entropy": ""}),
    Panel("Gradient norm", {"grad_norm": ""}),
    Panel("KL to the reference", {"kl": ""}),
    Panel("Judge against gold labels", {f"verifier_{x}": x for x in ("sensitivity", "specificity")}, True),
    Panel("Votes", {"yes_rate": "Yes rate", "vote_entropy": "entropy", "partition_share": "partition share"}, True),
    Panel("Terms of the joint loss", {"verifier_loss": "verifier loss", "partition_penalty": "partition penalty"}),
    Panel("Judge requests a step", {"judge_requests": ""}),
    Panel("Judge tokens a step", {f"judge_{x}_tokens": x for x in ("prompt", "completion", "estimated")}),
    Panel("Seconds a step", {f"{x}_seconds": x for x in ("sampling", "judging", "updating")}),
)


def with_cut_off(curves: Curves) -> Curves:
    """A run logs the share of replies that finished, and people look for the share that did not."""
    curves = dict(curves)
    if finished := curves.pop("finished", None):
        curves["cut_off"] = Series(finished.steps, 1 - finished.values)
    return curves


def main_panels(names: Collection[str]) -> list[Panel]:
    """The charts that explain a phase with these metrics, the rewards first."""
    parts = [name for name in names if name.startswith("reward_")]
    total = {f"{prefix}reward": split for prefix, split in _SPLITS.items()}
    wanted = [Panel("Reward", total | {"oracle_reward": "training, by the rules"})]
    for name in parts:
        # A lone reward has the same curve as the total.
        if len(parts) > 1 or "solve" in names:
            labels = {prefix + name: split for prefix, split in _SPLITS.items()}
            wanted.append(Panel(f"Reward: {name.removeprefix('reward_')}", labels))
    wanted += [Panel(f"Reward: {name}", {name: ""}) for name in ("solve", "order")]
    if "reward" not in names:
        wanted.append(Panel("Loss", {"loss": ""}))
    wanted += [*_HELD_OUT, Panel("Benchmarks", {name: name for name in names if is_benchmark(name)}), *_HEALTH]
    if "solve" in names:  # A puzzle fixes its answer's length.
        wanted = [panel for panel in wanted if "completion_length" not in panel.labels]
    found = [panel._replace(labels={k: x for k, x in panel.labels.items() if k in names}) for panel in wanted]
    return [panel for panel in found if panel.labels]


def other_panels(names: Collection[str]) -> list[Panel]:
    """One for each metric that no main panel has, a user's own included. Kinds of criterion have their own section."""
    shown = {name for panel in main_panels(names) for name in panel.labels}
    return [Panel(name, {name: ""}) for name in sorted(names) if name not in shown and not name.startswith(KIND_PREFIX)]


def phase_charts(
    phase: str, main: Sequence[Panel], others: Sequence[Panel], draw: Callable[[Panel], Chart], most: int = MOST_CHARTS
) -> PhaseCharts:
    left_out = len(main[most:]) + len(others[most:])
    return PhaseCharts(phase, list(map(draw, main[:most])), list(map(draw, others[:most])), left_out)
