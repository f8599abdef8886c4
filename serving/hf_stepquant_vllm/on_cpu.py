"""The work around the state's kernels, for the CPU. `on_gpu` has the same functions."""

from typing import Any

import torch
from torch import Tensor

from hf_stepquant_kernels.cpu import convolution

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
    slots, starts = _slots(group), _starts(group)
    is_real, is_strided = slots != PADDING, states.stride(2) != 1
    held, places = (states[slots].contiguous(), torch.arange(len(slots))) if is_strided else (states, slots)
    rows = torch.where(_has_state(group), 0 if group.accepted is None else group.accepted.long() - 1, -1)
    requests = torch.stack([starts[:-1], starts[1:], places.where(is_real, -1), rows], dim=1)
    outputs = convolution.convolve(inputs, weight, held, requests, keeps_drafts=group.accepted is not None)
    if is_strided:
        states[slots[is_real]] = held[is_real]
    return outputs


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
