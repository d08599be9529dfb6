"""Bins hold every token once, in few shapes."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from softrl_jax.models.attention import PAD
from softrl_jax.policy.bins import in_bins
from softrl_jax.policy.budget import Budget
from tests.support import language_model_of, tiny_decoder

MODEL = tiny_decoder()[0]


def batch(rng, groups, group_size, longest_prompt, limit):
    """Every token has an id of its own."""
    lengths = np.minimum(rng.integers(0, 2 * limit, (groups, group_size, 1)), limit)
    ids = np.arange(groups * group_size * limit).reshape(groups, group_size, limit)
    prompts = [rng.integers(10**6, 10**7, rng.integers(1, longest_prompt + 1)).tolist() for _ in range(groups)]
    return prompts, np.where(np.arange(limit) < lengths, ids, PAD).astype(np.int32)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(*(st.integers(1, most) for most in (6, 9, 300, 300, 3000, 3)))
def test_each_completion_is_laid_out_once_behind_its_prompt(groups, group_size, prompt, limit, budget, least_passes):
    prompts, completions = batch(np.random.default_rng(budget), groups, group_size, prompt, limit)
    seen = []
    for (layout, targets, slots, _), sources in in_bins(
        language_model_of(MODEL, None, budget).budget, prompts, completions, least_passes
    ):
        tree, (ids, positions) = layout.tree, (np.concatenate([x[n] for x in layout[:2]], 1)[0] for n in (0, 1))
        spread = np.concatenate([tree.trunk.ids, tree.branches.ids.reshape(len(slots), -1)], 1)
        assert (spread.ravel()[layout.places[0]] == ids)[ids != PAD].all()
        for trunk, member in np.argwhere(sources != PAD):
            tokens, source = slots[trunk, member][slots[trunk, member] != PAD], sources[trunk, member]
            whole = [*prompts[source // group_size], *targets[0, tokens]]
            own = tree.branches.ids[trunk][tree.branches.segments[trunk] == member + 1]
            assert [*tree.trunk.ids[trunk][tree.trunk.segments[trunk] > 0], *own] == whole[:-1]
            assert positions[tokens].tolist() == list(range(len(whole) - len(tokens) - 1, len(whole) - 1))
            seen += targets[0, tokens].tolist()
    assert sorted(seen) == completions[completions != PAD].tolist()


def test_varied_batches_take_few_shapes_and_little_padding(monkeypatch):
    monkeypatch.setattr(Budget, "repays_a_program", lambda *_: True)
    rng, budget = np.random.default_rng(0), language_model_of(MODEL, None, 2048).budget
    passes = [part.sequences.layout for _ in range(30) for part in in_bins(budget, *batch(rng, 8, 8, 200, 256))]
    assert len({str(jax.tree.map(np.shape, layout)) for layout in passes}) <= 5
    assert np.concatenate([layout.first.segments[0] for layout in passes]).mean() > 0.85


def test_a_long_prompt_has_no_empty_trunk_beside_it():
    prompts, completions = [[1] * 8000] * 2, np.ones((2, 8, 16), np.int32)
    passes = in_bins(language_model_of(MODEL, None, 8192).budget, prompts, completions)
    assert [part.sequences.layout.tree.trunk.ids.shape for part in passes] == [(1, 8192)] * 2
    assert [part.sequences.layout.places.size for part in passes] == [8192 + 8 * 16] * 2


def test_short_answers_share_a_row_however_high_their_limit():
    completions = np.where(np.arange(1024) < 5, np.ones((4, 8, 1), np.int32), PAD)
    (only,) = in_bins(language_model_of(MODEL, None, 8192).budget, [[1] * 500] * 4, completions)
    assert only.sequences.layout.tree.branches.ids.shape == (4, 1, 256)
