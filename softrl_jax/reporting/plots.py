"""Plots, as Matplotlib figures. Nothing here needs a display."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

# Colour-blind safe (Okabe and Ito).
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def _grid(count: int, columns: int = 3, size: tuple[float, float] = (3.9, 2.8)) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for plot in axes:
        plot.set_prop_cycle(color=COLOURS)
        plot.spines[["top", "right"]].set_visible(False)
        plot.tick_params(labelsize=8)
    return figure, axes


def _text(label: Any) -> str:
    return str(label).replace("$", r"\$")  # Or Matplotlib would read users' labels as mathematics.


def regimes(items: np.ndarray, noise: np.ndarray, ratios: Mapping[float, np.ndarray]) -> Figure:
    """Holistic over checklist error [noise, K], for each correlation."""
    figure, axes = _grid(len(ratios), size=(3.9, 3.3))
    for plot, (correlation, ratio) in zip(axes, ratios.items(), strict=True):
        mesh = plot.pcolormesh(items, noise, ratio, norm=LogNorm(0.01, 100, clip=True), cmap="RdBu")
        plot.contour(items, noise, ratio, [1], colors="black", linewidths=1)
        plot.set(title=f"error correlation {correlation:g}", xlabel="items K", ylabel="error rate of a verdict")
    figure.colorbar(mesh, ax=axes, label="holistic error / checklist error\n(blue: checklists win)")
    return figure


def comparison(
    labels: Sequence[str], panels: Mapping[str, Sequence[tuple[float, float]]], paper: Sequence[Any]
) -> Figure:
    """A (mean, margin) for each label, in each panel. The paper's figures, if any, get a panel of their own."""
    if any(figure is not None for figure in paper):
        panels = {**panels, "the paper's figure": [(np.nan if figure is None else figure, np.nan) for figure in paper]}
    figure, axes = _grid(len(panels), 4, (3.2, 1.2 + 0.3 * len(labels)))
    for index, (plot, (title, values)) in enumerate(zip(axes, panels.items(), strict=True)):
        means, margins = np.array(values).T
        plot.errorbar(means, range(len(labels)), xerr=np.nan_to_num(margins), fmt="o", capsize=3, markersize=4)
        shown = [_text(label) if index % 4 == 0 else "" for label in labels]
        plot.set(yticks=range(len(labels)), yticklabels=shown, ylim=(len(labels) - 0.5, -0.5))
        plot.set_title(_text(title).replace("_", " "), fontsize=9, loc="left")
        plot.grid(axis="y", color="#eeeeee")
    return figure


def image(figure: Figure, kind: str = "svg") -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "softrl"}):  # The same run gives the same page.
        figure.savefig(file, format=kind, dpi=100, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()
