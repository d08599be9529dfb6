"""The kind of a criterion, and the words that go with a verdict."""

from softrl_jax.data.examples import Item
from softrl_jax.objectives.checklist import FAILED, NO, YES, Reduction
from softrl_jax.verifiers.interface import Case, from_votes
from softrl_jax.verifiers.item_verdicts import item_verdicts
from softrl_jax.verifiers.kinds import MAX_KINDS, Kinds


def test_kinds_stay_few_and_only_a_criterion_that_recurs_is_its_own():
    checklists = [[Item("Is polite."), Item(f"Names {n}."), Item("x", kind=f"tag {n}")] for n in range(500)]
    kinds = Kinds(checklists)
    names = {kinds.of(item) for items in checklists for item in items}
    assert len(names) == MAX_KINDS + 2 and {"Is polite.", "other"} <= names
    assert kinds.of(Item("Names 3.")) == kinds.of(Item("x", kind="unseen")) == "other"


def test_long_criteria_get_short_names_that_differ():
    items = [Item("word\n" * 100 + ending) for ending in "ab"]
    names = set(map(Kinds([items]).of, items))
    assert len(names) == 2 and all(len(name) < 90 and "\n" not in name for name in names)


def test_the_words_are_those_of_a_vote_for_the_verdict():
    cases = [Case("p", "r", (Item("a"), Item("b"))), Case("p", "s", (Item("a", -1),))]
    texts = [["no", "yes", "aye"], [None] * 3, ["yes", "no", "nay"]]
    verdicts = from_votes(cases, [[NO, YES, YES], [FAILED] * 3, [YES, NO, NO]], None, texts)
    found = [x for of_case in item_verdicts(cases, verdicts, Reduction()) for x in of_case]
    assert [(x.met, x.passed, x.judge_text) for x in found] == [(True, True, "yes"), (None,) * 3, (False, True, "no")]
