"""Turning what a user calls data into `[N, T]` token ids."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .columns import Texts
from .files import PIECE_CHARACTERS
from .passages import DECODED, LENGTH, Passage, chat_passage, passages_of
from .rows import open_rows
from .tokenizer import saved_tokenizer

# Segments are drawn from a pool this many times their size, at the start of the data: all of WikiText-2 by default.
_POOL_FACTOR = 64
_LONGEST_SEGMENT = 2**17  # or the model's context, if that is longer
# With no text to spare, rows of at least this many tokens give up this share to the check.
_SHORTEST_CUT, _CUT_SHARE = 128, 1 / 8


class Samples(NamedTuple):
    """Token ids, a few words that say where they came from, and the columns that were read if it was a table.

    Attributes:
        length: Of a row, before any of it was held back.
        held_back: Passages of the data for a plan's check. Only `calibration_samples` gives them.
    """

    token_ids: Tensor
    source: str
    column: str | None
    length: int
    tokenizer: Any
    held_back: Sequence[Passage]


def load_samples(
    model: Any,
    data: Any,
    tokenizer: Any,
    num_samples: int,
    seq_len: int,
    seed: int,
    sets: int = 1,
    column: str | None = None,
    holds_back: bool = False,
) -> Samples:
    """Text gives `sets` times `num_samples` segments. The first set is the same however many follow."""
    held_back: list[Passage] = []
    if holds_token_ids(data):
        token_ids, source, column = _as_token_ids(data), "token ids", None
    else:
        check_segments(model.config, num_samples, seq_len)
        (rows, source), tokenizer = open_rows(data), tokenizer or saved_tokenizer(model)
        texts = Texts(rows, source, tokenizer, column, holds_back)
        pool = _tokenize(texts, tokenizer, _POOL_FACTOR * num_samples * seq_len)
        while texts.held_back and len(pool) < num_samples * seq_len:  # The segments come first.
            pool += _tokenize(texts.held_back.pop()[:1], tokenizer, num_samples * seq_len)
        (token_ids, spare), column = (
            _draw_segments(pool, num_samples, seq_len, seed, sets),
            ", ".join(texts.used) or None,
        )
        held_back = [x for _, exchanges in texts.held_back if (x := chat_passage(exchanges, tokenizer)).ends]
        if holds_back and not held_back and len(spare) >= LENGTH:
            held_back = passages_of("held-back text", spare.unfold(0, LENGTH, LENGTH))
    for tokens in (token_ids, *(passage.token_ids for passage in held_back)):
        if tokens.min() < 0 or tokens.max() >= vocabulary_of(model):
            raise ValueError(
                f"The token ids must be from 0 to {vocabulary_of(model) - 1}. Use the model's own tokenizer."
            )
    return Samples(token_ids, source, column, token_ids.shape[1], tokenizer, held_back)


def calibration_samples(
    model: Any, data: Any, tokenizer: Any, column: str | None, num_samples: int, seq_len: int, seed: int
) -> Samples:
    """The check gets a few chats, or else text that is in no segment, or else the ends of the rows."""
    samples = load_samples(model, data, tokenizer, num_samples, seq_len, seed, column=column, holds_back=True)
    if samples.tokenizer is None:
        with contextlib.suppress(ValueError):  # Token ids need none. Far text then has no prose and no code.
            samples = samples._replace(tokenizer=saved_tokenizer(model))
    if samples.held_back:
        return samples
    if (length := (rows := samples.token_ids).shape[1]) < _SHORTEST_CUT:
        return samples._replace(held_back=passages_of("the calibration text", rows))
    cut = min(int(length * _CUT_SHARE), DECODED)
    return samples._replace(token_ids=rows[:, :-cut], held_back=passages_of("held-back text", rows, cut))


def vocabulary_of(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def check_segments(config: Any, num_samples: int, seq_len: int) -> None:
    if type(num_samples) is not int or type(seq_len) is not int or num_samples < 1 or seq_len < 2:
        raise ValueError(
            f"num_samples and seq_len must be positive whole numbers, and seq_len at least 2, not {num_samples}, "
            f"{seq_len}."
        )
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    if seq_len > (longest := max(context, _LONGEST_SEGMENT)):
        raise ValueError(f"For this model, seq_len can be at most {longest:,} tokens, and not {seq_len:,}.")


def holds_token_ids(data: Any) -> bool:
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


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """The texts end to end, each on lines of its own. In parts, as a tokenizer takes 150 bytes a character."""
    piece = ""
    for text in texts:
        if text.strip():
            piece += text if text.endswith("\n") else text + "\n"
        start = 0
        while len(piece) - start > 2 * PIECE_CHARACTERS:
            span = start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS
            end = piece.rfind("\n", *span) + 1 or max(piece.rfind(" ", *span), 0) or span[1]
            yield piece[start:end]
            start = end
        if len(piece := piece[start:]) >= PIECE_CHARACTERS:
            yield piece
            piece = ""
    yield piece


def _tokenize(texts: Iterable[str], tokenizer: Any, enough: int) -> list[int]:
    """Stops reading once it has enough."""
    tokens: list[int] = []
    for piece in _pieces(texts):
        tokens += tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= enough:
            break
    return tokens


def _draw_segments(pool: list[int], num_samples: int, seq_len: int, seed: int, sets: int) -> tuple[Tensor, Tensor]:
    """The segments, and all the other tokens in their order."""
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
    tokens, order = torch.tensor(pool, device="cpu"), np.random.default_rng(seed).permutation(available)
    segments, rest = tokens[: available * seq_len].view(available, seq_len), tokens[available * seq_len :]
    return segments[order[:wanted]], torch.cat([segments[np.sort(order[wanted:])].flatten(), rest])
