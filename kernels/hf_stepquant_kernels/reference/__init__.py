"""The definition of each operation, in plain PyTorch on any device. `ops` documents them.

This backend is written to be read: it goes through a dense state, which the compiled ones never write.
"""

import torch
from torch import Tensor

from ..layout import GROUP, NORM_EPS, Layout, Spec, Token
from .fit import Fit, History, fit, inverse, reconstruct
from .page import read_fit, window_of, write_fit


def obstacle(device: torch.device) -> str | None:
    """Why this backend cannot run on `device`, if it cannot."""
    return None


def pack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    write_fit(pages, fit(rotate(state, layout.spec), layout), layout)


def unpack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    state.copy_(rotate(_dense(pages, read_fit(pages, layout), layout), layout.spec))


def step(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    spec = layout.spec
    query, key = (_for_value_heads(normalize(x), spec) for x in (token.query, token.key))
    decay = token.log_decay.float().exp().view(*key.shape[:2], -1)
    state = _dense(pages, read_fit(pages, layout), layout) * decay[..., None]
    update = token.beta.float()[..., None] * (rotate(token.value.float(), spec) - (state * key[..., None]).sum(-2))
    state += key[..., None] * update[..., None, :]
    output.copy_(rotate((state * query[..., None]).sum(-2), spec) * spec.key_dim**-0.5)

    scratch.copy_(torch.cat([key, decay.expand_as(key), update], dim=-1))
    if spec.window > 1:
        _append(pages, key, decay, update, spec)


def flush(pages: Tensor, scratch: Tensor, layout: Layout) -> None:
    spec = layout.spec
    due = window_of(pages, spec).counts[:, 0] >= spec.window if spec.window > 1 else slice(None)
    full = pages[due]
    if not len(full):
        return
    key, decay, update = scratch[due, ..., None].split([spec.key_dim, spec.key_dim, spec.value_dim], dim=-2)
    previous = read_fit(full, layout)
    state = decay * _dense(full, previous, layout) + key * update.mT
    change = key.square() * update.square().sum(-2, keepdim=True)
    for older_key, older_update in _pending(full, spec):
        change += (decay * older_key).square() * older_update.square().sum(-1, keepdim=True)
    previous = previous._replace(decay=previous.decay * (decay if spec.row_gate else decay[:, :, :1]))
    write_fit(full, fit(state, layout, History(previous, change)), layout)
    pages[due] = full


def decode(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    step(pages, scratch, token, output, layout)
    flush(pages, scratch, layout)


def round_trip(state: Tensor, layout: Layout) -> Tensor:
    """What `unpack` would give after `pack`, without the bytes in between."""
    return rotate(reconstruct(fit(rotate(state, layout.spec), layout), layout), layout.spec)


def rotate(x: Tensor, spec: Spec) -> Tensor:
    """Into the basis of the value axis that the pages use, or back out of it: the rotation is its own inverse.

    It gives every row nearly normal values, with no outlying column to stretch its levels.
    """
    if not spec.rotated:
        return x
    for bit in range(GROUP.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 2**bit)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x * GROUP**-0.5


def normalize(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _for_value_heads(x: Tensor, spec: Spec) -> Tensor:
    return x.repeat_interleave(spec.value_heads // x.shape[1], dim=1)


def _pending(pages: Tensor, spec: Spec) -> list[tuple[Tensor, Tensor]]:
    """Each slot's `[B, Hv, K, 1]` weighted key, which is zero for a free slot, and its `[B, Hv, 1, V]` update."""
    if spec.window == 1:
        return []
    window = window_of(pages, spec)
    live = torch.arange(spec.window - 1, device=pages.device) < window.counts[..., None]
    keys = torch.where(live[..., None], _for_value_heads(window.keys, spec) * window.weight[..., None], 0)
    return list(zip(keys.mT.split(1, dim=3), window.updates.float().split(1, dim=2), strict=True))


def _dense(pages: Tensor, rounded: Fit, layout: Layout) -> Tensor:
    state = reconstruct(rounded, layout)
    for key, update in _pending(pages, layout.spec):
        state += key * update
    return state


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and their scale, which is NaN unless every value is finite."""
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x * inverse(scale)).nan_to_num().round().to(torch.int8), scale + 0 * scale


def _append(pages: Tensor, key: Tensor, decay: Tensor, update: Tensor, spec: Spec) -> None:
    """Decay the window and add the update to it, in the pages that have a free slot."""
    window = window_of(pages, spec)
    count = window.counts[:, :1, None]
    slot = torch.arange(spec.window - 1, device=pages.device)
    room = count < spec.window - 1
    older, newest = (slot < count) & room, slot == count

    def put(section: Tensor, where: Tensor, values: Tensor) -> None:
        section.copy_(torch.where(where, values, section))

    codes, weight = _to_int8(update)
    if spec.row_gate:
        put(window.keys, older[..., None], window.keys * decay[:, :, None])
    else:
        put(window.weight, older, window.weight * decay)
        key = key[:, :: spec.value_heads // spec.key_heads]
    put(window.keys, newest[..., None], key[:, :, None].half())
    put(window.updates, newest[..., None], codes[:, :, None])
    put(window.weight, newest, weight)
    put(window.decay, room, window.decay * decay)
    window.counts.add_(1)
