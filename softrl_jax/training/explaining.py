"""A run explains itself: report.html is kept fresh, and what stops it from learning is said in plain words.

None of this can stop training. Only the first host does it, and no other waits for it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from softrl_jax.data.writing import plain
from softrl_jax.reporting.diagnosis import diagnose
from softrl_jax.reporting.report import write_report
from softrl_jax.training.optimizer import Metrics
from softrl_jax.training.run_folder import Run

log = logging.getLogger(__name__)
REPORT_SECONDS = 30.0  # At least this long passes between two reports.
TIME_SHARE = 0.01  # The most of a run's time that the report takes, and likewise the diagnosis.


class _PeriodicTask:
    """Work that is done again only once it has been paid for, and whose failure is one warning."""

    def __init__(self, name: str, work: Callable[[], None], least_seconds: float = 0.0) -> None:
        self._name = name
        self._work = work
        self._least_seconds = least_seconds
        self._due = time.monotonic() + least_seconds
        self._has_failed = False

    def do_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.do()

    def do(self) -> None:
        started = time.monotonic()
        try:
            self._work()
        except Exception as error:
            if not self._has_failed:
                log.warning("could not %s: %s: %s", self._name, type(error).__name__, error)
            self._has_failed = True
        self._due = started + max(self._least_seconds, (time.monotonic() - started) / TIME_SHARE)


def _report(run: Run) -> _PeriodicTask:
    return _PeriodicTask(
        "write report.html", lambda: run.write_alone("report.html", write_report, run.folder), REPORT_SECONDS
    )


@contextlib.contextmanager
def reported(run: Run) -> Iterator[None]:
    """Writes the report when the block ends, however it ends."""
    try:
        yield
    finally:
        _report(run).do()


class Explainer:
    """Follows one phase, from the rows that it has logged so far. Every host makes one."""

    def __init__(self, run: Run, phase: str, enabled: bool = True) -> None:
        self._phase = phase
        self._rows = run.metrics(phase)
        self._enabled = enabled and run.leads
        self._said: set[str] = set()
        self._diagnosis = _PeriodicTask("diagnose the run", self._say_what_is_new)
        self._report = _report(run)

    def add(self, step: int, metrics: Metrics) -> None:
        if self._enabled:
            self._rows.append(plain({**metrics, "phase": self._phase, "step": step}))
            self._diagnosis.do_if_due()
            self._report.do_if_due()

    def diagnose(self) -> None:
        if self._enabled:
            self._diagnosis.do()

    def _say_what_is_new(self) -> None:
        for finding in diagnose(self._rows):
            if finding.name not in self._said:
                self._said.add(finding.name)
                log.warning("%s, step %d: %s", self._phase, self._rows[-1]["step"], finding.message)
