"""Zebra and Sudoku: generators, solvers, files and rewards."""

import collections
import itertools
import pickle
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from softrl_jax import UserError
from softrl_jax.jobs.puzzle_data import PuzzleData
from softrl_jax.tasks import grid_answers, grid_rewards
from softrl_jax.tasks.grid import Puzzles
from softrl_jax.tasks.grid_rewards import Answers
from softrl_jax.tasks.puzzle_sets import SPLITS, cached_split, distinct_puzzles
from softrl_jax.tasks.sudoku import Sudoku
from softrl_jax.tasks.zebra import generator, solver, spelling
from softrl_jax.tasks.zebra.clues import RELATIONS
from softrl_jax.tasks.zebra.task import Zebra
from tests.support import rows_of, write_rows

MEANING = {
    "=": lambda last, a, b: a == b,
    "!=": lambda last, a, b: a != b,
    "immediate-left": lambda last, a, b: a + 1 == b,
    "left-of": lambda last, a, b: a < b,
    "nbr": lambda last, a, b: abs(a - b) == 1,
    "ends": lambda last, a: (a == 0) | (a == last),
    "inbetween": lambda last, a, b, c: (a < b) & (b < c),
}


def puzzles(count, houses=3, attributes=3, seed=0):
    return generator.generate(np.random.default_rng(seed), count, houses, attributes, 2 * houses * attributes)


def tokens_of(found, houses=3, attributes=3):
    import json

    return [json.loads(line)["tokens"] for line in spelling.to_json_lines(found, houses, attributes).splitlines()]


def brute_force(tokens, worlds):
    """From the text alone: which worlds [W, attribute, value] -> house each clue and each answer cell allows."""
    clues, answer = " ".join(tokens).split(" ANSWER ")
    allowed = []
    for clue in clues.split("CLUE_END")[:-1]:
        relation, *words = clue.replace("LHS", "").replace("RHS", "").split()
        operands = [worlds[:, int(a), int(v)] if kind == "c" else int(v) for kind, a, v in np.reshape(words, (-1, 3))]
        allowed.append(MEANING[relation](worlds.shape[-1] - 1, *operands))
    return np.array(allowed), [worlds[:, a, v] == h for a, h, v in np.array(answer.split(), int).reshape(-1, 3)]


@pytest.mark.parametrize(("houses", "attributes", "count"), [(3, 3, 300), (4, 3, 15), (3, 5, 15)])
def test_solutions_are_unique_and_each_step_is_forced_by_three_clues(houses, attributes, count):
    worlds = np.array(list(itertools.product(itertools.permutations(range(houses)), repeat=attributes)))
    for tokens in tokens_of(puzzles(count, houses, attributes), houses, attributes):
        clues, cells = brute_force(tokens, worlds)
        assert clues.all(0).sum() == 1 and (clues.all(0) == np.all(cells, 0)).all()
        for step, cell in enumerate(cells):
            rivals = clues[:, np.all([~cell, *cells[:step]], 0)]
            subsets = itertools.combinations(rivals, min(3, len(clues)))
            assert any(not np.all(subset, 0).any() for subset in subsets)


def test_the_solver_takes_the_fewest_clues_then_the_lowest_cell():
    # One clue places B1, and one places all of C; B1's cell is the lowest. B2 then follows from no clue at all.
    text = "left-of LHS c 0 0 RHS c 1 1 CLUE_END = LHS c 1 1 RHS n 0 1 CLUE_END "
    text += "inbetween LHS c 2 0 RHS c 2 1 c 2 2 CLUE_END "
    text += "= LHS c 0 2 RHS c 2 2 CLUE_END = LHS c 1 0 RHS c 0 0 CLUE_END ANSWER "
    puzzle = spelling.from_tokens(text + " ".join(f"{a} {h} {h}" for a in range(3) for h in range(3)))[1]
    assert solver.solve(puzzle.clues, puzzle.solution.reshape(1, 3, 3)).tolist() == [[4, 0, 3, 5, 6, 7, 8, 1, 2]]


