"""Turning what a user calls data into `[N, T]` token ids."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from .rows import PIECE_CHARACTERS, find_column, open_rows, unclear_column, with_plain_newlines

_TEXT_COLUMNS = ("text", "messages", "content")
# Segments are drawn from a pool this many times their size, at the start of the data: all of WikiText-2 by default.
_POOL_FACTOR = 64


def load_samples(
    model: Any, data: Any, tokenizer: Any, num_samples: int, seq_len: int, seed: int, sets: int = 1
) -> tuple[Tensor, str]:
    """The token ids, and a few words that say where they came from.

    Text gives `sets` times `num_samples` segments. The first set is the same however many follow.
    """
    if _holds_token_ids(data):
        token_ids, source = _as_token_ids(data), "token ids"
    else:
        if not all(type(size) is int and size > 0 for size in (num_samples, seq_len)):
            raise ValueError(f"num_samples and seq_len must be positive whole numbers, not {num_samples}, {seq_len}.")
        rows, source = open_rows(data)
        pool = _tokenize(rows, tokenizer or saved_tokenizer(model), _POOL_FACTOR * num_samples * seq_len)
        token_ids = _draw_segments(pool, num_samples, seq_len, seed, sets)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    if token_ids.min() < 0 or token_ids.max() >= vocabulary:
        raise ValueError(f"The token ids must be from 0 to {vocabulary - 1}. Use the model's own tokenizer.")
    return token_ids, source


def _holds_token_ids(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return len(data) > 0 and isinstance(data[0], int | list | tuple | Tensor | np.ndarray)
    return isinstance(data, Tensor | np.ndarray)


def _as_token_ids(data: Any) -> Tensor:
    mend = "Token ids must be integers of shape [N, T], in rows of one length and without padding"
    try:
        token_ids = data if isinstance(data, Tensor) else torch.as_tensor(np.array(data))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{mend}.") from error
    if token_ids.numel() == 0:
        raise ValueError("The token ids are empty. Pass at least one row of tokens.")
    if token_ids.ndim != 2 or token_ids.is_floating_point() or token_ids.dtype == torch.bool:
        raise ValueError(f"{mend}, not {token_ids.dtype} of shape {list(token_ids.shape)}.")
    if token_ids.shape[1] < 2:
        raise ValueError("The rows of token ids are too short. Pass at least 2 tokens a row, and better thousands.")
    return token_ids.to("cpu", torch.int64)


def saved_tokenizer(model: Any) -> Any:
    mend = "Text needs a tokenizer, and none was found with the model. Pass tokenizer=..., or token ids as data."
    if not model.name_or_path:
        raise ValueError(mend)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError) as error:
        raise ValueError(mend) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # For a folder with no tokenizer, transformers builds a blank.
        raise ValueError(mend)
    return tokenizer


def _text_column(row: Mapping[str, Any]) -> str:
    if (column := find_column(row, _TEXT_COLUMNS)) is not None:
        return column
    # In a CSV file, numbers are strings too.
    candidates = [name for name, cell in row.items() if isinstance(cell, str) and any(map(str.isalpha, cell))]
    # A name that is not one word is a title, a line of data, or several names joined by semicolons.
    if len(candidates) != 1 or not candidates[0].isidentifier():
        raise unclear_column(row, "text")
    return candidates[0]


def _texts(rows: Iterable[Any], tokenizer: Any) -> Iterator[str]:
    column = ""
    for row in rows:
        if isinstance(row, Mapping):
            if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in row.values()):
                continue
            column = column if column and column in row else _text_column(row)
            row = row[column]
            if column.strip().lower() == "messages" and row:
                row = tokenizer.apply_chat_template(_chat(row), tokenize=False)
        if row is not None and not isinstance(row, str):
            raise TypeError(f"The data must hold text, not {type(row).__name__}.")
        yield with_plain_newlines(row or "")


def _chat(messages: Any) -> list[Any]:
    mend = (
        "Each cell of 'messages' must be a list of turns, each with a 'role' and 'content'. In a CSV, write it as JSON."
    )
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
    except ValueError as error:
        raise ValueError(mend) from error
    if not isinstance(messages, list) or not all(isinstance(turn, Mapping) and "role" in turn for turn in messages):
        raise ValueError(mend)
    return messages


def _tokenize(rows: Iterable[Any], tokenizer: Any, enough: int) -> list[int]:
    """The rows' tokens, end to end, with each row on lines of its own. Stops reading once it has enough."""
    tokens: list[int] = []
    piece = ""
    for text in _texts(rows, tokenizer):
        if text.strip():
            piece += text if text.endswith("\n") else text + "\n"
        if len(piece) >= PIECE_CHARACTERS:
            tokens += tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            piece = ""
            if len(tokens) >= enough:
                break
    return tokens + tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]


def _draw_segments(pool: list[int], num_samples: int, seq_len: int, seed: int, sets: int) -> Tensor:
    if not pool:
        raise ValueError("The text is empty. Pass data that holds text.")
    available, wanted = len(pool) // seq_len, sets * num_samples
    if available < wanted:
        smaller = f"num_samples={available // sets}" if available >= sets else "a smaller seq_len and num_samples"
        purpose = ", half of them to calibrate the plans compared," if sets == 2 else ""
        raise ValueError(
            f"The text is too short: it has {len(pool):,} tokens, and {wanted} segments of {seq_len:,}{purpose} need "
            f"{wanted * seq_len:,}. Pass more text, or {smaller}."
        )
    segments = torch.tensor(pool[: available * seq_len], device="cpu").view(available, seq_len)
    return segments[np.random.default_rng(seed).permutation(available)[:wanted]]
