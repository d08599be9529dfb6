"""Rows of metrics as one series a metric."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_BENCHMARK = re.compile(r".+_(strict|loose|accuracy)")
_NOT_A_BENCHMARK = re.compile(r"^(reward|held_out|validation|logged)_|verifier_|criterion_pass/")


class Series(NamedTuple):
    steps: np.ndarray  # [points]
    values: np.ndarray  # [points], all finite.


Curves = Mapping[str, Series]  # One phase's, by the metric's name.


def by_phase(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, Series]]:
    """Every metric that is ever a finite number. The rows are read once and not kept."""
    points: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
    for number, row in enumerate(rows, 1):
        of_phase = points[row.get("phase", "grpo")]
        step = row.get("step", number)
        for name, value in row.items():
            try:
                of_phase[name].fromlist([step, value])
            except TypeError, OverflowError:
                continue  # It is missing, or is no number.
    return {phase: _finite(of_phase) for phase, of_phase in points.items()}


def _finite(points: Mapping[str, Any]) -> dict[str, Series]:
    found = {}
    for name, interleaved in points.items():
        steps, values = np.frombuffer(interleaved).reshape(-1, 2).T
        known = np.isfinite(values)
        if name != "step" and known.any():
            found[name] = Series(steps[known], values[known])
    return found


def is_benchmark(name: str) -> bool:
    """Whether a metric is a benchmark's score, such as `ifeval_prompt_strict`."""
    return bool(_BENCHMARK.fullmatch(name)) and not _NOT_A_BENCHMARK.search(name)


def progress(phases: Mapping[str, Curves], config: Mapping[str, Any], finished: bool) -> str:
    """How far a run has come, in words. Empty for a folder in which nothing was trained."""
    logged = [(phase, curves) for phase, curves in phases.items() if curves]
    if not logged:
        return ""
    phase, curves = logged[-1]
    step = int(max(series.steps[-1] for series in curves.values()))
    planned = config.get(phase, {}).get("steps")
    where = f"{phase} step {step:,}" + (f" of {planned:,}" if planned else "")
    return f"Finished at {where}." if finished else f"Under way or stopped, at {where}."
