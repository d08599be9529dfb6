"""How good a verifier is, against labels."""

from typing import Any

import numpy as np

from softrl_jax.objectives.checklist import Reduction, tally
from softrl_jax.verifiers import theory
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Verdicts, Verifier, by_item, item_weights

_BINS = 10


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else float("nan")


def rates(passed: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """For verdicts and labels of one shape. NaN labels are left out, and a rate with no example is NaN."""
    known = ~np.isnan(labels)
    sensitivity = _mean(passed[labels == 1])
    specificity = _mean(~passed[labels == 0])
    return {
        "sensitivity": sensitivity,
        "specificity": specificity,
        "balanced_accuracy": (sensitivity + specificity) / 2,
        "yes_rate": _mean(passed[known]),
        "true_rate": _mean(labels[known]),
    }


def decisions(gold: Gold, verdicts: Verdicts, reduction: Reduction) -> tuple[np.ndarray, np.ndarray]:
    """Whether each item [N, K] is met as the reward would have it, and the labels, NaN where it went unasked."""
    items = tally(verdicts.votes, reduction)
    met = np.where(items.counted, items.passed, item_weights(gold.cases) < 0)
    return met, np.where(items.missing, np.nan, gold.labels)


def error_correlation(passed: np.ndarray, labels: np.ndarray) -> float:
    """Between two items of one response, after taking out each label's own error rate."""
    errors = passed != labels
    residuals = np.zeros(labels.shape)
    known = ~np.isnan(labels)
    for label in (0, 1):
        residuals[labels == label] = errors[labels == label] - _mean(errors[labels == label])
    others = known.sum(-1, keepdims=True) - 1
    spread = (residuals**2 * others).sum()
    return float((residuals.sum(-1) ** 2 - (residuals**2).sum(-1)).sum() / spread) if spread else float("nan")


def calibration(probability: np.ndarray, labels: np.ndarray) -> tuple[list[dict[str, float]], float]:
    """Bins of the stated P(Yes) against the share that is true, and the expected calibration error."""
    known = ~np.isnan(probability + labels)
    probability = probability[known]
    labels = labels[known]
    index = np.minimum(probability * _BINS, _BINS - 1).astype(int)
    bins = [
        {"stated": _mean(probability[index == i]), "true": _mean(labels[index == i]), "count": int((index == i).sum())}
        for i in np.unique(index)
    ]
    return bins, sum(b["count"] * abs(b["stated"] - b["true"]) for b in bins) / len(labels) if bins else float("nan")


def audit(gold: Gold, verdicts: Verdicts, reduction: Reduction) -> dict[str, Any]:
    passed, labels = decisions(gold, verdicts, reduction)
    kinds = by_item(gold.cases, [item.kind for case in gold.cases for item in case.items], np.str_(""))
    known = ~np.isnan(labels)

    def summary(chosen: np.ndarray) -> dict[str, Any]:
        kept = np.where(chosen, labels, np.nan)
        error = calibration(verdicts.probability, kept)[1]
        figures = {"calibration_error": error, "error_correlation": error_correlation(passed, kept)}
        invalid = _mean(np.isnan(verdicts.probability[chosen]))
        return {"labels": int(chosen.sum()), **rates(passed, kept), **figures, "no_verdict": invalid}

    return {
        "overall": summary(known),
        "by_kind": {str(kind): summary(known & (kinds == kind)) for kind in np.unique(kinds[known])},
        "calibration": calibration(verdicts.probability, labels)[0],
    }


def full_audit(
    verifier: Verifier,
    gold: Gold,
    verdicts: Verdicts,
    reduction: Reduction,
    seed: int,
    holistic_criterion: str | None,
    samples: int,
) -> dict[str, Any]:
    """Its `verdicts` on each item. With a criterion, on whole responses too, and which reward the theory favours."""
    report = audit(gold, verdicts, reduction)
    if holistic_criterion:
        whole = gold.holistic(holistic_criterion)
        holistic = rates(*decisions(whole, verifier(whole.cases, seed), reduction))
        report["theory"] = compare_with_holistic(gold, report, holistic, samples)
    return report


def compare_with_holistic(
    gold: Gold, report: dict[str, Any], holistic: dict[str, float], samples: int
) -> dict[str, Any]:
    """Which reward the theory favours for a verifier with this `audit` report and these holistic `rates`."""
    overall = report["overall"]
    items = max(round(overall["labels"] / len(gold.cases)), 1)
    # The K pass rates of a typical prompt: evenly spaced quantiles of the kinds' rates.
    kinds = report["by_kind"].values()
    pooled = np.repeat([kind["true_rate"] for kind in kinds], [kind["labels"] for kind in kinds])
    pass_rates = np.quantile(pooled, (np.arange(items) + 0.5) / items).clip(0.01, 0.99)
    correlation = float(np.nan_to_num(overall["error_correlation"]).clip(0, 1))
    judges = [theory.Judge(figures["sensitivity"], figures["specificity"]) for figures in (overall, holistic)]
    errors = {
        "checklist": theory.checklist_error(pass_rates, judges[0], correlation, samples),
        "holistic": theory.holistic_error(pass_rates, judges[1], samples),
    }
    totals = {name: error.total for name, error in errors.items() if np.isfinite(error.total)}
    favours = min(totals, key=totals.__getitem__, default="neither") if not np.isnan(judges).any() else "unknown"
    figures = {name: error._asdict() | {"total": error.total} for name, error in errors.items()}
    return {"favours": favours, "items": items, "samples": samples, "holistic_rates": holistic, **figures}
