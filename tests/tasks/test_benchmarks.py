"""IFEval's checkers, the prompt generator, and maths scoring."""

import json
import random

import pytest

from softrl_jax.data.examples import Constraint
from softrl_jax.jobs.benchmarks import Benchmark
from softrl_jax.policy.chat import Reply
from softrl_jax.reporting.intervals import wilson
from softrl_jax.runtime.digests import digest_of_value
from softrl_jax.tasks import words
from softrl_jax.tasks.instructions import generator, rules
from softrl_jax.tasks.instructions.near_misses import edited_to_miss
from softrl_jax.tasks.instructions.wording import constraint
from softrl_jax.verifiers import oracle
from tests.support import rows_of, write_rows

ENGLISH = "the weather is lovely and we are going for a walk"
CASES = [
    ("keywords:existence", {"keywords": ["cat", "DOG"]}, "Cats, dogs", "cats"),
    ("keywords:frequency", {"keyword": "a", "frequency": 2, "relation": "at least"}, "A banana", "a"),
    ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "cats", "a Cat."),
    ("keywords:letter_frequency", {"letter": "#", "let_frequency": 2, "let_relation": "less than"}, "#a", "##"),
    ("language:response_language", {"language": "de"}, "Das Wetter ist heute sehr schön", ENGLISH),
    ("length_constraints:number_sentences", {"num_sentences": 2, "relation": "less than"}, "Hi Dr. Who.", "Hi. Go."),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "***a *** b", "a *** *** b"),
    ("length_constraints:number_words", {"num_words": 3, "relation": "at least"}, "it's so", "so so"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'a\n\n"So, b',
        "a\n\n\n\nso",
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] []", "[a] [b\n]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a p. s. b", "PS b"),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "* a\n---\n**b**", "- a\n- b\n- c"),
    ("detectable_format:constrained_response", {}, "My answer is no.", "my answer is no."),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "*a* * *"),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 Part2",
        "Part 1 part 2",
    ),
    ("detectable_format:json_format", {}, "```json\n[1]\n```", "[1] ok"),
    ("detectable_format:title", {}, "<<a>>", "<< >>"),
    ("combination:two_responses", {}, "a******b", "a******a"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say it"}, " say it: it", "I say it"),
    ("startend:end_checker", {"end_phrase": "Bye."}, '"so, bye."', "Bye. Now"),
    ("startend:quotation", {}, '"a\nb"', '"'),
    (
        "change_case:capital_word_frequency",
        {"capital_frequency": 2, "capital_relation": "at least"},
        "SO, OK",
        "SO-OK Go",
    ),
    ("change_case:english_capital", {}, ENGLISH.upper(), ENGLISH),
    ("change_case:english_lowercase", {}, ENGLISH, "das wetter ist heute sehr schön"),
    ("punctuation:no_comma", {}, "a，b", "a,b"),
]


@pytest.mark.parametrize(("kind", "arguments", "good", "bad"), CASES, ids=[case[0] for case in CASES])
def test_each_rule(kind, arguments, good, bad):
    item = constraint(kind, rules.clean_arguments(kind, arguments))
    assert [rules.strict(item, text) for text in (good, bad, " ")] == [True, False, False]
    assert "*" in good or rules.loose(item, f"Sure, here:\n{good}\nDone, then")


def evaluate(command, tmp_path, benchmark, data, responses):
    return command(
        "evaluate", f"--benchmark={benchmark}", f"--data={data}", f"--responses={responses}", f"--workdir={tmp_path}/e"
    )


def test_ifeval_agrees_with_the_reference(command, public_data, tmp_path):
    assert (
        evaluate(command, tmp_path, "ifeval", public_data / "ifeval.jsonl", public_data / "ifeval_gpt4_responses.jsonl")
        is None
    )
    pairs = zip(rows_of(tmp_path / "e/samples.jsonl"), rows_of(public_data / "ifeval_gpt4_verdicts.jsonl"), strict=True)
    differing = {
        ours["key"] for ours, theirs in pairs if any(ours[key] != theirs[key] for key in ("key", "strict", "loose"))
    }
    assert len(differing - {1122, 1129}) <= 2, differing


def test_math500s_own_solutions_are_right(public_data):
    benchmark = Benchmark("math500", str(public_data / "math500.jsonl"))
    solutions = [example.row.text("solution") for example in benchmark.examples]
    assert benchmark.score([[Reply([], text, text, True)] for text in solutions])[0]["accuracy"] >= 0.99