def test_the_tie_break_by_clue_takes_the_value_that_is_mentioned_first():
    # Each of the first three clues places one value, and their houses are the last, the middle and the first.
    text = "".join(f"= LHS c {index} {index} RHS n 0 {index} CLUE_END " for index in (2, 1, 0))
    text += "ANSWER " + " ".join(f"{a} {h} {h}" for a in range(3) for h in range(3))
    puzzle = spelling.from_tokens(text)[1]
    orders = {x: solver.solve(puzzle.clues, puzzle.solution.reshape(1, 3, 3), tie_break=x) for x in ("cell", "clue")}
    assert (orders["cell"][0, :3].tolist(), orders["clue"][0, :3].tolist()) == ([0, 4, 8], [8, 4, 0])


def test_the_tie_break_changes_no_puzzle_and_leaves_a_constant_order_nothing_to_gain():
    by_cell, by_clue = (Zebra(3, 3, tie_break=x).generate(np.random.default_rng(0)) for x in ("cell", "clue"))
    assert np.array_equal(by_cell.clues, by_clue.clues) and np.array_equal(by_cell.solution, by_clue.solution)
    scores = [grid_answers.order_baselines(x.order)["best_constant_order_score"] for x in (by_cell, by_clue)]
    assert scores[0] > 0.6 and scores[1] < 0.4


@pytest.mark.parametrize(("houses", "attributes"), [(3, 3), (4, 3)])
def test_a_forced_cell_follows_from_one_clue(houses, attributes):
    worlds = np.array(list(itertools.product(itertools.permutations(range(houses)), repeat=attributes)))
    found = puzzles(30, houses, attributes)
    filled = np.random.default_rng(0).random(found.solution.shape) < 0.3
    forced = jax.jit(jax.vmap(Zebra(houses, attributes).forced_cells))(found.clues, found.solution, filled)
    follows = np.zeros_like(filled)
    for row, tokens in enumerate(tokens_of(found, houses, attributes)):
        clues, cells = brute_force(tokens, worlds)
        cells = np.array(cells)[np.argsort(found.order[row])]
        left = clues & cells[filled[row]].all(0)
        follows[row] = ~(left[:, None] & ~cells).any(-1).all(0) & ~filled[row]
    assert not (forced & ~follows).any() and forced.sum() > 0.7 * follows.sum()


def test_order_and_fingerprint_ignore_the_order_of_clues():
    found, task = puzzles(200), Zebra(3, 3)
    backwards = found._replace(clues=found.clues[:, ::-1])
    assert (solver.solve(backwards.clues, found.solution.reshape(-1, 3, 3)) == found.order).all()
    assert (task.fingerprints(backwards) == task.fingerprints(found)).all()
    assert set(found.clues[..., 0].ravel()) == {-1, *range(len(RELATIONS))}


def test_splits_share_no_puzzle_whatever_the_seed():
    task = Zebra(3, 3, max_clues=3)  # Few enough puzzles that chance alone would repeat some.
    sets = [
        {
            frozenset(map(tuple, clues.tolist()))
            for part in distinct_puzzles(task, 100, seed, split)
            for clues in part.clues
        }
        for seed, split in enumerate(SPLITS)
    ]
    assert len(set.union(*sets)) == 300


def test_the_command_writes_6x6_puzzles_that_read_back(command, tmp_path):
    assert command("puzzles", "--size=6x6", "--count=3", f"--out={tmp_path}/p.jsonl") is None
    assert tokens_of(Zebra(6, 6).read(f"{tmp_path}/p.jsonl")[0], 6, 6) == [
        row["tokens"] for row in rows_of(tmp_path / "p.jsonl")
    ]
    assert "3x3 to 6x6" in command("puzzles", "--size=7x3", "--count=3", f"--out={tmp_path}/p.jsonl")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles_are_filtered_by_size(tmp_path, protocol):
    rows = tokens_of(puzzles(2)) + tokens_of(puzzles(1, 4, 3), 4, 3)
    entries = [[tokens, [[np.int64(0)]], np.zeros((9, 2), np.int16)] for tokens in rows]
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(entries, protocol))
    assert tokens_of(Zebra(3, 3).read(str(tmp_path / "p.pkl"))[0]) == rows[:2]
    with pytest.raises(UserError, match="no 5x5 puzzle"):
        Zebra(5, 5).read(str(tmp_path / "p.pkl"))


def test_a_pickle_that_names_another_class_is_refused(tmp_path):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps([collections.OrderedDict()]))
    with pytest.raises(UserError, match="names collections.OrderedDict"):
        Zebra(3, 3).read(str(tmp_path / "p.pkl"))


GOOD = tokens_of(puzzles(1))[0]


