import json

import numpy as np
import pandas
import pytest

from softrl_jax import UserError
from softrl_jax.data.checklists import MAX_ITEMS, checklist_of, items_of, read_checklists
from softrl_jax.data.examples import Item
from softrl_jax.data.rows import Row
from tests.data.support import saved, user

RUBRIC = (Item("Kind?", 2), Item("Rude?", -9))
ENTRIES = [{"criterion": "Kind?", "points": 2, "tags": []}, {"criterion": "Rude?", "points": -9}]


def test_public_layouts(tmp_path):
    pitfall = "Pitfall Criteria: Does not mention X."
    layouts = [
        ({"prompt": [user("Hi")], "rubrics": ENTRIES}, RUBRIC),
        (
            {"question": "Hi", "rubric": [{"title": "X", "description": pitfall, "weight": -1}], "rubric_count": 1},
            (Item(pitfall, -1, "pitfall"),),
        ),
        ({"instruction": "Hi", "input": "", "decomposed_questions": ["Kind?", "A?"]}, (Item("Kind?"), Item("A?"))),
        ({"prompt": "Hi", "requirements": "1) Kind? (importance: 90/100)", "chosen_score": 0}, (Item("Kind?", 0.9),)),
        ({"messages": [user("Hi")], "constraint": "Be brief", "ground_truth": "{}"}, (Item("Be brief"),)),
    ]
    for record, items in layouts:
        pandas.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
        table = pandas.read_parquet(tmp_path / "a.parquet")
        table.to_csv(tmp_path / "a.csv")
        for source in ([record], tmp_path / "a.parquet", table, tmp_path / "a.csv"):
            assert read_checklists(source) == {"Hi": items}


@pytest.mark.parametrize(
    "value",
    [
        ENTRIES,
        np.array(ENTRIES),
        json.dumps(ENTRIES),
        json.dumps({"rubrics": ENTRIES}),
        [("Kind?", 2), ["Rude?", -9]],
        {"Kind?": 2, "Rude?": -9},
        {"criterion": ["Kind?", "Rude?"], "points": [2, -9]},
    ],
)
def test_a_cell_in_any_shape(value):
    assert checklist_of(value, "row 1") == RUBRIC


@pytest.mark.parametrize("value", [None, np.nan, "", " ", [], "[]", np.array([])])
def test_an_empty_cell(value):
    assert checklist_of(value, "row 1") == ()


@pytest.mark.parametrize(
    "text",
    [
        "Prompt;Criterion;Weight\nHi;Kind?;2,0\nHi;Rude?;-9\nHi;Kind?;2\n",
        "prompt,item,criterion,score\nHi,1,Kind?,+2\nHi,2,Rude?,-9\n",
        "prompt,Criteria,Points\nHi,Kind?,2\nHi,Rude?,-9\n",
        "question,title,description,weight\nHi,A,Kind?,2\nHi,B,Rude?,-9\n",
        'item,prompt,checklist,weights\nQ1,Hi,"Kind?\nRude?","[2, -9]"\n',
    ],
)
def test_a_rubric_in_a_sheet(tmp_path, text):
    assert read_checklists(saved(tmp_path, "a.csv", text)) == {"Hi": RUBRIC}


def test_a_cell_keeps_repeats_and_zeros_and_a_repeated_row_adds_nothing():
    record = {"prompt": "Hi", "checklist": [["Kind?", 2], ["Kind?", 3], ["New?", 0]]}
    assert read_checklists([record, record]) == {"Hi": (Item("Kind?", 2), Item("Kind?", 3), Item("New?", 0))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,item,checklist\nHi,Is it new?,Kind?\n", "'item' and 'checklist' could each be the checklist"),
        ("prompt,rubric,checklist\nHi,New?,Kind?\n", "'checklist' and 'rubric' could each be the checklist"),
        ("prompt,checklist,Negative criteria\nHi,Kind?,Rude?\n", "'negative_criteria' looks like a checklist"),
        ("prompt,criterion 1,criterion 2\nHi,Kind?,New?\n", "'criterion_1' looks like a checklist"),
        ("prompt,criterion,points\nHi,Kind?,2\nHi,Rude?,\n", "row 3: a criterion has no 'points'"),
        ("prompt,criterion,points\nHi,Kind?,2\nTotal,,2\n", "row 3 has a value in 'points' and no criterion"),
        ("prompt,criterion,penalty\nHi,Rude?,9\n", "'penalty' could be the criterion's weight"),
        ("prompt,criterion,weight\nHi,Kind?,1\nHi,Kind?,2\n", "row 3: 'Kind.' has the weight 2 here and 1"),
        ('prompt,checklist,weights\nHi,Kind?,"[1, 2]"\n', "2 weights for the 1 items"),
    ],
)
def test_a_doubtful_sheet_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_checklists(saved(tmp_path, "a.csv", text))


@pytest.mark.parametrize("labels", [{"label": "No", "score": 7}, {"verdict": 0}, {"response": "Yo", "score": 0}])
def test_a_gold_row_s_score_is_not_a_weight(labels):
    assert items_of(Row.of("row 1", {"criterion": "Kind?", "checklist": ["A?"], **labels})) == [Item("Kind?")]


def test_the_limit_on_items():
    with pytest.raises(UserError, match="row 257: .*limit of 256"):
        read_checklists([{"prompt": "Hi", "criterion": f"Is it {number}?"} for number in range(MAX_ITEMS + 1)])