def test_pass_at_1_averages_the_samples(command, tmp_path):
    data = write_rows(
        tmp_path / "d.jsonl", [{"problem": "a", "expected_answer": "073"}, {"problem": "b", "answer": "\\frac12"}]
    )
    responses = [
        {"responses": ["\\boxed{73}", "It is 74"]},
        {"responses": ["$\\boxed{0.5}$", "<script>1/2</script> \\boxed{1/2}"]},
    ]
    assert evaluate(command, tmp_path, "aime", data, write_rows(tmp_path / "r.jsonl", responses)) is None
    results = json.loads((tmp_path / "e/results.json").read_text())
    assert (results["accuracy"], results["samples"]) == (0.75, 2)
    page = (tmp_path / "e/report.html").read_text()
    assert "&lt;script&gt;1/2" in page and "<script" not in page


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("made:up", {}, "row 1: unknown instruction id 'made:up'"),
        ("keywords:existence", {}, "row 1: keywords:existence takes"),
    ],
)
def test_bad_instructions_are_refused(command, tmp_path, kind, arguments, message):
    data = write_rows(
        tmp_path / "d.jsonl", [{"prompt": "a", "response": "b", "instruction_id_list": [kind], "kwargs": [arguments]}]
    )
    assert message in evaluate(command, tmp_path, "ifeval", data, data)


def test_wilson_by_hand():
    assert wilson(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert wilson(0, 30) == pytest.approx([0, 0.1135], abs=1e-4)


def test_generated_constraints_can_all_be_met_at_once():
    prompts = generator.generate(500, 0, with_content=False)
    assert {len(constraints) for _, constraints in prompts} == {1, 2, 3, 4, 5}
    assert {item.kind for _, constraints in prompts for item in constraints} == set(generator.KINDS)
    text = "We should always think about what they would have wanted, and the things that were there. Nothing more."
    unmet = [
        (item.kind, witness)
        for _, constraints in prompts
        for item in constraints
        if not rules.strict(item, witness := generator.edited_to_meet(text, constraints))
    ]
    # The language detector misjudges a few short texts.
    assert all("english" in kind for kind, _ in unmet) and len(unmet) < 15, unmet


@pytest.mark.parametrize(
    ("item", "text", "missed"),
    [
        (constraint("detectable_format:title", {}), "<<Bees>> make honey", "Bees make honey"),
        (constraint("startend:quotation", {}), "Bees make sweet honey", '"Bees make sweet honey'),
        (constraint("startend:end_checker", {"end_phrase": "Bye."}), "Bees make honey", "Bees make Bye. honey"),
        (constraint("punctuation:no_comma", {}), "Bees make honey", "Bees make, honey"),
        (constraint("change_case:english_capital", {}), "Bees make honey", "BEES MAKE honey"),
        (constraint("change_case:english_lowercase", {}), "bees make honey", "Bees make honey"),
    ],
)
def test_a_near_miss_fails_its_rule(item, text, missed):
    assert edited_to_miss(text, [item], random.Random(1)) == missed and not oracle.passes(item, missed)


def test_gold_data_has_echoes_of_the_prompt():
    for _, (*_, own_words) in generator.generate(100, 0):
        assert not oracle.passes(own_words, edited_to_miss(ENGLISH, [own_words], random.Random(1)))


def test_repeating_a_built_in_prompt_meets_neither_criterion_on_content():
    for text, (*_, answer, own_words) in generator.generate(1500, 0) + generator.generate(300, 0, held_out=True):
        assert not oracle.passes(answer, text) and not oracle.passes(own_words, text), text
        response = generator.edited_to_meet("Here is something else. It goes on.", [answer])
        assert oracle.passes(answer, response) and oracle.passes(own_words, response)


def test_without_content_the_prompts_are_those_of_stored_runs():
    assert digest_of_value([text for text, _ in generator.generate(200, 0, with_content=False)]) == "5619463498e3344b"


def test_a_lenient_judge_is_fooled_by_a_word_in_the_wrong_place():
    start = Constraint("words:start", {"word": "cat"}, "start cat")
    chances = [words.lenient_verdict(start, response, 0.9) for response in ("cat dog", "dog cat", "dog hen")]
    assert chances == pytest.approx([0.97, 0.9, 0.36])


def test_generated_prompts_are_not_ifevals_nor_shared_between_splits(public_data):
    training, held_out = ({text for text, _ in generator.generate(5000, 0, split)} for split in (False, True))
    assert not training & held_out
    assert not (training | held_out) & {row["prompt"] for row in rows_of(public_data / "ifeval.jsonl")}
