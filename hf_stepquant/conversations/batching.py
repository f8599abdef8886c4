"""Joining conversations into a batch, and taking them apart again. States are copied as they are."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.packed import PackedLayer
from .file import count_tokens
from .tensors import check_keepable, convolution_states, fill_attention, fill_packed, holders, keys_and_values


def _check(cache: Any) -> int:
    """Raise unless the cache can be joined or split. Returns the size of its batch."""
    for index, layer in holders(cache):
        check_keepable(layer, index)
        if hasattr(layer, "compressed_states") or hasattr(layer, "indexer_keys"):
            raise ValueError(
                f"Layer {index}, a {type(layer).__name__}, indexes its tokens by position, so conversations that have "
                "it cannot be joined or split."
            )
    return len(cache.layers[cache.plan.shape.layers[0]].state.pages)


def _side_by_side(*caches: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*([layer for _, layer in holders(cache)] for cache in caches), strict=True)


def concatenate(caches: Sequence[Any]) -> tuple[Any, Tensor]:
    if not caches:
        raise ValueError("There are no caches to concatenate.")
    if any(_check(cache) != 1 for cache in caches):
        raise ValueError("Each cache must hold one conversation. Take a batch apart with cache.split(attention_mask).")
    if any((cache.plan, cache.attention) != (caches[0].plan, caches[0].attention) for cache in caches):
        raise ValueError("The caches must all have the same plan, and the same attention options.")
    lengths, joined = [count_tokens(cache) for cache in caches], caches[0]._empty_copy()
    for layer, *parts in _side_by_side(joined, *caches):
        if isinstance(layer, PackedLayer):
            inputs = {i: torch.cat([part.conv_states[i] for part in parts]) for i in convolution_states(parts[0])}
            fill_packed(layer, torch.cat([part.state.pages for part in parts]), inputs, max(lengths))
            continue
        sides = list(zip(*map(keys_and_values, parts), strict=True))
        longest = max(keys.shape[2] for keys in sides[0])
        keys, values = (torch.cat([F.pad(x, (0, 0, longest - x.shape[2], 0)) for x in side]) for side in sides)
        fill_attention(layer, keys, values, max(lengths))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return joined, mask.long().to(joined.layers[joined.plan.shape.layers[0]].state.device)


def split(cache: Any, attention_mask: Tensor | None) -> list[Any]:
    batch, tokens = _check(cache), count_tokens(cache)
    mask = torch.ones(batch, 1) if attention_mask is None else torch.as_tensor(attention_mask)[..., :tokens]
    if mask.ndim != 2 or len(mask) != batch or (mask.long().diff() < 0).any() or not mask[:, -1].all():
        raise ValueError(f"The attention mask must have {batch} rows, with padding only on the left.")
    lengths = (tokens - (mask == 0).sum(1)).tolist()
    singles = [cache._empty_copy() for _ in lengths]
    for layer, *parts in _side_by_side(cache, *singles):
        held = () if isinstance(layer, PackedLayer) else keys_and_values(layer)
        for row, (part, length) in enumerate(zip(parts, lengths, strict=True)):
            if held:
                fill_attention(part, held[0][row, None, :, -length:], held[1][row, None, :, -length:], length)
            else:
                inputs = {index: states[row, None] for index, states in convolution_states(layer).items()}
                fill_packed(part, layer.state.pages[row, None], inputs, length)
    return singles


def moved(held: Any, device: torch.device) -> Any:
    """Any attribute of a cache layer, with its tensors and states on `device`."""
    if isinstance(held, dict):
        return {name: moved(value, device) for name, value in held.items()}
    if type(held) in (tuple, list):
        return type(held)(moved(value, device) for value in held)
    return device if isinstance(held, torch.device) else held.to(device) if hasattr(held, "to") else held
