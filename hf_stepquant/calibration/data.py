"""Turning what a user calls data into `[N, T]` token ids."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

WIKITEXT = ("Salesforce/wikitext", "wikitext-2-raw-v1")
_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}
_OPTIONS: dict[str | None, dict[str, Any]] = {
    "json": {"encoding": "utf-8-sig"},
    "csv": {"encoding": "utf-8-sig", "keep_default_na": False},
}
_TEXT_COLUMNS = ("text", "messages", "content")
# Segments are drawn from a pool this many times their size, at the start of the data: all of WikiText-2 by default.
_POOL_FACTOR = 64
_PIECE_CHARACTERS = 2**16


def load_samples(
    model: Any, data: Any, tokenizer: Any, num_samples: int, seq_len: int, seed: int
) -> tuple[Tensor, str]:
    """The token ids, and a few words that say where they came from."""
    if _holds_token_ids(data):
        token_ids, source = _as_token_ids(data), "token ids"
    else:
        if not all(type(size) is int and size > 0 for size in (num_samples, seq_len)):
            raise ValueError(f"num_samples and seq_len must be positive whole numbers, not {num_samples}, {seq_len}.")
        rows, source = _open(data)
        pool = _tokenize(rows, tokenizer or _saved_tokenizer(model), _POOL_FACTOR * num_samples * seq_len)
        token_ids = _draw_segments(pool, num_samples, seq_len, seed)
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


def _saved_tokenizer(model: Any) -> Any:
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


def _load_dataset(*args: Any, **kwargs: Any) -> Any:
    import datasets

    return datasets.load_dataset(*args, split="train", **kwargs)


def _open(data: Any) -> tuple[Iterable[Any], str]:
    """Rows that are strings or records, and the name of their source."""
    if data is None:
        return _load_dataset(*WIKITEXT), "/".join(WIKITEXT)
    if isinstance(data, str | os.PathLike):
        if os.path.isfile(data):
            return _read_file(Path(data)), Path(data).name
        name = os.fspath(data)
        if not os.path.isdir(name):
            if isinstance(data, os.PathLike) or re.fullmatch(r".{1,255}\.(txt|md|jsonl?|csv|parquet)", name, re.I):
                raise FileNotFoundError(f"There is no data file '{name}'. Check its path.")
            if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
                return [name], "strings"
        return _load_dataset(name, streaming=True), Path(name).name if os.path.isdir(name) else name
    if isinstance(data, Mapping):
        if "train" not in data:
            raise ValueError(f"The data has the parts {list(data)}, and none is 'train'. Pass one of them.")
        data = data["train"]
    if not isinstance(data, Iterable):
        raise TypeError(f"data must be token ids, strings, a dataset, its name or a file, not {type(data).__name__}.")
    return data, "a dataset" if hasattr(data, "features") else "strings"


def _read_file(path: Path) -> Iterator[Any]:
    builder = _BUILDERS.get(path.suffix.lower())
    try:
        if builder is None:
            with path.open(encoding="utf-8-sig") as file:
                while lines := file.readlines(_PIECE_CHARACTERS):
                    yield "".join(lines)
        elif path.stat().st_size:
            yield from _load_dataset(
                builder, data_files=glob.escape(str(path)), streaming=True, **_OPTIONS.get(builder, {})
            )
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(f"{path} could not be read as {builder}: {error}") from error


def _text_of(row: Any, tokenizer: Any) -> str:
    if isinstance(row, Mapping):
        names = [name for name in _TEXT_COLUMNS if name in row] or [n for n, v in row.items() if isinstance(v, str)]
        if not names or (len(names) > 1 and names[0] not in _TEXT_COLUMNS):
            raise ValueError(f"It is not clear which of the columns {list(row)} holds the text. Name it 'text'.")
        row = row[names[0]]
        if names[0] == "messages" and row:
            return tokenizer.apply_chat_template(row, tokenize=False)
    if row is not None and not isinstance(row, str):
        raise TypeError(f"The data must hold text, not {type(row).__name__}.")
    return row or ""


def _tokenize(rows: Iterable[Any], tokenizer: Any, enough: int) -> list[int]:
    """The rows' tokens, end to end, with each row on lines of its own. Stops reading once it has enough."""
    tokens: list[int] = []
    piece = ""
    for row in rows:
        if (text := _text_of(row, tokenizer)).strip():
            piece += text if text.endswith("\n") else text + "\n"
        if len(piece) >= _PIECE_CHARACTERS:
            tokens += tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            piece = ""
            if len(tokens) >= enough:
                break
    return tokens + tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]


def _draw_segments(pool: list[int], num_samples: int, seq_len: int, seed: int) -> Tensor:
    if not pool:
        raise ValueError("The text is empty. Pass data that holds text.")
    available = len(pool) // seq_len
    if available < num_samples:
        smaller = f"num_samples={available}" if available else "a smaller seq_len and num_samples"
        raise ValueError(
            f"The text is too short: it has {len(pool):,} tokens, and {num_samples} segments of {seq_len:,} need "
            f"{num_samples * seq_len:,}. Pass more text, or {smaller}."
        )
    segments = torch.tensor(pool[: available * seq_len], device="cpu").view(available, seq_len)
    return segments[np.random.default_rng(seed).permutation(available)[:num_samples]]
