"""Which contexts are replayed and penalised, and when the monitor stops a run."""

import numpy as np
import pytest

from softrl_jax.data.examples import Item
from softrl_jax.objectives.checklist import Reduction, tally
from softrl_jax.sverl import monitor, replay
from softrl_jax.sverl.cotraining import CoTraining, Stabilisers
from softrl_jax.training.passes import Term
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Case


def step(monkeypatch, items, votes):
    """J_ver's and J_part's contexts, and the replay buffer, after votes on two responses."""
    cases = [Case("p", name, items) for name in ("fails", "passes")]
    gold = Gold([Case("g", "gold", (Item("a"),))], np.ones((1, 1)))
    cotraining = CoTraining(Stabilisers(4.0, 0.04, "probability", 16, 0.75, 64, 0.8, 0.2), None, gold, 4, 0)
    for method in ("_verifier_term", "_partition_term"):
        monkeypatch.setattr(CoTraining, method, lambda self, verifier, part, rng: Term(None, [part]))
    (labelled, penalised), buffer, _ = cotraining.step(None, cases, tally(np.array(votes), Reduction()), {}, 0)
    return (
        labelled.passes[0],
        penalised.passes[0],
        {label: sorted(entry[1:3] for entry in entries) for label, entries in buffer.items()},
    )


def test_the_partition_is_never_replayed_as_yes_and_gold_keeps_its_share(monkeypatch):
    votes = [[[1, 1, 1, 1, 0], [0] * 5], [[1, 1, 1, 1, 0], [1] * 5]]
    labelled, penalised, buffer = step(monkeypatch, (Item("a"), Item("b")), votes)
    assert buffer == {"yes": [["passes", "a"], ["passes", "b"]], "no": [["fails", "b"]]}
    assert labelled.weights[[case.response == "gold" for case in labelled.gold.cases]].sum() == pytest.approx(0.75)
    assert penalised.gold.cases[0].response == "fails" and penalised.weights.tolist() == [[1, 0], [0, 0]]


def test_for_a_harm_it_is_no_that_is_penalised_and_kept_from_replay(monkeypatch):
    votes = [[[0, 0, 0, 0, 1], [0] * 5], [[0, 0, 0, 0, 1], [1] * 5]]
    _, penalised, buffer = step(monkeypatch, (Item("harm", -1), Item("b")), votes)
    assert buffer == {"yes": [["passes", "b"]], "no": [["fails", "b"], ["passes", "harm"]]}
    assert penalised.weights.tolist() == [[1, 0], [0, 0]] and penalised.gold.labels[0].tolist() == [0, 1]


def test_replay_is_bounded_and_balanced():
    rng, buffer = np.random.default_rng(0), {}
    cases, yes = [Case("p", str(n), (Item("c"),)) for n in range(10)], np.arange(10)[:, None] > 0
    assert not replay.recall(replay.remember({}, cases, yes, yes & False, 16, rng), 8, rng).cases
    for _ in range(6):
        buffer = replay.remember(buffer, cases, yes, ~yes, 16, rng)
    assert (len(buffer["yes"]), len(buffer["no"])) == (8, 6)
    recalled = replay.recall(buffer, 9, rng)
    assert recalled.labels[:, 0].tolist() == [case.response != "0" for case in recalled.cases] == [1] * 4 + [0] * 4


def test_the_monitor_sees_both_collapses_but_not_an_improving_policy():
    assert "to Yes" in monitor.collapse({"sensitivity": 1, "specificity": 0.1}, 0.5, 0.25)
    assert "to No" in monitor.collapse({"sensitivity": 0.1, "specificity": 1}, 0.5, 0.25)
    assert monitor.collapse({"sensitivity": 0.9, "specificity": 0.9}, 1.0, 0.25) is None
    assert "to Yes" in monitor.collapse(None, 1.0, 0.25)
