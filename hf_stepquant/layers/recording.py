"""Keeping a cache's history as a model reads tokens into it. The cache itself is never shown their ids."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.calling import parameters_of
from ..model.history import PADDING, UNKNOWN, History, active
from ..model.patching import wrap
from .hybrid import attention_layers, packed_layers
from .masks import is_plain, real_tokens
from .padding import skipping

_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "mm_token_type_ids")


def count_tokens(cache: Any) -> int:
    layer = next(iter(attention_layers(cache.layers).values()), cache.layers[cache.plan.shape.layers[0]])
    # In transformers 5.17, only attention counts tokens.
    return int(layer.get_seq_length()) if hasattr(layer, "get_seq_length") else cache.history.length


def count_rows(cache: Any) -> int:
    state = next(iter(packed_layers(cache.layers).values())).state
    return 0 if state is None else len(state)


class _Offsets:
    """transformers keeps `rope_deltas` on the model, where the next conversation overwrites it. For a packed cache,
    this sends it to the cache's history."""

    def __get__(self, model: Any, _: Any = None) -> Any:
        if model is None:
            return self
        if torch.compiler.is_compiling() or (history := active.get()) is None:
            return vars(model).get("rope_deltas")
        return history.offsets

    def __set__(self, model: Any, offsets: Tensor | None) -> None:
        if (history := active.get()) is None:
            vars(model)["rope_deltas"] = offsets
        else:
            history.offsets = offsets


def record_in(classes: Sequence[Any]) -> None:
    """Wrap the models among a family's classes."""
    for kind in classes:
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and "forward" in vars(kind):
            wrap(kind, "__call__", _around_model)
            if "get_rope_index" in vars(kind):
                kind.rope_deltas = _Offsets()  # type: ignore[attr-defined]


def _as_read(inputs: Tensor, mask: Any, is_real: Tensor | None) -> Tensor:
    """The `[B, T]` entries of a history for token ids or embeddings."""
    if inputs.ndim == 2 and (mask is None or is_plain(mask, inputs.shape[1])):
        tokens = inputs.to(torch.long, copy=True)
    else:
        tokens = torch.full(inputs.shape[:2], UNKNOWN, device=inputs.device)
    return tokens if is_real is None else tokens.masked_fill(~is_real.to(tokens.device), PADDING)


def _around_model(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(getattr(x, "history", None), History)), None)
    if cache is None or cache.history.is_open:  # Only the outermost model records.
        return stock(model, *args, **kwargs)
    history, seen = cache.history, count_tokens(cache)
    history.require_sound()
    if len(args) > 1:
        args, kwargs = args[:1], kwargs | dict(zip(parameters_of(type(model))[1:], args[1:], strict=False))
    if history.repeated:
        for name in (name for name in _BY_TOKEN if kwargs.get(name) is not None):
            axis = 1 if name == "inputs_embeds" else -1
            kwargs[name] = kwargs[name].tensor_split([history.repeated], axis)[1]
        if kwargs.get("attention_mask") is not None and not attention_layers(cache.layers):
            kwargs["attention_mask"] = kwargs["attention_mask"][:, history.repeated :]
        history.repeated = 0
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    if (inputs := next((x for x in given if isinstance(x, Tensor)), None)) is None:
        return stock(model, *args, **kwargs)
    is_real, must_skip = real_tokens(cache, seen, inputs, kwargs)
    tokens, reset = _as_read(inputs, kwargs.get("attention_mask"), is_real), active.set(history)
    history.is_open, history.is_touched = True, False
    try:
        with skipping(model, cache, is_real) if is_real is not None and must_skip else contextlib.nullcontext():
            result = stock(model, *args, **kwargs)
    except BaseException:
        history.is_broken = history.is_touched
        raise
    finally:
        history.is_open = False
        active.reset(reset)
    history.append(tokens, seen)
    history.has_padding |= is_real is not None
    return result
