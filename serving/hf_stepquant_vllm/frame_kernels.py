"""`settle` and `keep` of `on_cpu`, as Triton kernels. They see a frame as 4-byte words."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .batch import Group
from .frame import PADDING, ROW_NBYTES, Frame

_PADDING, _ROW = tl.constexpr(PADDING), tl.constexpr(ROW_NBYTES // 4)
# A program moves a strip of every row, a tile of rows at a time.
_STRIP, _TILE, _COPY = tl.constexpr(32), tl.constexpr(128), tl.constexpr(2048)


@triton.jit
def settle_kernel(
    p_frames: tl.tensor,
    stride: tl.tensor,
    p_slots: tl.tensor,
    p_fresh: tl.tensor,
    p_accepted: tl.tensor,
    p_counts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    i_request, i_strip = tl.program_id(0), tl.program_id(1)
    slot = tl.load(p_slots + i_request).to(tl.int64)
    has_state = slot != _PADDING
    if p_fresh is not None:
        has_state = has_state & (tl.load(p_fresh + i_request) == 0)
    p_frame = p_frames + slot * stride
    shift = tl.load(p_frame, mask=has_state, other=0)
    pending = tl.load(p_frame + 1, mask=has_state, other=0)
    accepted = 1 if p_accepted is None else tl.load(p_accepted + i_request).to(tl.int32)
    tl.store(p_counts + i_request, tl.minimum(shift + accepted, pending), mask=i_strip == 0)
    if shift > 0:  # From the last row down. Row 0, which the other strips are reading, is never written.
        for moved in range(0, ROWS, _TILE):
            rows = (ROWS - 1 - moved - tl.arange(0, _TILE))[:, None]
            p_tile = p_frame + rows * _ROW + (i_strip * _STRIP + tl.arange(0, _STRIP))[None, :]
            b_tile = tl.load(p_tile - shift * _ROW, mask=rows >= shift)
            tl.debug_barrier()
            tl.store(p_tile, b_tile, mask=rows >= shift)


@triton.jit
def keep_kernel(
    p_frames: tl.tensor,
    stride: tl.tensor,
    p_slots: tl.tensor,
    p_starts: tl.tensor,
    p_records: tl.tensor,
    FIRST_RECORD: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    i_request, i_token = tl.program_id(0), tl.program_id(1)
    slot = tl.load(p_slots + i_request).to(tl.int64)
    if slot != _PADDING:
        p_frame = p_frames + slot * stride
        tl.store(p_frame + i_token * _ROW, i_token)
        if p_records is None:
            tl.store(p_frame + i_token * _ROW + 1, 0)
        else:
            start = tl.load(p_starts + i_request).to(tl.int64)
            pending = (tl.load(p_starts + i_request + 1) - start).to(tl.int32)
            tl.store(p_frame + i_token * _ROW + 1, pending)
            if i_token < pending:
                for copied in range(0, RECORD, _COPY):
                    words = copied + tl.arange(0, _COPY)
                    b_record = tl.load(p_records + (start + i_token) * RECORD + words, mask=words < RECORD)
                    tl.store(p_frame + FIRST_RECORD + i_token * RECORD + words, b_record, mask=words < RECORD)


def settle(frames: Tensor, frame: Frame, group: Group) -> Tensor:
    words, slots = frames.view(torch.int32), group.requests.slots
    assert slots is not None
    counts, grid = words.new_empty(len(slots)), (len(slots), _ROW.value // _STRIP.value)
    settle_kernel[grid](words, words.stride(0), slots, group.requests.fresh, group.accepted, counts, frame.shape[0])
    return counts


def keep(frames: Tensor, frame: Frame, group: Group, records: Tensor | None) -> None:
    words, slots = frames.view(torch.int32), group.requests.slots
    assert slots is not None
    kept = (None, None) if records is None else (group.requests.starts, records.view(torch.int32))
    sizes = frame.records_start // 4, frame.record_nbytes // 4
    keep_kernel[len(slots), frame.drafts + 1](words, words.stride(0), slots, *kept, *sizes)
