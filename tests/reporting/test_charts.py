import numpy as np
import pytest

from softrl_jax.reporting.charts import BOTTOM, LEFT, RIGHT, TOP, Line, chart
from softrl_jax.reporting.series import Series


def chart_of(values, **options):
    return chart("", [Line("", 0, Series(np.arange(len(values), dtype=float), np.array(values, float)))], **options)


def test_a_share_is_drawn_between_0_and_1():
    drawn = chart_of([0, 0.5, 0.5], is_share=True)
    middle = (TOP + BOTTOM) / 2
    assert drawn.lines[0].points == f"{LEFT}.0,{BOTTOM}.0 {(LEFT + RIGHT) / 2},{middle} {RIGHT}.0,{middle}"
    assert [tick.label for tick in drawn.y_ticks] == ["0", "0.2", "0.4", "0.6", "0.8", "1"]
    assert [(reading.step, reading.values) for reading in drawn.readings] == [(0, [0]), (1, [0.5]), (2, [0.5])]


def test_one_spike_in_a_long_run_still_shows():
    drawn = chart_of(np.arange(10_001) == 7000)
    assert len(drawn.lines[0].points.split()) == 150 and f",{TOP}.0 " in drawn.lines[0].band
    assert [tick.label for tick in drawn.x_ticks] == ["0", "2k", "4k", "6k", "8k", "10k"]


@pytest.mark.parametrize("values", [[0], [-3, -3], [1e308, -1e308], [1e-300, 2e-300], [1, 1 + 1e-15], [1e-9, 3e-9]])
def test_any_finite_values_stay_inside_the_picture(values):
    drawn = chart_of(values)
    heights = [float(point.split(",")[1]) for point in drawn.lines[0].points.split()]
    assert all(TOP <= height <= BOTTOM for height in heights) and len(drawn.y_ticks) >= 2
