import numpy as np
import pytest

from softrl_jax.reporting import tables
from softrl_jax.reporting.intervals import Ratio


def test_the_table_by_hand():
    base = tables.Arm("base", {0: {"x": 0.1}, 1: {"x": 0.3}, 2: {"x": 0.5}})
    other = tables.Arm("other", {2: {"x": 0.7}, 0: {"x": 0.2}}, paper=0.4)
    assert tables.cells(tables.summarise([base, other]))[1:] == [
        ["base", "3", "0.300 ± 0.497", "–", "–"],  # t = 4.303 for 2 degrees of freedom.
        ["other", "2", "0.450 ± 3.177", "+0.150 ± 0.635", "0.4"],  # t = 12.706 for 1.
    ]


def test_arms_that_start_apart_are_each_paired_with_their_own_start():
    arms = [tables.Arm(name, {0: {"x": 0.5}}, start={0: {"x": start}}) for name, start in (("a", 0.1), ("b", 0.4))]
    assert tables.cells(tables.summarise(arms)) == [
        ["arm", "seeds", "x", "minus start", "minus a"],
        ["a", "1", "0.500", "+0.400", "–"],
        ["b", "1", "0.500", "+0.100", "+0.000"],
    ]


def test_a_control_that_does_not_train_is_measured_from_the_others_start():
    trained = tables.Arm("a", {0: {"x": 0.5}}, start={0: {"x": 0.1}})
    control = tables.Arm("b", {0: {"x": 0.3}}, start={0: {"x": 0.3}})
    assert [row[:4] for row in tables.cells(tables.summarise([trained, control]))[1:]] == [
        ["start", "1", "0.100", "–"],
        ["a", "1", "0.500", "+0.400"],
        ["b", "1", "0.300", "+0.200"],
    ]


def test_a_gain_is_paired_over_the_prompts_that_both_evaluations_scored():
    before, after = Ratio.of(np.array([0, 10, np.nan, 5])), Ratio.of(np.array([1, 13, 100, np.nan]))
    assert before.interval() == pytest.approx([5 - 4.303 * 5 / 3**0.5, 5 + 4.303 * 5 / 3**0.5], rel=1e-3)
    assert (after.minus(before).mean, after.minus(before).margin()) == pytest.approx((2, 12.706), rel=1e-3)
