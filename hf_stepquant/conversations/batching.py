"""Joining conversations into a batch, and taking them apart again. States are copied as they are."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.attention import within_tokens
from ..layers.packed import PackedLayer
from ..layers.recording import count_tokens
from ..model import history
from .tensors import check_keepable, convolution_states, fill_attention, fill_packed, holders, keys_and_values


def is_sparse(layer: Any) -> bool:
    return hasattr(layer, "compressed_states") or hasattr(layer, "indexer_keys")


def _check(cache: Any) -> int:
    """Raise unless the cache can be joined or split. Returns the size of its batch."""
    cache.history.require_sound()
    for index, layer in holders(cache):
        check_keepable(layer, index)
        if is_sparse(layer):
            raise ValueError(
                f"Layer {index}, a {type(layer).__name__}, indexes its tokens by position, so conversations that have "
                "it cannot be joined or split."
            )
    return len(cache.layers[cache.plan.shape.layers[0]].state.pages)


def _side_by_side(*caches: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*([layer for _, layer in holders(cache)] for cache in caches), strict=True)


def concatenate(caches: Sequence[Any], least: int = 0) -> tuple[Any, Tensor]:
    """The batch has the length of the longest, or `least` if that is more."""
    if not caches:
        raise ValueError("There are no caches to concatenate.")
    if any(_check(cache) != 1 for cache in caches):
        raise ValueError("Each cache must hold one conversation. Take a batch apart with cache.split(attention_mask).")
    if any(
        (x.plan, within_tokens(x.attention)) != (caches[0].plan, within_tokens(caches[0].attention)) for x in caches
    ):
        raise ValueError("The caches must all have the same plan, and the same attention options.")
    if any(cache.history.has_padding for cache in caches):
        caches = [split(cache, None)[0] if cache.history.has_padding else cache for cache in caches]
    lengths, joined = [count_tokens(cache) for cache in caches], caches[0]._empty_copy(regrouped=True)
    total = max(*lengths, least)
    joined.history = history.joined([cache.history for cache in caches], lengths, total)
    for layer, *parts in _side_by_side(joined, *caches):
        if isinstance(layer, PackedLayer):
            inputs = {i: torch.cat([part.conv_states[i] for part in parts]) for i in convolution_states(parts[0])}
            fill_packed(layer, torch.cat([part.state.pages for part in parts]), inputs, total)
            continue
        sides = list(zip(*map(keys_and_values, parts), strict=True))
        longest = min(total, layer.sliding_window - 1) if getattr(layer, "is_sliding", False) else total
        keys, values = (torch.cat([F.pad(x, (0, 0, longest - x.shape[2], 0)) for x in side]) for side in sides)
        fill_attention(layer, keys, values, total)
    mask = torch.arange(total, 0, -1) <= torch.tensor(lengths)[:, None]
    return joined, mask.long().to(joined.layers[joined.plan.shape.layers[0]].state.device)


def split(cache: Any, attention_mask: Tensor | None, rows: Sequence[int] | None = None) -> list[Any]:
    batch, tokens = _check(cache), count_tokens(cache)
    read, offsets = cache.history.tokens(batch, tokens), cache.history.offsets
    mask = read != history.PADDING if attention_mask is None else torch.as_tensor(attention_mask)[..., :tokens].cpu()
    if mask.ndim != 2 or len(mask) != batch or (mask.long().diff() < 0).any() or not mask[:, -1].all():
        raise ValueError(f"The attention mask must have {batch} rows, with padding only on the left.")
    covered = read[:, : mask.shape[1]]
    if ((covered != history.UNKNOWN) & ((covered == history.PADDING) != (mask == 0))).any():
        raise ValueError("The attention mask is not the one that this batch was read with. Leave it out.")
    rows = range(batch) if rows is None else rows
    lengths = (tokens - (mask == 0).sum(1))[list(rows)].tolist()
    singles = [cache._empty_copy(regrouped=True) for _ in rows]
    for single, row, length in zip(singles, rows, lengths, strict=True):
        single.history = history.History(read[row, None, -length:], None if offsets is None else offsets[row, None])
    for layer, *parts in _side_by_side(cache, *singles):
        held = () if isinstance(layer, PackedLayer) else keys_and_values(layer)
        for row, part, length in zip(rows, parts, lengths, strict=True):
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
