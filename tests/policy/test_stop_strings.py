"""Where stop strings end a reply, for each kind of tokenizer."""

import numpy as np
import pytest
import tokenizers
import transformers

from softrl_jax import UserError
from softrl_jax.policy.chat import Chat
from tests.support import byte_tokenizer


def pieces_tokenizer():
    """As Llama 2's: spaces belong to words, and any other character is spelt in bytes."""
    pieces = ["<eos>", "▁", "▁a", "▁Q", ":", "▁</", "answer", ">.", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 0, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@pytest.mark.parametrize(
    ("tokenizer", "stops", "text", "kept"),
    [
        (byte_tokenizer, ["</answer>"], "1</answer></answer>", "1</answer>"),
        (byte_tokenizer, ["abcd", "bc"], "abcd", "abc"),
        (byte_tokenizer, ["。"], "你好。再见", "你好。"),
        (byte_tokenizer, ["</answer>"], "1</answer", None),
        (pieces_tokenizer, ["</answer>"], "a </answer>. a", "a </answer>."),
        (pieces_tokenizer, [" Q:"], "Q: a", "Q:"),
        (pieces_tokenizer, ["\n"], "a\n😀😀", "a\n"),
        (pieces_tokenizer, ["😀"], "a\n😀😀", "a\n😀"),
    ],
)
def test_the_place_does_not_depend_on_how_much_has_been_sampled(tokenizer, stops, text, kept):
    chat = Chat(tokenizer(), (), stop_strings=stops)
    ids = chat.encode([text])[0]
    length = len(chat.encode([kept])[0]) if kept else len(ids) + 1
    expected = [None if count < length else length for count in range(len(ids) + 1)]
    assert [chat.stop_length(ids[:count]) for count in range(len(ids) + 1)] == expected


def test_a_reply_ends_with_its_stop_string_and_counts_as_finished():
    chat = Chat(byte_tokenizer(special=["<call>"]), (256,), stop_strings=["!!", "<call>"])
    rows = np.array(chat.encode(["a!!bc", "ab!c!", "a<call>bcd", "abcd<eos>"]))
    rows[1, 3] = 999  # A spare row of the embedding has no text, so the two marks meet.
    rows[0, 3:] = rows[2, 2:] = -1  # As the sampler ends them.
    replies = chat.replies([0], rows)
    assert [(x.text, len(x.ids), x.finished) for x in replies] == [
        *(("a!!", 3, True), ("ab!!", 5, True), ("a", 2, True), ("abcd", 5, True))
    ]
    assert not chat.replies([0], rows[:1, :2])[0].finished


def test_a_prompt_that_a_template_has_rendered_gets_neither_the_template_nor_bos_again():
    template = "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<eos>{% endfor %}<turn>assistant\n"
    tokenizer = byte_tokenizer(template, special=["<s>", "<turn>"])
    processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.backend_tokenizer.post_processor = processor
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    with pytest.raises(UserError, match="prompt 2: .*set chat to False"):
        Chat(tokenizer, (256,)).encode([f"What is {rendered}?", rendered + "<think>"])
    assert Chat(tokenizer, (256,), wrap_text=False).encode([rendered]) == Chat(tokenizer, (256,)).encode(["hi"])
