"""One page for several runs: their curves overlaid, the settings that differ, and replies side by side."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from softrl_jax.errors import UserError
from softrl_jax.reporting import pages, panels, stored
from softrl_jax.reporting.charts import Chart, Line, chart
from softrl_jax.reporting.diagnosis import Finding, findings
from softrl_jax.reporting.series import Curves, by_phase, progress
from softrl_jax.reporting.side_by_side import shared_prompts
from softrl_jax.runtime import buckets

MOST_RUNS = 32  # Eight colours, and four kinds of dash.
_MOST_LINES = 800  # In each of a phase's two lists of charts.
Record = Mapping[str, Any]  # The content of config.json.


class Run(NamedTuple):
    name: str
    folder: stored.Folder
    phases: Mapping[str, Curves]
    results: stored.Results | None
    progress: str
    findings: list[Finding]


class Differences(NamedTuple):
    """By the setting's key: each run's value as JSON, or a dash where it has none."""

    changed: dict[str, list[str]]
    partial: dict[str, list[str]]  # The same in all of the runs that have them.


def comparison(folders: Sequence[str], record_of: Callable[[stored.AnyPath], Record | None]) -> str:
    """The page. A sweep's folder stands for its members. record_of(folder) is None where there is no run."""
    records = _records(folders, record_of)
    names = short_names([re.sub(r"/members/(\d+)$", r" #\1", str(folder)) for folder in records])
    runs = [_run(name, stored.Folder(*found)) for name, found in zip(names, records.items(), strict=True)]
    phases = dict.fromkeys(phase for run in runs for phase in reversed(list(run.phases)))
    content = {
        "title": " · ".join(names) if len(runs) <= 3 else f"{len(runs)} runs",
        "runs": runs,
        "settings": differences([_settings(run.folder.record) for run in runs]),
        "figures": _columns([_final_figures(run.results) for run in runs], None),
        "phases": [_charts(phase, [run.phases.get(phase, {}) for run in runs], names) for phase in phases],
        "prompts": shared_prompts([run.folder for run in runs]),
    }
    return pages.render("comparison.html.jinja", content)


def short_names(paths: Sequence[str]) -> list[str]:
    """The last parts of each path: as few as tell it from the others."""
    parts = [PurePosixPath(path).parts for path in paths]
    endings = Counter(path[start:] for path in parts for start in range(len(path)))
    unique = [[path[start:] for start in range(len(path)) if endings[path[start:]] == 1] or [path] for path in parts]
    return [str(PurePosixPath(*options[-1])) for options in unique]


def differences(settings: Sequence[Mapping[str, Any]]) -> Differences:
    written = _columns([{key: json.dumps(x, ensure_ascii=False) for key, x in one.items()} for one in settings], "–")
    found = Differences({}, {})
    for key, texts in written.items():
        values = [one[key] for one in settings if key in one]
        if any(value != values[0] for value in values):
            found.changed[key] = texts
        elif len(values) < len(settings):
            found.partial[key] = texts
    return found


def _records(folders: Sequence[str], record_of: Callable[[stored.AnyPath], Record | None]) -> dict[Any, Record]:
    records = {}
    for name in folders:
        folder = buckets.absolute(name)
        if (record := record_of(folder)) is None:
            raise UserError(f"{name} is not a run's folder: it has no config.json of ours")
        if record["config"].get("recipe") != "sweep":
            records[folder] = record
            continue
        members = {member: record_of(member) for member in sorted(folder.glob("members/*"))}
        if not any(members.values()):
            raise UserError(f"{name} is a sweep, and none of its members has started")
        records |= {member: found for member, found in members.items() if found}
    if len(records) > MOST_RUNS:
        raise UserError(f"these are {len(records)} runs, and a page can tell {MOST_RUNS} apart; name fewer folders")
    return records


def _run(name: str, folder: stored.Folder) -> Run:
    phases = by_phase(stored.rows(folder.file("metrics.jsonl")))
    results = stored.read_results(folder)
    status = progress(phases, folder.record["config"], finished=results is not None)
    charted = {phase: panels.with_cut_off(curves) for phase, curves in phases.items()}
    return Run(name, folder, charted, results, status, findings(phases.get("grpo", {})))


def _settings(record: Record) -> dict[str, Any]:
    """The config, and what it only names: two runs with one config may have read other data or other code."""
    inputs = {key: value for key, value in record.get("inputs", {}).items() if value is not None}
    around = {"inputs": inputs, "libraries": record.get("libraries", {})}
    kinds: Counter[str] = Counter(record.get("devices", ()))
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    return stored.flattened({**record["config"], **around, "devices": devices})


def _final_figures(results: stored.Results | None) -> dict[str, Any]:
    if results is None:
        return {}
    last_stage = next(reversed(results.stages.values()), {})
    return {key: value for key, value in (last_stage | results.others).items() if "intervals." not in key}


def _columns(by_run: Sequence[Mapping[str, Any]], absent: Any) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for values in by_run for key in values)
    return {key: [values.get(key, absent) for values in by_run] for key in keys}


def _charts(phase: str, by_run: Sequence[Curves], run_names: Sequence[str]) -> panels.PhaseCharts:
    """One chart a metric, since the colours stand for the runs."""
    names = dict.fromkeys(name for curves in by_run for name in curves)
    kinds = [
        panels.Panel(f"Pass rate: {name.removeprefix(panels.KIND_PREFIX)}", {name: ""}, True)
        for name in names
        if name.startswith(panels.KIND_PREFIX)
    ]

    def apart(together: Sequence[panels.Panel]) -> list[panels.Panel]:
        return [
            panels.Panel(f"{panel.title} ({label})" if label else panel.title, {name: ""}, panel.is_share)
            for panel in together
            for name, label in panel.labels.items()
        ]

    def drawn(panel: panels.Panel) -> Chart:
        (name,) = panel.labels
        lines = [Line(run_names[n], n, curves[name]) for n, curves in enumerate(by_run) if name in curves]
        return chart(panel.title, lines, panel.is_share, with_bands=False)

    main = apart(panels.main_panels(names))
    others = [*kinds, *panels.other_panels(names)]
    return panels.phase_charts(phase, main, others, drawn, min(_MOST_LINES // len(by_run), panels.MOST_CHARTS))
