"""The work around the state's kernels, in PyTorch, for the CPU. `on_gpu` has the same functions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Group
from .frame import PADDING, Frame


def _slots(group: Group) -> Tensor:
    assert group.requests.slots is not None
    return group.requests.slots.long()


def _starts(group: Group) -> Tensor:
    starts = group.requests.starts
    return torch.arange(len(_slots(group)) + 1) if starts is None else starts.long()


def _has_state(group: Group) -> Tensor:
    is_real = _slots(group) != PADDING
    return is_real if group.requests.fresh is None else is_real & ~group.requests.fresh


def convolve(inputs: Tensor, weight: Tensor, states: Tensor, group: Group, metadata: Any) -> Tensor:
    """The causal convolution of `[T, channels]` inputs by a `[channels, width]` weight, and its SiLU.

    `states` is `[pool, width − 1 + drafts, channels]`, and changes in place. After drafts it holds every input that a
    later step may need, and that step starts reading it at its count of accepted drafts.
    """
    slots, starts, width = _slots(group), _starts(group), weight.shape[1]
    lengths, requests, lags = starts.diff(), torch.arange(len(slots)), torch.arange(width - 1)
    skipped = 0 if group.accepted is None else group.accepted[:, None] - 1
    history = states[slots[:, None], skipped + lags].masked_fill_(~_has_state(group)[:, None, None], 0)

    # Each request's history, then its inputs.
    firsts, count = starts[:-1] + (width - 1) * requests, int(starts[-1])
    places = torch.arange(count) + (width - 1) * requests.repeat_interleave(lengths)
    joined = inputs.new_empty(count + (width - 1) * len(slots), inputs.shape[1])
    joined[firsts[:, None] + lags], joined[places + width - 1] = history.to(joined.dtype), inputs[:count]

    outputs = torch.zeros(inputs.shape, dtype=torch.float32)
    for lag, taps in enumerate(weight.T.float().contiguous()):
        outputs[:count].addcmul_(joined.index_select(0, places + lag).float(), taps)

    if group.accepted is None:
        kept = (firsts + lengths)[:, None] + lags
    else:
        kept = (firsts[:, None] + 1 + torch.arange(states.shape[1])).clamp(max=len(joined) - 1)
    is_real = slots != PADDING
    states[slots[is_real], : kept.shape[1]] = joined[kept[is_real]].to(states.dtype)
    return F.silu(outputs, inplace=True)


def settle(frames: Tensor, frame: Frame, group: Group) -> Tensor:
    """Undo the shifts of vLLM's copies, and return how many of each request's records are to be committed."""
    slots = _slots(group)
    shifts, pending = (frame.markers(frames)[slots, 0] * _has_state(group)[:, None]).unbind(1)
    for shift in shifts[shifts > 0].unique().tolist():
        frames[slots[shifts == shift], shift:] = frames[slots[shifts == shift], :-shift]
    return torch.minimum(shifts + (1 if group.accepted is None else group.accepted), pending)


def keep(frames: Tensor, frame: Frame, group: Group, records: Tensor | None) -> None:
    """Write fresh markers, and the `[T, record_nbytes]` records of this step if it verified any."""
    slots, starts, places = _slots(group), _starts(group), torch.arange(frame.drafts + 1)
    is_real = slots != PADDING
    pending = starts.diff() * is_real * (records is not None)
    markers = torch.stack(torch.broadcast_tensors(places, pending[is_real, None]), dim=-1)
    frame.markers(frames)[slots[is_real]] = markers.int()
    if records is not None:
        request, place = (places < pending[:, None]).nonzero(as_tuple=True)
        frame.records(frames)[slots[request], place] = records[starts[request] + place]
