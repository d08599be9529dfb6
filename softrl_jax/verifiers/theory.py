"""The error of checklist and holistic policy gradients, in closed form. docs/audit.md has the derivation."""

from typing import NamedTuple

import numpy as np


class Judge(NamedTuple):
    sensitivity: float
    specificity: float

    @property
    def signal(self) -> float:
        return self.sensitivity + self.specificity - 1


class Error(NamedTuple):
    """Relative to the squared length of the gradient of strict success."""

    squared_bias: float
    variance: float

    @property
    def total(self) -> float:
        return self.squared_bias + self.variance


def relative_error(pass_rates: np.ndarray, mean: np.ndarray, second_moment: float, samples: int) -> Error:
    """For an estimator with mean [K] and E|g|², averaged over `samples`.

    It is first rescaled to match the target along the target's direction, as a learning rate would rescale it.
    """
    target = pass_rates.prod() * (1 - pass_rates)
    direction = target / np.linalg.norm(target)
    if not (along := float(mean @ direction)) > 1e-300:
        return Error(0.0, float("inf"))
    return Error(
        float(np.sum((mean / along - direction) ** 2)), float(second_moment - mean @ mean) / along**2 / samples
    )


def checklist_error(pass_rates: np.ndarray, judge: Judge, correlation: float, samples: int) -> Error:
    """With probability `correlation`, one random draw decides the errors on all K items of a response."""
    p = pass_rates
    count = len(pass_rates)
    spread = p * (1 - p)
    slope = judge.signal / count
    from_policy = slope**2 * np.sum(spread * (1 - 3 * spread) + spread * (spread.sum() - spread))

    errors = np.array([1 - judge.specificity, 1 - judge.sensitivity])
    signs = np.array([1, -1])  # By true label.
    shared = correlation * np.outer(signs, signs) * (np.minimum.outer(errors, errors) - np.outer(errors, errors))
    from_judge = 0.0
    for k in range(count):
        for label, chance in enumerate((1 - p[k], p[k])):
            labels = np.column_stack([1 - p, p])
            labels[k] = np.eye(2)[label]
            total = labels.sum(0)
            noise = total @ (errors * (1 - errors)) + total @ shared @ total - np.sum(labels @ shared * labels)
            from_judge += chance * (label - p[k]) ** 2 * noise / count**2
    return relative_error(p, slope * spread, from_policy + from_judge, samples)


def holistic_error(pass_rates: np.ndarray, judge: Judge, samples: int) -> Error:
    p = pass_rates
    success = pass_rates.prod()
    false_yes = 1 - judge.specificity
    yes = false_yes + judge.signal * success
    on_all = (false_yes * (1 - 2 * yes) + yes**2) * np.sum(p * (1 - p))
    on_successes = judge.signal * (1 - 2 * yes) * success * np.sum((1 - p) ** 2)
    return relative_error(p, judge.signal * success * (1 - p), on_all + on_successes, samples)


def error_ratios(items: np.ndarray, noise: np.ndarray, correlation: float, samples: int) -> np.ndarray:
    """Holistic over checklist error [noise, K], for pass rates spread over 0.5 to 0.95 and equally noisy judges."""

    def ratio(count: int, judge: Judge) -> float:
        pass_rates = np.linspace(0.5, 0.95, count)
        checklist = checklist_error(pass_rates, judge, correlation, samples)
        return holistic_error(pass_rates, judge, samples).total / checklist.total

    return np.array([[ratio(count, Judge(1 - error, 1 - error)) for count in items] for error in noise])
