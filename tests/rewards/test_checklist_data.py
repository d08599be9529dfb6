import pytest

from softrl_jax import UserError
from softrl_jax.data.examples import Item
from softrl_jax.data.prompts import read_prompts
from softrl_jax.rewards.checklist_data import ready_to_judge, with_checklists

RULE = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


def texts_of(examples):
    return [(example.prompt, [item.text for item in example.checklist]) for example in examples]


def test_rows_of_one_item_are_merged_wherever_they_stand_and_only_once():
    pairs = [("a b", "1?"), ("c", "2?"), ("A b", "3?"), ("a  b", "4?"), ("d", "5?"), ("c", "2?")]
    examples = ready_to_judge(read_prompts([{"prompt": prompt, "criterion": text} for prompt, text in pairs]), ())
    expected = [("a b", ["1?", "4?"]), ("c", ["2?"]), ("A b", ["3?"]), ("d", ["5?"])]
    assert texts_of(examples) == texts_of(ready_to_judge(examples, ())) == expected


def test_rows_with_whole_checklists_stay_and_add_up():
    rows = [{"prompt": "a", "rubric": [{"criterion": " 1? ", "points": -2}]}, {"prompt": "a", "rubric": ["2?"]}]
    assert [x.checklist for x in with_checklists(read_prompts(rows))] == [(Item("1?", -2.0), Item("2?"))] * 2


def test_rules_give_the_checklist_and_unknown_ones_may_be_skipped():
    examples = read_prompts([{"prompt": "a", **RULE, "instruction_id_list": ["new"]}, {"prompt": "b", **RULE}])
    (example,) = with_checklists(examples, skip_unknown=True)
    assert (
        [item.kind for item in example.checklist] == [x.kind for x in example.constraints] == ["punctuation:no_comma"]
    )
    with pytest.raises(UserError, match="row 1: unknown instruction id"):
        with_checklists(examples)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"answer": "b"}, r"row 301: the checklist is empty or missing \(1 prompts"),
        ({"answer": "b", "checklist": [{"text": "1?", "weight": float("nan")}, {"text": "", "weight": 1}]}, "no text"),
        ({"answer": "b", "checklist": [{"text": "1?", "weight": 0}]}, "row 301: every item .* the weight 0"),
        ({"checklist": ["1?"]}, "row 301: no value in a column named 'answer'"),
    ],
)
def test_every_row_is_checked_before_any_is_used(last, message):
    rows = [{"prompt": f"p{number}", "checklist": ["1?"], "answer": "a"} for number in range(300)]
    with pytest.raises(UserError, match=message):
        ready_to_judge(read_prompts([*rows, {"prompt": "last", **last}]), ["answer"])
