"""Prompts, as text or as chat messages."""

import contextlib
import re
from collections.abc import Sequence

from softrl_jax.data.examples import Example, Prompt
from softrl_jax.data.messages import Message, messages_in, messages_of, tools_of
from softrl_jax.data.rows import Row, is_identifier
from softrl_jax.data.stored import Examples
from softrl_jax.data.tables import Source, stream_rows
from softrl_jax.errors import UserError

# Where several hold the same prompt, the first is read.
PROMPT_COLUMNS = ("prompt", "messages", "problem", "question", "instruction", "conversations", "conversation")
MAX_PROMPT_CHARACTERS = 2_000_000
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_CONTEXT_COLUMNS = frozenset({"system", "system_prompt", "history", "tools", *_MEDIA_COLUMNS})
_NO_INPUT = re.compile(r"\s*(?:<no ?input>\s*)?", re.IGNORECASE)  # Alpaca's writer sometimes left this for none.
_OPENS_AN_ORDER = re.compile(r"\s*(?:you|be|answer|reply|respond|act)\b", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_MEDIA_PLACEHOLDER = re.compile(r"<(image|audio|video)>")


def read_prompts(source: Source, other_columns: Sequence[str] = ()) -> Examples:
    """From a file or a data set's name; from a pandas table or a Dataset; or from texts, lists of messages or dicts."""
    with contextlib.closing(stream_rows(source, (*PROMPT_COLUMNS, *other_columns))) as rows:
        return Examples.of(map(example_of, rows))


def example_of(row: Row) -> Example:
    column = _prompt_column(row)
    example = Example(_prompt_in(row, column), row)
    if _is_blank(example.prompt):
        raise UserError(f"{row.where}: the prompt is empty")
    if not _CONTEXT_COLUMNS.isdisjoint(row.cells):
        example = _with_context(example, column)
    text = example.text
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"{row.where}: the prompt is too long: the limit is {MAX_PROMPT_CHARACTERS:,} characters")
    if not text.isascii() and (half := _SURROGATE.search(text)):  # No tokenizer takes one.
        raise UserError(f"{row.where}: the prompt holds half of a character, {half[0]!a}; remove it")
    return example


def _is_blank(prompt: Prompt) -> bool:
    if isinstance(prompt, str):
        return not prompt.strip()
    return not any(message["content"].strip() for message in prompt)


def _prompt_column(row: Row) -> str:
    """The column that holds the prompt. Any other that could must add nothing to it."""
    columns = row.filled(*PROMPT_COLUMNS)
    if not columns:
        row.require(*PROMPT_COLUMNS)
        return "instruction" if "instruction" in row.cells else "prompt"  # An `input` may be all that there is.
    if len(columns) == 1:
        return columns[0]
    first, *others = [column for column in columns if _could_be_prompt(row, column)] or columns[:1]
    for other in others:
        if not _agree(row, first, other):
            raise UserError(
                f"{row.where}: the columns '{first}' and '{other}' could each be the prompt, and they differ; "
                "join them in one column, or rename the one that is not"
            )
    return first


def _could_be_prompt(row: Row, column: str) -> bool:
    if column == "prompt" or _conversation_in(row, column):
        return True
    value = row.require(column)
    is_text = isinstance(value, str) and value.strip() not in ("", "[]") and not is_identifier(value)
    return is_text and not column.startswith("conversation")  # As text, that is a title or a topic.


def _conversation_in(row: Row, column: str) -> list[Message]:
    """A whole conversation, answer and all. Empty where the cell holds none."""
    entries = row.structured(column) if column in _CONVERSATION_COLUMNS else None
    return messages_of(entries, row.where) if entries and isinstance(entries, list | dict) else []


def _agree(row: Row, first: str, other: str) -> bool:
    prompt = _prompt_in(row, first)
    if conversation := _conversation_in(row, other):
        # As in UltraFeedback and No Robots, which have the prompt alone and again in a whole conversation.
        ours = _words(prompt)
        theirs = _words(conversation)
        return any(mine in their or their in mine for mine in ours for their in theirs if their)
    if not isinstance(prompt, str):
        return True  # Someone built these messages for a model, from the text column.
    return _words(row.text(other))[0] in " ".join(prompt.split())  # A template around the question.


def _words(prompt: Prompt) -> list[str]:
    """What a model is asked, message by message, with plain spacing."""
    if isinstance(prompt, str):
        return [" ".join(prompt.split())]
    return [" ".join(message["content"].split()) for message in prompt if message["role"] != "assistant"]


def _prompt_in(row: Row, column: str) -> Prompt:
    if not row.find(column):
        return _with_input("", row) if column == "instruction" else ""
    if conversation := _conversation_in(row, column):
        return _without_answer(conversation)
    value = row.structured(column) if column in _CONVERSATION_COLUMNS else row.require(column)
    if isinstance(value, str):
        value = messages_in(value, row.where) or value
    if isinstance(value, list):
        messages = messages_of(value, row.where)
        if "tool_calls" in messages[-1]:
            raise UserError(f"{row.where}: the prompt ends with a tool call; add its result, or take the call out")
        return messages
    text = value if isinstance(value, str) else row.text(column)
    return _with_input(text, row) if column == "instruction" else text


def _without_answer(conversation: list[Message]) -> list[Message]:
    end = len(conversation)
    while end > 1 and conversation[end - 1]["role"] == "assistant":
        end -= 1
    return conversation[:end]


def _with_input(instruction: str, row: Row) -> str:
    """Alpaca and InFoBench keep what an instruction is about in `input`, and Dolly in `context`."""
    parts = [instruction] if instruction else []
    for column in row.filled("input", "context"):
        text = row.text(column)
        if not _NO_INPUT.fullmatch(text):
            parts.append(text)
    return "\n\n".join(parts)


def _with_context(example: Example, column: str) -> Example:
    """With the row's system prompt, Alpaca's earlier turns, and its tools."""
    row = example.row
    prompt = example.prompt
    if row.find(*_MEDIA_COLUMNS) and (placeholder := _MEDIA_PLACEHOLDER.search(example.text)):
        raise UserError(f"{row.where}: the prompt refers to its {placeholder[1]}, and only text is supported")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    earlier = _history(row) if column == "instruction" else []
    system = _system_prompt(row)
    if system and messages[0]["role"] not in ("system", "developer") and system.strip() not in example.text:
        earlier = [{"role": "system", "content": system}, *earlier]
    return example._replace(prompt=[*earlier, *messages] if earlier else prompt, tools=tools_of(row))


def _system_prompt(row: Row) -> str:
    column = row.find("system_prompt", "system")
    if column is None or not isinstance(text := row.require(column), str) or not text.strip():
        return ""
    # Tables of results use `system` for a name, such as "GPT-4 Turbo".
    is_name = text.isascii() and len(text.split()) < 4 and not text.rstrip().endswith((".", "!", "?"))
    if column == "system" and is_name and not _OPENS_AN_ORDER.match(text):
        return ""
    return text


def _history(row: Row) -> list[Message]:
    turns = row.structured("history") if row.find("history") else []
    if not isinstance(turns, list) or not turns:
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    return messages_of(turns, f"{row.where}, 'history'")