@given(st.integers(0, len(GOOD) - 1), st.lists(st.sampled_from([*spelling.WORDS, "x", "9"]), max_size=2))
def test_a_changed_puzzle_is_refused_or_read_exactly(place, replacement):
    tokens = GOOD[:place] + replacement + GOOD[place + 1 :]
    try:
        size, puzzle = spelling.from_tokens(tokens)
    except spelling.Malformed:
        assert tokens != GOOD
    else:
        assert tokens_of(puzzle, *size) == [tokens]


def test_a_users_test_puzzles_are_kept_out_of_training(tmp_path):
    rows = [{"tokens": tokens} for tokens in tokens_of(puzzles(200))]
    train_file, test_file = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[:30])
    data = PuzzleData(Zebra(3, 3, "compact"), 60, 16, 16, train_file=train_file, test_file=test_file)
    splits = data.splits(64, tmp_path)
    train, validation, test = (set(Zebra(3, 3).fingerprints(splits[name].puzzles)) for name in SPLITS)
    assert len(test) == 30 and not test & (train | validation) and not train & validation
    write_rows(test_file, rows[:20])
    assert len(data.splits(64, tmp_path)["test"].puzzles.order) == 20


@pytest.mark.parametrize("damage", ["truncated", "emptied", "overwritten", "missing"])
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, damage):
    def load():
        return cached_split(Sudoku(4), 50, 0, "test", tmp_path)

    expected = load()
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert any("array_record" in path.name for path in files)
    for path in files:
        content = path.read_bytes()
        middle = len(content) // 2
        changed = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        path.write_bytes({"truncated": content[:middle], "overwritten": changed}.get(damage, b""))
        if damage == "missing":
            path.unlink()
        assert all(map(np.array_equal, load(), expected, strict=True))


def test_a_whole_cache_entry_is_read_and_another_in_its_place_is_not(tmp_path, caplog):
    caplog.set_level("INFO", "softrl_jax")
    expected = cached_split(Sudoku(4), 50, 0, "test", tmp_path / "a")
    assert all(map(np.array_equal, cached_split(Sudoku(4), 50, 0, "test", tmp_path / "a"), expected, strict=True))
    assert caplog.text.count("generating") == 1
    cached_split(Sudoku(4), 50, 1, "test", tmp_path / "b")
    ours, theirs = (next((tmp_path / name).glob("puzzles/*.checksum")) for name in "ab")
    shutil.copy(theirs, ours)
    shutil.copytree(theirs.with_suffix(""), ours.with_suffix(""), dirs_exist_ok=True)
    assert all(map(np.array_equal, cached_split(Sudoku(4), 50, 0, "test", tmp_path / "a"), expected, strict=True))


def rewards(moves, names=("solve", "order")):
    """For a grid whose cell i holds i % 3, solved in the order 0..8. A move is (cell, value), or None if malformed."""
    table = Zebra(3, 3).spelling
    tokens = np.concatenate([[9, 9, 9] if move is None else table[move] for move in moves])
    puzzle = Puzzles(np.zeros((1, 1), int), np.arange(9)[None] % 3, np.arange(9)[None])
    chosen = [grid_rewards.built_in(name, Zebra(3, 3)) for name in names]
    return grid_rewards.score(chosen, Answers.read(table, tokens[None, None], puzzle))[0, 0].tolist()


def test_rewards_by_hand():
    right = [(cell, cell % 3) for cell in range(9)]
    assert rewards(right) == [1, 1]
    assert rewards([right[1], right[0], *right[2:]]) == pytest.approx([1, 8 / 9])
    assert rewards(right[::-1]) == pytest.approx([1, (1 + 2 / 3 + 2 / 5 + 2 / 7 + 2 / 9) / 9])
    assert rewards([(0, 1), *right[1:]]) == [0, 1]
    # Neither a repeat nor a malformed cell shifts the others, and the cell left out scores 0.
    assert rewards([right[0], *right[:8]]) == rewards([None, *right[:8]]) == pytest.approx([0, 8 / 9])
    assert rewards([right[1], *right[1:]]) == pytest.approx([0, 4 / 9])


def test_cell_accuracy_counts_a_cells_first_move():
    right = [(cell, cell % 3) for cell in range(9)]
    assert rewards(right[::-1], ["cells"]) == [1]
    assert rewards([None, (1, 0), *right[2:]], ["cells"]) == pytest.approx([7 / 9])
    assert rewards([(0, 1), *right[:8]], ["cells"]) == pytest.approx([7 / 9])


