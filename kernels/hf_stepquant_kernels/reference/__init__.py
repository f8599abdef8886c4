"""The definition of each operation, in plain PyTorch on any device. `ops` documents them.

This backend is written to be read: it goes through a dense state, which the compiled ones never write.
"""

import torch
from torch import Tensor

from ..layout import NORM_EPS, Layout, Spec, Token
from .fit import Fit, fit, inverse, reconstruct
from .page import read_fit, window_of, write_fit


def obstacle(device: torch.device) -> str | None:
    """Why this backend cannot run on `device`, if it cannot."""
    return None


def pack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    write_fit(pages, fit(state, layout), layout)


def unpack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    state.copy_(_dense(pages, read_fit(pages, layout), layout))


def step(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    spec = layout.spec
    query, key = (_for_value_heads(normalize(x), spec) for x in (token.query, token.key))
    decay = token.log_decay.float().exp().view(*key.shape[:2], -1)
    state = _dense(pages, read_fit(pages, layout), layout) * decay[..., None]
    update = token.beta.float()[..., None] * (token.value.float() - (state * key[..., None]).sum(-2))
    state += key[..., None] * update[..., None, :]
    output.copy_((state * query[..., None]).sum(-2) * spec.key_dim**-0.5)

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
    decay = previous.decay * (decay if spec.row_gate else decay[:, :, :1])
    write_fit(full, fit(state, layout, previous._replace(decay=decay)), layout)
    pages[due] = full


def decode(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    step(pages, scratch, token, output, layout)
    flush(pages, scratch, layout)


def round_trip(state: Tensor, layout: Layout) -> Tensor:
    """What `unpack` would give after `pack`, without the bytes in between."""
    return reconstruct(fit(state, layout), layout)


def normalize(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _for_value_heads(x: Tensor, spec: Spec) -> Tensor:
    return x.repeat_interleave(spec.value_heads // x.shape[1], dim=1)


def _dense(pages: Tensor, rounded: Fit, layout: Layout) -> Tensor:
    spec, state = layout.spec, reconstruct(rounded, layout)
    if spec.window == 1:
        return state
    window = window_of(pages, spec)
    live = torch.arange(spec.window - 1, device=pages.device) < window.counts[..., None]
    keys = torch.where(live[..., None], _for_value_heads(window.keys, spec) * window.weight[..., None], 0)
    for key, update in zip(keys.unbind(2), window.updates.unbind(2), strict=True):
        state += key[..., None] * update[..., None, :]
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
        key, key_scale = _to_int8(key)
        key, weight = key[:, :: spec.value_heads // spec.key_heads], weight * key_scale
    put(window.keys, newest[..., None], key[:, :, None])
    put(window.updates, newest[..., None], codes[:, :, None])
    put(window.weight, newest, weight)
    put(window.decay, room, window.decay * decay)
    window.counts.add_(1)
