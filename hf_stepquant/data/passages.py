"""Short passages for a plan's check to decode."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROMPT, DECODED = 64, 192  # a passage's tokens
LENGTH, MOST_PASSAGES = PROMPT + DECODED, 4
_CHAT_PROMPTS = 1024  # the most tokens of a chat's prompts together
LONGEST = _CHAT_PROMPTS + DECODED


class Passage(NamedTuple):
    """`ends` says where in `[T]` token ids the first prompt ends, then the tokens decoded after it, and so on."""

    kind: str
    token_ids: Tensor
    ends: tuple[int, ...]


def passages_of(kind: str, rows: Tensor, decoded: int = DECODED) -> list[Passage]:
    """The last tokens of a few of the rows. At least the first quarter of each passage is its prompt."""
    rows = rows[:: max(len(rows) // MOST_PASSAGES, 1)][:MOST_PASSAGES, -LENGTH:]
    length = rows.shape[1]
    return [Passage(kind, row, (length - min(decoded, 3 * length // 4), length)) for row in rows]


def chat_passage(exchanges: Iterable[tuple[str, str]], tokenizer: Any) -> Passage:
    """A chat's first replies, each after its prompt. A first prompt that is too long loses its start."""
    parts: list[list[int]] = []
    for exchange in exchanges:
        prompt, reply = tokenizer(list(exchange), add_special_tokens=False, verbose=False)["input_ids"]
        prompt_room, reply_room = _CHAT_PROMPTS - sum(map(len, parts[::2])), DECODED - sum(map(len, parts[1::2]))
        if not (prompt and reply and reply_room) or (parts and len(prompt) > prompt_room):
            break
        parts += [prompt[-prompt_room:], reply[:reply_room]]
    token_ids = torch.tensor([token for part in parts for token in part], dtype=torch.long, device="cpu")
    return Passage("held-back chats", token_ids, tuple(accumulate(map(len, parts))))
