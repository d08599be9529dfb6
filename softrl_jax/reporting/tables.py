"""A sweep's table: means over seeds, 95% intervals, and differences from the baseline paired by seed."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from softrl_jax.reporting.intervals import mean_and_margin

Estimate = tuple[float, float]  # A mean, and its interval's half-width.
BySeed = Mapping[int, Mapping[str, float | None]]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "–": "--"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"} | {mark: f"${mark}$" for mark in "<>|"}
# After a row break, [ and * would be read as its arguments. The default font has curly quotation marks only.
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", '"': r"\texttt{\char34}", "'": r"\textquotesingle{}"}
_LATEX |= {"`": r"\textasciigrave{}", "≤": r"$\leq$", "≥": r"$\geq$", "≠": r"$\neq$", "≈": r"$\approx$", "−": "$-$"}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_GREEK += " Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_LATEX |= {
    letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)
}


class Arm(NamedTuple):
    label: str
    by_seed: BySeed  # Each finished seed's figures.
    paper: float | None = None
    start: BySeed = {}  # The same before training.


class Table(NamedTuple):
    arms: Sequence[Arm]
    columns: dict[str, list[Estimate]]


def summarise(arms: Sequence[Arm], paper_start: float | None = None) -> Table:
    """Differences are of the first figure, paired by seed: from each arm's own start, and from the first arm."""
    metrics = list(dict.fromkeys(name for arm in arms for figures in arm.by_seed.values() for name in figures)) or [
        "result"
    ]

    def values(by_seed: BySeed, metric: str) -> dict[int, float]:
        return {seed: value for seed, figures in by_seed.items() if (value := figures.get(metric)) is not None}

    def difference(after: BySeed, before: BySeed) -> Estimate:
        ours = values(after, metrics[0])
        theirs = values(before, metrics[0])
        return mean_and_margin([ours[seed] - theirs[seed] for seed in ours if seed in theirs and after is not before])

    start = _shared_start(arms)
    first = arms[0]
    rows = [Arm("start", start, paper_start), *arms] if values(start, metrics[0]) else list(arms)
    means = {
        metric: [mean_and_margin(list(values(arm.by_seed, metric).values())) for arm in rows] for metric in metrics
    }
    differences = {f"minus {first.label}": [difference(arm.by_seed, first.by_seed) for arm in rows]}
    if any(arm.start for arm in arms):
        # A control with no GRPO, such as longer fine-tuning, ends where it starts, so it takes the others' start.
        gains = [difference(arm.by_seed, start if arm.by_seed == arm.start else arm.start) for arm in rows]
        differences = {"minus start": gains, **differences}
    return Table(rows, {metrics[0]: means[metrics[0]], **differences, **means})


def _shared_start(arms: Sequence[Arm]) -> BySeed:
    """The figures before training that every arm began with. An arm that does not train, as a control, has no say."""
    trained = [arm for arm in arms if arm.by_seed != arm.start] or arms
    start = {seed: figures for arm in reversed(trained) for seed, figures in arm.start.items()}
    pairs = [(start[seed], figures) for arm in trained for seed, figures in arm.start.items()]
    return {
        seed: {name: value for name, value in figures.items() if all(a.get(name) == b.get(name) for a, b in pairs)}
        for seed, figures in start.items()
    }


def numbers(table: Table) -> list[dict[str, Any]]:
    """The rows unrounded, for programs."""
    return [
        {"label": arm.label, "seeds": len(arm.by_seed)}
        | {name: {"mean": column[index][0], "margin": column[index][1]} for name, column in table.columns.items()}
        for index, arm in enumerate(table.arms)
    ]


def cells(table: Table) -> list[list[str]]:
    """The header and rows, for people."""

    def shown(name: str, mean: float, margin: float) -> str:
        if math.isnan(mean):
            return "–"
        figure = format(mean, "+.3f" if name.startswith("minus") else ".3f")
        return figure if math.isnan(margin) else f"{figure} ± {margin:.3f}"

    rows = [["arm", "seeds", *(name.replace("_", " ") for name in table.columns), "paper"]]
    for index, arm in enumerate(table.arms):
        figures = [shown(name, *column[index]) for name, column in table.columns.items()]
        rows.append([arm.label, str(len(arm.by_seed)), *figures, "–" if arm.paper is None else f"{arm.paper:g}"])
    return rows if any(arm.paper is not None for arm in table.arms) else [row[:-1] for row in rows]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _markdown_text(text: str) -> str:
    # An underscore between letters or digits is never emphasis, and names read better without the backslash.
    return re.sub(r"[\\|<*`\[~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _latex_text(text: str) -> str:
    escaped = [_LATEX.get(character, character) for character in _one_line(text)]
    # Two hyphens would join into a dash.
    return "".join(
        "-{}" if this == "-" == after else this for this, after in zip(escaped, [*escaped[1:], ""], strict=False)
    )


def markdown(table: Table) -> str:
    header, *rows = ([_markdown_text(cell) for cell in row] for row in cells(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def latex(table: Table) -> str:
    rows = cells(table)
    header, *body = (" & ".join(map(_latex_text, row)) + " \\\\\n" for row in rows)
    return f"\\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}\n{header}\\hline\n{''.join(body)}\\end{{tabular}}\n"


def comma_separated(table: Table) -> str:
    """Unrounded numbers. Text that a spreadsheet would run as a formula starts with an apostrophe."""
    rows: list[list[Any]] = [
        ["arm", "seeds", *(name + end for name in table.columns for end in ("", " margin")), "paper"]
    ]
    for index, arm in enumerate(table.arms):
        numbers = [None if math.isnan(x) else x for column in table.columns.values() for x in column[index]]
        rows.append([arm.label, len(arm.by_seed), *numbers, arm.paper])
    file = io.StringIO()
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row]
        for row in rows
    )
    return file.getvalue()
