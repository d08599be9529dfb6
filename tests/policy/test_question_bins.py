"""Bins hold every question once, and a checklist costs its own tokens."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from softrl_jax.models.attention import PAD
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.question_bins import in_question_bins
from tests.support import language_model_of, tiny_decoder

BUDGET = language_model_of(tiny_decoder()[0], None, 2048).budget


def family(trunk, branches):
    return [[0] * trunk + [item + 1] * length for item, length in enumerate(branches)]


def question_at(layout, shard, token):
    """The ids that the token attends to, by their positions."""
    tree = layout.tree
    trunk, place = np.divmod(layout.places[shard, token], layout.tokens_at.shape[1])
    trunk += shard * len(tree.trunk.ids) // len(layout.places)
    row, column = np.divmod(place - tree.trunk.ids.shape[1], tree.branches.ids.shape[2])
    ids, positions, segments = (x[trunk, row, : column + 1] for x in tree.branches)
    shared, own = tree.trunk.segments[trunk] > 0, segments == segments[-1]
    assert [*tree.trunk.positions[trunk][shared], *positions[own]] == list(range(shared.sum() + own.sum()))
    return [*tree.trunk.ids[trunk][shared], *ids[own]]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.builds(family, st.integers(0, 300), st.lists(st.integers(1, 90), min_size=1, max_size=9)), max_size=9),
    *(st.integers(1, most) for most in (3, 2000, 9)),
)
def test_each_question_is_laid_out_once(families, shards, most_tokens, at_once):
    found = []
    for layout, sources in in_question_bins(BUDGET, families, shards, most_tokens, at_once):
        found += [(sources[*at], question_at(layout, *at)) for at in np.argwhere(sources != PAD)]
    assert sorted(found) == list(enumerate(ids for own in families for ids in own))


def test_uneven_rubrics_take_few_shapes_and_little_padding(monkeypatch):
    monkeypatch.setattr(Budget, "repays_a_program", lambda *_: True)
    monkeypatch.setattr(Budget, "on_cpu", False)
    rng, layouts = np.random.default_rng(0), []
    for _ in range(10):
        rubrics = [rng.lognormal(3.7, 0.6, round(rng.lognormal(2.3, 0.5))).astype(int) + 1 for _ in range(64)]
        families = [family(round(rng.lognormal(6, 0.5)), rubric) for rubric in rubrics]
        layouts += [part.layout for part in in_question_bins(BUDGET, families, 1, 8192, 16)]
    assert len({str(jax.tree.map(np.shape, layout)) for layout in layouts}) <= 20
    assert np.concatenate([span.segments[0] for layout in layouts for span in layout[:2]]).mean() > 0.9


def test_the_scores_of_padding_stay_within_the_budget():
    families = [family(300, [200] + [8] * 100), *[family(260, [8, 8])] * 40]
    for layout, _ in in_question_bins(BUDGET, families, 1, 4096, 41):
        keys = layout.tree.trunk.ids.shape[1] + layout.tree.branches.ids.shape[2]
        assert layout.tokens_at.size * keys <= 1.6 * 4096 * 1024
