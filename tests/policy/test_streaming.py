"""The text sampler: its schedule changes no sample, and its attention is the model's."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from softrl_jax.models.attention import PAD
from softrl_jax.models.paged import PAGE, Tile
from softrl_jax.policy import streaming
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.padding import pad_left
from softrl_jax.policy.sampler import Prompts
from softrl_jax.policy.schedule import Row, Schedule, pages_for
from softrl_jax.policy.scoring import Sequences, log_probs
from tests.support import language_model_of, tiny_decoder

KEY, HOT = jax.random.key(0), Sampling(3.0)
RNG = np.random.default_rng(0)
SYSTEM = RNG.integers(1, 40, 70).tolist()
PROMPTS = [*(SYSTEM + RNG.integers(1, 40, size).tolist() for size in (3, 40, 27)), [3], [4, 5], SYSTEM[:33]]


def completed(depth=2, dtype="float32", stop_ids=(0,), **options):
    model, variables = tiny_decoder(40, dtype, depth=depth)
    return language_model_of(model, Chat(None, stop_ids)).complete(variables, PROMPTS, 70, HOT, KEY, 5, **options)


@pytest.mark.parametrize(("depth", "dtype", "tolerance"), [(2, "float32", 1e-4), (6, "bfloat16", 0.1)])
def test_the_sampler_draws_with_the_probabilities_of_a_whole_pass(depth, dtype, tolerance):
    drawn, (model, variables) = completed(depth, dtype, most_rows=8), tiny_decoder(40, dtype, depth=depth)
    sequences = Sequences.unpacked(Prompts.repeated(pad_left(PROMPTS, 6, 110), 5), drawn.ids)
    scored = jax.jit(log_probs, static_argnums=0)(model, variables, sequences, HOT)
    np.testing.assert_allclose(drawn.log_probs, scored, atol=tolerance)
    lengths = (drawn.ids != PAD).sum(-1)
    assert lengths.min() < PAGE and lengths.max() == 70 and len(np.unique(drawn.ids.reshape(30, -1), axis=0)) > 27


def test_samples_depend_on_neither_the_slots_nor_the_pool_nor_the_tile(monkeypatch):
    expected, shapes, decode = completed(most_rows=8), set(), streaming.decode
    monkeypatch.setattr(streaming, "decode", lambda *a: shapes.add((a[2].keys.shape[3], a[3].live.size)) or decode(*a))
    with monkeypatch.context() as patch:  # As on an accelerator, but with a pool that must grow.
        patch.setattr(streaming, "_CPU_TILE", Tile(rows=1024, groups=1024, pages=(4, 2)))
        patch.setattr(streaming, "_FIRST_PROMPT_TOKENS", -60)
        patch.setattr(streaming, "_FEWEST_ENTRIES", 16)
        patch.setattr(Budget, "repays_a_program", lambda *_: True)
        assert (completed().ids == expected.ids).all() and shapes == {(48, 32), (96, 32), (96, 16)}
    monkeypatch.setattr(Budget, "cache_tokens", 100)  # Less than the longest row needs.
    assert (completed().ids == expected.ids).all()


def test_every_stop_id_ends_a_row_and_only_the_first_is_kept():
    ids = completed(stop_ids=(0, 5), most_rows=8).ids
    stops = np.isin(ids, (0, 5))
    assert ((ids != PAD) == (np.cumsum(stops, -1) - stops == 0)).all() and set(ids[stops]) == {0, 5}


def test_a_stop_string_ends_a_row_where_it_is_completed():
    class StopsAtSeven(Chat):
        def stop_length(self, ids):
            return ids.index(7) + 1 if 7 in ids else None

    (model, variables), whole = tiny_decoder(40), completed(most_rows=8).ids
    lm = dataclasses.replace(language_model_of(model, None), chat=StopsAtSeven(None, (0,)))
    cut = lm.complete(variables, PROMPTS, 70, HOT, KEY, 5, 8).ids
    assert (cut == np.where(np.cumsum(whole == 7, -1) - (whole == 7) > 0, PAD, whole)).all() and (cut != whole).any()


def test_repeated_prompts_and_a_system_prompt_are_encoded_once_and_read_together():
    system = tuple(range(3 * PAGE))
    rows = [Row(number, (*system, 1000 + number // 2, 1)) for number in range(8)]
    schedule = Schedule(rows, 10, 100)
    assert len(schedule.start_rows(8, 1)) == 3 + 4
    slots = schedule.slots(8, 2, 8)
    assert slots.groups.members[0].tolist() == list(range(8))
    assert (slots.groups.tables.counts.sum(-1) == [3 * PAGE, 0]).all() and (slots.own.counts.sum(-1) == 1 + PAGE).all()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 150), st.integers(0, 2), st.integers(1, 100)), min_size=1, max_size=20))
def test_slots_stay_full_and_no_page_has_two_contents(requests):
    rows = [Row(n, (1,) * (size - 1) + (last,) * 2) for n, (size, last, _) in enumerate(requests)]
    schedule, written = Schedule(sorted(rows, key=lambda row: row.prompt), 100, 1000), {}
    while schedule.live or schedule.waiting:
        written |= {page.number: page for page in schedule.start_rows(4, 3)}
        written |= {page.number: page for row in schedule.live for page in row.own}
        assert len(schedule.live) == 4 or not schedule.waiting
        for row in schedule.live:
            assert all(written[page.number] is page for page in (*row.trunk, *row.stem, *row.own))
            assert tuple(token for page in (*row.trunk, *row.stem) for token in page.ids) == row.prompt[:-1]
            row.ids += [1] * min(20, requests[row.number][2] - len(row.ids))
        schedule.finish([row for row in schedule.live if len(row.ids) == requests[row.number][2]])
    assert 0 not in written and schedule.pages_used <= 4 * (pages_for(150) + pages_for(100)) + 3
