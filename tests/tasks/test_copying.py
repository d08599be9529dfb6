import pytest

from softrl_jax.tasks.copying import copied_share

PROMPT = "Write a poem about the sea. Use no commas, and end with a question."


@pytest.mark.parametrize(
    ("prompt", "response", "share"),
    [
        (PROMPT, PROMPT, 1),
        (PROMPT, "**WRITE** a  poem\nabout the sea!", 1),
        (PROMPT, "Sure: write a poem about the sea. Waves fall softly", 6 / 10),
        (PROMPT, "write a poem about " * 50, 1),
        (PROMPT, "A poem about waves, which end with a sigh.", 0),
        (PROMPT, "the sea", 0),
        ("Describe rain.", "Describe rain. It falls.", 2 / 4),
        ("请写一首关于大海的诗。", "关于大海：浪很高啊", 4 / 8),
        (PROMPT, " ... ", 0),
        ("", "Anything at all here.", 0),
    ],
)
def test_the_share_by_hand(prompt, response, share):
    assert copied_share(prompt, response) == pytest.approx(share)
