"""Keeping a cache's history as a model reads tokens into it. The cache itself is never shown their ids."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.history import PADDING, UNKNOWN, History, active
from ..model.patching import wrap
from .hybrid import attention_layers, packed_layers

_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "mm_token_type_ids")


def count_tokens(cache: Any) -> int:
    layer = next(iter(attention_layers(cache.layers).values()), cache.layers[cache.plan.shape.layers[0]])
    # In transformers 5.17, only attention counts tokens.
    return int(layer.get_seq_length()) if hasattr(layer, "get_seq_length") else cache.history.length


def count_rows(cache: Any) -> int:
    state = next(iter(packed_layers(cache.layers).values())).state
    return 0 if state is None else len(state)


def own_mask(cache: Any, new_tokens: int, device: torch.device) -> Tensor:
    """The attention mask of a cache's rows, followed by that many tokens."""
    seen = cache.history.tokens(count_rows(cache), count_tokens(cache))
    return torch.nn.functional.pad(seen != PADDING, (0, new_tokens), value=True).long().to(device)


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


def _as_read(inputs: Tensor, mask: Any, history: History) -> Tensor:
    """The `[B, T]` entries of a history for token ids or embeddings."""
    is_plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= inputs.shape[1])
    if inputs.ndim == 2 and is_plain:
        tokens = inputs.to(torch.long, copy=True)
    else:
        tokens = torch.full(inputs.shape[:2], UNKNOWN, device=inputs.device)
    if mask is None or not is_plain:
        return tokens
    is_padding = mask[:, mask.shape[1] - tokens.shape[1] :].to(tokens.device) == 0
    if tokens.shape[1] > 1 or not history.length:  # A decode step must not wait for the device.
        history.has_padding |= bool(is_padding.any())
    return tokens.masked_fill(is_padding, PADDING)


def _around_model(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(getattr(x, "history", None), History)), None)
    if cache is None or cache.history.is_open:  # Only the outermost model records.
        return stock(model, *args, **kwargs)
    history, seen = cache.history, count_tokens(cache)
    history.require_sound()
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
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if mask is None and history.has_padding and len(args) < 2 and attention_layers(cache.layers):
        mask = kwargs["attention_mask"] = own_mask(cache, inputs.shape[1], inputs.device)
        if kwargs.get("position_ids") is None:
            offsets = 0 if history.offsets is None else history.offsets.to(mask.device)
            kwargs["position_ids"] = (mask.cumsum(1) - 1)[:, seen:] + offsets
    tokens, reset = _as_read(inputs, mask, history), active.set(history)
    history.is_open, history.is_touched = True, False
    try:
        result = stock(model, *args, **kwargs)
    except BaseException:
        history.is_broken = history.is_touched
        raise
    finally:
        history.is_open = False
        active.reset(reset)
    history.append(tokens, seen)
    return result
