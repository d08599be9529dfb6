"""report.html: one self-contained page, made from whichever files a run's folder has so far."""

import base64
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from softrl_jax.data.writing import write_text
from softrl_jax.reporting import pages, panels, stored
from softrl_jax.reporting.charts import Chart, Line, chart
from softrl_jax.reporting.diagnosis import findings
from softrl_jax.reporting.puzzle_grids import grids
from softrl_jax.reporting.replies import Group, Reply, Verdict, group_of, sample_groups
from softrl_jax.reporting.series import Curves, Series, by_phase, progress

_GROUPS_SHOWN = 12
_GROUP_BYTES = 3_000_000
_SAMPLES_SHOWN = 32
_PUZZLES_SHOWN = 4
_QUOTES = 3  # Of passes and of failures, for each kind of criterion.
_PICTURE_BYTES = 1_000_000
_SHARES = {"tied_groups": "tied groups", "cut_off": "cut off", "missing_verdicts": "missing verdicts"}
_USAGE = {
    "requests": "judge requests",
    "prompt_tokens": "judge tokens in",
    "completion_tokens": "judge tokens out",
    "estimated_tokens": "estimated tokens",
}


class Tile(NamedTuple):
    label: str
    value: str
    note: str


class Quote(NamedTuple):
    step: int | None
    reply: Reply
    verdict: Verdict


class Kind(NamedTuple):
    """A kind of criterion, with its pass rate in the first and the last tenth of its steps."""

    name: str
    first: float
    last: float
    series: Series
    quotes: list[Quote]

    @property
    def chart(self) -> Chart:
        return chart("Pass rate", [Line("", 0, self.series)], is_share=True)


def write_report(path: Path, workdir: str) -> None:
    """Reads the folder that `path` is in, which for a run in a bucket is a mirror. `workdir` gives the title."""
    record = stored.read_json(path.with_name("config.json"))
    folder = stored.Folder(path.parent, record)
    results = stored.read_results(folder)
    phases = by_phase(stored.rows(folder.file("metrics.jsonl")))
    training = phases.get("grpo", {})
    samples = list(itertools.islice(stored.rows(folder.file("samples.jsonl")), _SAMPLES_SHOWN))
    logged = stored.spread_rows(folder.file("completions.jsonl"), _GROUPS_SHOWN, _GROUP_BYTES)
    groups = [group_of(row) for row in reversed(logged)]
    by_prompt = sample_groups(samples)
    content = {
        "title": Path(workdir).name or path.parent.resolve().name,
        "progress": progress(phases, record.get("config", {}), finished=results is not None),
        "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
        "findings": findings(training),
        "tiles": _tiles(panels.with_cut_off(training)),
        "usage": _usage(folder),
        "results": results,
        "picture": _picture(folder.file("sweep.png")),
        "phases": [_charts(name, panels.with_cut_off(curves)) for name, curves in reversed(phases.items())],
        "kinds": _kinds(training, [*groups, *by_prompt]),
        "groups": groups,
        "samples": by_prompt,
        "puzzles": [row | {"grids": grids(row)} for row in samples[:_PUZZLES_SHOWN] if "solver_order" in row],
        "audit": stored.read_json(folder.file("audit.json")),
        "probes": stored.read_json(folder.file("probes.json")),
        "judges": stored.read_json(folder.file("comparison.json")),
        "config": json.dumps(record, indent=2, ensure_ascii=False),
    }
    write_text(path, [pages.render("report.html.jinja", content)])


def _tenths(values: np.ndarray) -> tuple[float, float]:
    """The means of the first and the last tenth."""
    span = -(-len(values) // 10)
    return float(values[:span].mean()), float(values[-span:].mean())


def _tiles(curves: Curves) -> list[Tile]:
    tiles = []
    for name in ("reward", *_SHARES, "entropy"):
        if name in curves:
            first, last = (f"{x:.0%}" if name in _SHARES else pages.shown(x) for x in _tenths(curves[name].values))
            tiles.append(Tile(_SHARES.get(name, name), last, f"from {first}"))
    return tiles


def _usage(folder: stored.Folder) -> list[Tile]:
    """From each judge's ledger, which unlike the metrics counts audits, and steps that a resume took again."""
    ledgers = [folder.file(f"judge_usage/{path.name}") for path in folder.path.glob("judge_usage/*.jsonl")]
    totals = [row for ledger in ledgers for row in stored.spread_rows(ledger, 1)]
    tiles = []
    for name, label in _USAGE.items():
        if total := sum(row.get(name, 0) for row in totals):
            tiles.append(Tile(label, f"{total:,}" if total < 1e6 else f"{total / 1e6:,.1f}M", "in all"))
    return tiles


def _charts(phase: str, curves: Curves) -> panels.PhaseCharts:
    def drawn(panel: panels.Panel) -> Chart:
        lines = [Line(label, style, curves[name]) for style, (name, label) in enumerate(panel.labels.items())]
        return chart(panel.title, lines, panel.is_share)

    return panels.phase_charts(phase, panels.main_panels(curves), panels.other_panels(curves), drawn)


def _kinds(curves: Curves, groups: Sequence[Group]) -> list[Kind]:
    """The kinds that fail most come first."""
    prefix = panels.KIND_PREFIX
    quotes = _quotes(groups)
    by_kind = {name.removeprefix(prefix): series for name, series in curves.items() if name.startswith(prefix)}
    rates = {kind: _tenths(series.values) for kind, series in by_kind.items()}
    return [
        Kind(kind, *rates[kind], by_kind[kind], quotes.get(kind, []))
        for kind in sorted(rates, key=lambda kind: rates[kind][1])
    ]


def _quotes(groups: Sequence[Group]) -> Mapping[str | None, list[Quote]]:
    """A few failures and a few passes of each kind. A group gives one of each at most, so that they differ."""
    found: dict[tuple[str | None, bool], dict[int, Quote]] = defaultdict(dict)
    for number, group in enumerate(groups):
        for reply in group.replies:
            for verdict in reply.verdicts:
                if len(alike := found[verdict.kind, verdict.passed]) < _QUOTES:
                    alike.setdefault(number, Quote(group.step, reply, verdict))
    return {kind: [*found[kind, False].values(), *found[kind, True].values()] for kind, _ in list(found)}


def _picture(path: Path | None) -> str | None:
    """A sweep's plot, unless it would crowd out its table."""
    if not path or path.stat().st_size > _PICTURE_BYTES:
        return None
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
