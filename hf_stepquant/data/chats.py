"""Conversations, in the layouts that datasets have them, as text."""

import json
from collections.abc import Mapping
from typing import Any

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_MEND = "must be a list of turns, each with 'role' and 'content', or 'from' and 'value'. In a CSV, write it as JSON."


def turns_of(cell: Any, column: str) -> list[Mapping[str, Any]]:
    """Turns with a `role` and `content`."""

    def turn(given: Any) -> Mapping[str, Any]:
        if isinstance(given, Mapping) and "role" in given:
            return given
        if isinstance(given, Mapping) and isinstance(given.get("from"), str) and "value" in given:
            return {"role": _ROLES.get(given["from"], given["from"]), "content": given["value"]}
        raise ValueError(f"Each cell of {column!r} {_MEND}")

    try:
        cell = json.loads(cell) if isinstance(cell, str) else cell
    except ValueError as error:
        raise ValueError(f"Each cell of {column!r} {_MEND}") from error
    return list(map(turn, cell if isinstance(cell, list) else [None]))


def chat_text(turns: list[Mapping[str, Any]], tokenizer: Any) -> str:
    """A model with no chat template reads the turns as plain lines."""
    if turns and tokenizer.chat_template:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    contents = (turn.get("content") for turn in turns)
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    return "\n".join(filter(None, (part.get("text") if isinstance(part, Mapping) else part for part in parts)))
