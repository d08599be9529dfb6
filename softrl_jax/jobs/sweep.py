"""A sweep over any jobs: every member is an ordinary run in members/, and the table compares them."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from etils import epath

from softrl_jax.data.writing import plain, write_json, write_text
from softrl_jax.errors import Diverged, UserError
from softrl_jax.jobs import cohorts
from softrl_jax.jobs.base import Headline, Job, Results
from softrl_jax.jobs.puzzles import PuzzleJob
from softrl_jax.jobs.text import TextJob
from softrl_jax.reporting import plots, tables
from softrl_jax.reporting.report import write_report
from softrl_jax.training.identity import Identity, record_of_work, require_same, steps_of
from softrl_jax.training.run_folder import open_run, start_time

log = logging.getLogger(__name__)
_TABLES = {"table.md": tables.markdown, "table.csv": tables.comma_separated, "table.tex": tables.latex}
_OUTPUTS = ("members", "cohorts", "results.json", "report.html", "sweep.png", *_TABLES)


class Member(NamedTuple):
    label: str  # Shared by the seeds of one arm.
    overrides: Mapping[str, Any]
    job: Job


@dataclass(frozen=True)
class Sweep:
    identity: Identity  # Of the sweep itself. Each member has its own.
    members: Sequence[Member]
    together: int = 64  # The most puzzle runs that train as one program.
    paper: Mapping[str, float] = field(default_factory=dict)  # Published figures, by an arm's label or "start".

    def __post_init__(self) -> None:
        if len({(member.label, member.job.seed) for member in self.members}) < len(self.members):
            raise UserError("two members of the sweep have the same arm and seed")

    def run(self, workdir: str) -> tuple[Results, tables.Table]:
        now = start_time(workdir)
        jobs = {f"{workdir}/members/{index:03}": _dated(member.job, now) for index, member in enumerate(self.members)}
        if earlier := record_of_work(workdir):
            require_same(workdir, earlier, self.identity)
        # Before anything is trained or removed, so that changed inputs leave the sweep as it was.
        found = {folder: _finished(job, folder) for folder, job in jobs.items()}
        with open_run(workdir, self.identity, _OUTPUTS, now) as run:
            puzzles = [(job, folder) for folder, job in jobs.items() if isinstance(job, PuzzleJob)]
            # Members that train one by one are ordinary runs, which share their fine-tuning through the cache.
            failures = cohorts.train_together(puzzles, workdir, self.together) if puzzles and self.together > 1 else {}
            records: list[dict[str, Any]] = []
            for member, (folder, job) in zip(self.members, jobs.items(), strict=True):
                log.info("member %d of %d: %s, seed %d", len(records) + 1, len(jobs), member.label, job.seed)
                try:
                    results = None if folder in failures else found[folder] or job.run(folder)
                except Diverged as error:
                    results = None
                    failures[folder] = str(error)
                records.append({"label": member.label, "overrides": dict(member.overrides), "results": results})
                if folder in failures:
                    records[-1]["error"] = failures[folder]
                    log.warning("it is left out of the table: %s", failures[folder])

            table = self._table([record["results"] for record in records])
            figure = plots.comparison([x.label for x in table.arms], table.columns, [x.paper for x in table.arms])
            for name, render in _TABLES.items():
                run.write(name, write_text, [render(table)])
            run.write("sweep.png", lambda path, image: path.write_bytes(image), plots.image(figure, "png"))
            results = plain({"members": records, "table": tables.cells(table), "arms": tables.numbers(table)})
            run.write("results.json", write_json, results)
            run.write("report.html", write_report, workdir)
        return results, table

    def _table(self, results: Sequence[Results | None]) -> tables.Table:
        by_label: dict[str, dict[int, Headline]] = {member.label: {} for member in self.members}
        for member, found in zip(self.members, results, strict=True):
            if found:
                by_label[member.label][member.job.seed] = member.job.headline(found)
        arms = [
            tables.Arm(
                label,
                by_seed={seed: headline.after for seed, headline in seeds.items()},
                paper=self.paper.get(label),
                start={seed: headline.before for seed, headline in seeds.items()},
            )
            for label, seeds in by_label.items()
        ]
        return tables.summarise(arms, self.paper.get("start"))


def _dated(job: Job, now: datetime) -> Job:
    """Members that run on different days must still see the same prompts."""
    return dataclasses.replace(job, started=now) if isinstance(job, TextJob) else job


def _finished(job: Job, folder: str) -> Results | None:
    """A member's results, if it has run to its end. A folder that holds another run is refused."""
    if not (record := record_of_work(folder)):
        return None
    identity = job.identity()
    path = epath.Path(folder) / "results.json"
    require_same(folder, record, identity)
    done = path.exists() and steps_of(record["config"]) == steps_of(identity.config)
    return json.loads(path.read_text()) if done else None
