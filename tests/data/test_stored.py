import datetime
import decimal
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, strategies

from softrl_jax import UserError
from softrl_jax.data import json_values, spool, tables
from softrl_jax.data.prompt_keys import keys_of
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.rows import parse_structure
from softrl_jax.data.splits import PromptSet, Splits
from softrl_jax.runtime.digests import digest_of_value
from tests.data.support import prompts_in, saved, system, user
from tests.support import write_rows

VALUES = [1, 1.0, True, "1", None, 2**80, -0.0, "2024-01-02", [1, "a"], {"b": 1, "a": None}, {}, "\ud800"]


def cells_in(source):
    return [example.row.cells for example in read_prompts(source)]


def test_values_keep_their_types_and_rows_their_own_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 100)
    rows = [{"prompt": "a", "answer": value, f"own{number}": 0} for number, value in enumerate(VALUES)]
    path = saved(tmp_path, "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert repr(cells_in(path)) == repr(cells_in(iter(rows))) == repr(rows)
    assert Splits(read_prompts(path)[:1]).columns()[:4] == ["prompt", "answer", "own0", "own1"]


def test_arrow_sources_give_what_their_own_rows_do(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(tables, "_MAPPED_ROWS", 256)
    extra = {"price": decimal.Decimal("0.10"), "day": datetime.date(2024, 1, 2), "raw": b"\xff"}
    rows = [{"prompt": [user(f"p{n}")], "id": 2**62 + n if n % 2 else None, **extra} for n in range(600)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=500)
    data_set = datasets.Dataset.from_list(rows)
    assert cells_in(tmp_path / "a.parquet") == cells_in(data_set) == rows
    data_set.save_to_disk(tmp_path / "mapped")
    mapped = datasets.load_from_disk(tmp_path / "mapped")
    for view in (
        mapped,
        mapped.shuffle(seed=0),
        mapped.select(range(9, 400)),
        mapped.with_format(None, columns=["prompt"]),
    ):
        assert cells_in(view) == list(view)


def test_a_cell_may_hold_any_object():
    rows = [{"prompt": "a", "check": lambda text: True, 0: "numbered"}, {"prompt": "b"}]
    assert cells_in(rows)[0]["check"] is rows[0]["check"] and prompts_in(rows) == ["a", "b"]


@pytest.mark.parametrize("count", [1, 16, 33])
def test_the_digest_is_that_of_the_whole_list_and_tells_selections_apart(count):
    rows = [{"prompt": f"é{number}", "b": [number], "a": datetime.date(2024, 1, 2)} for number in range(count)]
    examples = read_prompts(rows)
    assert examples.store.digest == digest_of_value(rows)
    edited = read_prompts([*rows[:-1], rows[-1] | {"b": None}])
    assert examples.digest == read_prompts(rows).digest not in (examples[1:].digest, edited.digest)


def test_a_file_that_changes_after_it_is_read_changes_nothing(tmp_path):
    examples = read_prompts(write_rows(tmp_path / "a.jsonl", ["a", "b"]))
    write_rows(tmp_path / "a.jsonl", ["c"])
    assert [example.prompt for example in examples] == ["a", "b"] and examples[-1].row.where.endswith("row 2")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(json_values, "_BLOCK_CHARACTERS", 1000)
    lines = (json.dumps(f"{number} " + "word " * 2000) + "\n" for number in range(1000))
    path = saved(tmp_path, name, ("prompt\n" if name == "a.csv" else "") + "".join(lines))
    tracemalloc.start()
    count, peak = len(read_prompts(path)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < 3e6  # Of 10 MB.


@pytest.mark.parametrize("block", [1, 7, 50])
def test_json_reads_alike_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_values, "_BLOCK_CHARACTERS", block)
    rows = [{"prompt": f"p{number}", "n": [123456, {"a": None}]} for number in range(4)]
    text = "\n\n".join(json.dumps(row, indent=1) for row in rows)
    examples = read_prompts(saved(tmp_path, "a.json", text))
    assert [(x.row.cells, x.row.where[-2:]) for x in examples] == list(zip(rows, (" 1", "11", "21", "31"), strict=True))
    assert cells_in(saved(tmp_path, "b.json", json.dumps(rows, indent=1))) == rows
    with pytest.raises(UserError, match=r"row 21: not valid JSON.*\(line 22\)"):
        read_prompts(saved(tmp_path, "c.json", text.replace('"p2"', "p2")))


def test_a_late_byte_that_is_not_utf_8_is_placed_in_the_file(tmp_path):
    with pytest.raises(UserError, match=r"not UTF-8 text \(at byte 20007\)"):
        read_prompts(saved(tmp_path, "a.csv", b"prompt\n" + b"a\n" * 10_000 + b"\xe9\n"))


@given(strategies.text(strategies.characters(max_codepoint=127)))
def test_ascii_text_has_the_key_of_its_other_spellings(text):
    assert keys_of(f"a{text}") == keys_of(f"Ａ{text.upper()}\u00a0")


def test_a_set_holds_the_same_examples_one_by_one_and_together():
    prompts = ["One", "two ", "Six", *([system(x), user(y)] for x in ("A", "B") for y in ("one", "Two", "Ten"))]
    examples = read_prompts(prompts)
    held_out = PromptSet(["ONE", "system: a\n\nuser: two"])
    expected = [True, True, False, True, True, False, True, False, False]
    assert held_out.holds(examples).tolist() == [example.text in held_out for example in examples] == expected


@given(strategies.lists(strategies.dictionaries(*[strategies.text("'\"\\\nn/u0, é\x00")] * 2)))
def test_a_python_literal_reads_as_python_wrote_it(value):
    assert parse_structure(repr(value)) == value