def test_moves_are_scored_one_by_one_and_only_a_forced_one_earns_that_reward():
    task = Sudoku(4, "split")
    solution = np.array([[0, 1, 2, 3, 2, 3, 0, 1, 1, 0, 3, 2, 3, 2, 1, 0]])
    # With the first row's first three cells given, only its last is forced.
    puzzle = Puzzles(np.where(np.arange(16) < 3, solution, -1), solution, np.array([[3, 15, 14, 13, -1]]))
    answers = np.array([[(15, 0), (3, 3), (3, 3), (14, 0), (0, 0)]])
    tokens = task.spelling[answers[..., 0], answers[..., 1]].reshape(1, 1, -1)
    chosen = [grid_rewards.built_in(name, task) for name in ("cells", "right", "forced")]
    read = Answers.read(task.spelling, tokens, puzzle)
    assert grid_rewards.score(chosen, read)[0, 0].tolist() == [0.5, 0.5, 0.25]
    scores = grid_rewards.by_move([reward(read) for reward in chosen], read)[0, 0].T
    np.testing.assert_equal(np.asarray(scores), [[0.5] * 4 + [np.nan], [1, 1, 0, 0, np.nan], [0, 1, 0, 0, np.nan]])


def test_order_baselines():
    baselines = grid_answers.order_baselines(np.tile(np.roll(np.arange(9), 2), (5, 1)))
    assert baselines == pytest.approx({"random_order_score": 0.365, "best_constant_order_score": 1}, abs=1e-3)


@pytest.mark.parametrize("task", [Zebra(3, 3), Zebra(4, 3, "compact"), Sudoku(4, "split"), Sudoku(9)], ids=repr)
def test_a_solvers_answer_earns_full_rewards(task):
    found = task.generate(np.random.default_rng(0)).take(slice(20))
    answers = grid_answers.spell(task.spelling, found.solution.astype(int), found.order.astype(int))
    # Zebra's solver draws more from one clue than the reward does, and so may prefer a cell that earns nothing.
    names = [name for name in grid_rewards.BUILT_IN if name != "forced" or isinstance(task, Sudoku)]
    chosen = [grid_rewards.built_in(name, task) for name in names]
    scores = jax.jit(lambda: grid_rewards.score(chosen, Answers.read(task.spelling, answers[:, None], found)))()
    np.testing.assert_allclose(scores, 1, rtol=1e-6)
    assert task.prompts(found).max() < task.vocab_size


def test_sudoku_solutions_are_valid_and_unique():
    rows = np.array(list(itertools.permutations(range(4))))
    grids = rows[np.indices((24,) * 4).reshape(4, -1).T]
    for view in (lambda g: g.swapaxes(1, 2), lambda g: g.reshape(-1, 2, 2, 2, 2).swapaxes(2, 3).reshape(-1, 4, 4)):
        grids = grids[(np.sort(view(grids)) == np.arange(4)).all((1, 2))]
    assert len(grids := grids.reshape(-1, 16)) == 288
    for givens, solution, order in zip(*Sudoku(4).generate(np.random.default_rng(0)).take(slice(200)), strict=True):
        assert grids[((grids == givens) | (givens < 0)).all(-1)].tolist() == [solution.tolist()]
        assert sorted(order[order >= 0]) == np.flatnonzero(givens < 0).tolist()


def test_shahs_sudoku_files(tmp_path):
    found, table = Sudoku(9).generate(np.random.default_rng(0)).take(slice(3)), []
    for givens, solution, order in zip(*found, strict=True):
        cells = [*np.flatnonzero(givens >= 0), *order[order >= 0]]
        table.append(
            [(givens >= 0).sum(), *(x for c in cells for x in (c // 9, c % 9, solution[c] + 1, givens[c] < 0))]
        )
    np.save(tmp_path / "s.npy", table)
    assert all(map(np.array_equal, Sudoku(9).read(str(tmp_path / "s.npy"))[0], found, strict=True))
    table[1][3] = table[1][3] % 9 + 1
    np.save(tmp_path / "s.npy", table)
    with pytest.raises(UserError, match="row 2: malformed"):
        Sudoku(9).read(str(tmp_path / "s.npy"))
