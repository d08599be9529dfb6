import random
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from softrl_jax import UserError
from softrl_jax.data.prompts import read_prompts
from softrl_jax.policy import generation, prompt_lengths
from softrl_jax.policy.chat import Chat
from tests.data.support import assistant, system, user

LIMIT = 150
WORDS = ["the", "cat", "sat", "on", "a", "mat,", "12345", '"hi"', "\n", " ", "日本語", "\ufdfa", "é", "/think", "<s>"]
MORE = "a long default instruction " * 3


def template(content="m.content", start=""):
    return start + "{% for m in messages %}<s>{{ m.role }}\n{{ " + content + " }}</s>{% endfor %}<s>assistant\n"


TEMPLATES = {
    "plain": template(),
    "repeats": template("m.content ~ ' ' ~ m.content"),
    "escapes": template("m.content | tojson(ensure_ascii=true)"),
    "replaces": template("m.content.replace('cat', '" + MORE + "')"),
    "switch": template(start="{% set word = '/think' %}{% if word in messages[0].content %}" + MORE + "{% endif %}"),
    "default": template("m.content or '" + MORE + "'"),
    "tools": template(start="{{ tools | tojson }}"),
}


def byte_level(normalizer=None):
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(["the cat sat on a mat user system"], trainer)
    return backend


def byte_fallback(*pieces):
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


TOKENIZERS = {
    "bytes": byte_level,
    "NFKC": lambda: byte_level(normalizers.NFKC()),
    "expands": lambda: byte_level(normalizers.Replace("sat", "x" * 20)),
    "fallback": lambda: byte_fallback("▁", "a", "t"),
    "fallback for spaces too": byte_fallback,
}


@pytest.fixture(autouse=True)
def bounds_from_the_start(monkeypatch):
    monkeypatch.setattr(prompt_lengths, "_ENCODED_FIRST", 0)
    monkeypatch.setattr(prompt_lengths, "_PROBED_AFTER", 1)


def chat_of(source, backend=None, added=()):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend or byte_level(), chat_template=source)
    tokenizer.add_tokens(["<s>", "</s>"], special_tokens=True)
    rows = len(tokenizer)
    tokenizer.add_tokens(list(added))
    return Chat(tokenizer, (), vocab_size=rows)


def varied_examples(with_tools):
    rng = random.Random(0)

    def text():
        return " ".join(["so", *rng.choices(rng.sample(WORDS, 3), k=rng.randrange(40))])

    layouts = (text, lambda: [system(""), user(text())], lambda: [user(text()), assistant("a"), user(text())])
    tools = [None, [{"name": "f"}], [{"name": "g" * 40}]] if with_tools else [None]
    return read_prompts([{"prompt": rng.choice(layouts)(), "tools": rng.choice(tools)} for _ in range(300)])


@pytest.mark.parametrize(
    ("source", "tokenizer"), [*((name, "bytes") for name in TEMPLATES), *(("plain", name) for name in TOKENIZERS)][1:]
)
def test_no_length_is_too_low_and_those_above_the_limit_are_exact(source, tokenizer):
    chat, examples = chat_of(TEMPLATES[source], TOKENIZERS[tokenizer]()), varied_examples(source == "tools")
    exact = list(map(len, chat.encode_examples(list(examples))))
    found = dict(prompt_lengths.lengths_within(chat, examples, LIMIT))
    assert min(exact) < LIMIT < max(exact)
    assert all(found[n] == tokens if tokens > LIMIT else tokens <= found[n] <= LIMIT for n, tokens in enumerate(exact))


@pytest.mark.parametrize("words", [10, 80])  # The second has more bytes than the limit, and fewer tokens.
def test_prompts_that_plainly_fit_are_not_encoded(monkeypatch, words):
    chat, encoded, encode = chat_of(TEMPLATES["plain"]), [], Chat.encode_examples
    examples = read_prompts([f"{number}" + " cat" * words for number in range(500)])
    monkeypatch.setattr(Chat, "encode_examples", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    assert len(list(prompt_lengths.lengths_within(chat, examples, LIMIT))) == 500 and len(encoded) < 20


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a <new> b", "row 51: the token '<new>' has no embedding"),
        ("a secret", "row 51: .* refuses the conversation: no"),
        ([system("a"), user("b")], "row 51: .* refuses the conversation: no"),
        ("a \ud800", "row 51: the prompt holds half of a character"),
    ],
)
def test_what_could_not_be_encoded_is_refused_among_many(prompt, message):
    test = "{% if 'secret' in messages[0].content or messages[0].role == 'system' %}"
    chat = chat_of(template(start=test + "{{ raise_exception('no') }}{% endif %}"), added=["<new>"])
    with pytest.raises(UserError, match=message):
        list(prompt_lengths.lengths_within(chat, read_prompts([*["the cat"] * 50, prompt]), LIMIT))


def test_a_long_prompt_is_refused_or_skipped_and_the_rest_are_encoded_when_read():
    lm = SimpleNamespace(chat=chat_of(TEMPLATES["plain"]))
    examples = read_prompts([*["the cat"] * 50, "cat " * 200, "the mat"])
    with pytest.raises(UserError, match="row 51: the prompt is too long.* leave 150. data.skip_long skips all 1 such"):
        generation.within_limit(lm, examples, LIMIT, skip_long=False)
    kept = generation.within_limit(lm, examples, LIMIT, skip_long=True)
    (ids,) = lm.chat.encode(["the mat"])
    assert len(kept) == 51
    encoded = generation.encoded_when_read(lm, kept, LIMIT)
    assert encoded[50].ids == list(encoded[50:])[0].ids == ids
    with pytest.raises(UserError, match="row 51: the prompt is too long"):
        generation.encoded_when_read(lm, examples, LIMIT)[50]
