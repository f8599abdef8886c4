"""Rows of a batch that end before the others. transformers feeds them padding, which must leave no trace."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..cache import StepQuantRecurrentCache
from ..layers.hybrid import packed_layers
from ..layers.padding import Snapshot
from ..layers.recording import count_rows, count_tokens

_watchers: contextvars.ContextVar[dict[int, Callable[[int], None]] | None] = contextvars.ContextVar(
    "watchers", default=None
)


@contextlib.contextmanager
def watching_ends(cache: Any, on_end: Callable[[int], None]) -> Iterator[set[int]]:
    """Call `on_end` with each row of a batch as it ends, before it reads its last token. Yields the rows so far."""
    ended: set[int] = set()

    def watch(row: int) -> None:
        ended.add(row)
        on_end(row)

    reset = _watchers.set({id(cache): watch})
    try:
        yield ended
    finally:
        _watchers.reset(reset)


class _Endings(StoppingCriteriaList):
    """The same criteria. It keeps each row's state from just after the row has read its last token."""

    def __init__(self, criteria: StoppingCriteriaList, cache: Any) -> None:
        super().__init__(criteria)
        self._criteria, self._cache = criteria, cache
        self._pads = any(hasattr(each, "eos_token_id") for each in criteria)  # Otherwise every row goes on generating.
        self._ended: set[int] = set()
        self._newest: list[int] = []
        self._kept: list[tuple[list[int], int, list[Snapshot]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._newest and self._pads:
            layers = packed_layers(self._cache.layers).values()
            self._kept.append((self._newest, count_tokens(self._cache), [Snapshot(x, self._newest) for x in layers]))
        is_done: Tensor = self._criteria(*args, **kwargs)
        self._newest = sorted({*is_done.nonzero().flatten().tolist()} - self._ended)
        self._ended.update(self._newest)
        if (watch := (_watchers.get() or {}).get(id(self._cache))) is not None:
            for row in self._newest:
                watch(row)
        return is_done

    @torch.no_grad()
    def restore(self, pad_id: Tensor) -> None:
        for _, _, snapshots in self._kept:
            for snapshot in snapshots:
                snapshot.restore()
        if lengths := {row: length for rows, length, _ in self._kept for row in rows}:
            self._cache.history.end(lengths, int(pad_id), count_rows(self._cache), count_tokens(self._cache))


def around_sampling(stock: Callable[..., Any], model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    cache = next((x for x in kwargs.values() if isinstance(x, StepQuantRecurrentCache)), None)
    if cache is None or len(input_ids) == 1:
        return stock(model, input_ids, *args, **kwargs)
    config = kwargs["generation_config"]
    if not config.return_dict_in_generate and not cache.history.is_given:  # Nobody will see the cache.
        return stock(model, input_ids, *args, **kwargs)
    kwargs["stopping_criteria"] = endings = _Endings(kwargs["stopping_criteria"], cache)
    try:
        return stock(model, input_ids, *args, **kwargs)
    finally:
        endings.restore(config._pad_token_tensor)
