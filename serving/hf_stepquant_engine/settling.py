"""Tickets for the accepted drafts of many layers, written in one launch on a GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_stepquant_kernels import Requests
from hf_stepquant_kernels.triton.backlog import Backlog
from hf_stepquant_kernels.triton.page import Tables
from hf_stepquant_kernels.triton.requests import Maybe, entry_of
from hf_stepquant_kernels.triton.runtime.launching import Kernel
from hf_stepquant_kernels.triton.tickets import ticket_at, write_ticket
from hf_stepquant_kernels.triton.tiles import typed

from .frame import ROW_NBYTES, Frame
from .group import Group

# A layer's pool, its stride and size, and the layout's three tables.
ADDRESS_FIELDS = 6
_FIELDS, _ROW_WORDS, _TILE_ROWS = tl.constexpr(ADDRESS_FIELDS), tl.constexpr(ROW_NBYTES // 4), tl.constexpr(4)


class _Requests(NamedTuple):
    """`starts` and `accepted` are present for requests that carry drafts."""

    size: tl.tensor
    slots: tl.tensor
    padding: tl.int64
    starts: Maybe
    accepted: Maybe
    fresh: Maybe


class _Frame(NamedTuple):
    rows: tl.tensor
    page_start: tl.tensor
    records_start: tl.tensor


@triton.jit
def _move_down(p_words: tl.tensor, rows: tl.tensor, shift: tl.tensor) -> None:
    for moved in range(0, rows - shift, _TILE_ROWS):
        i_row = (rows - 1 - moved - tl.arange(0, _TILE_ROWS))[:, None]
        p_tile = p_words + i_row * _ROW_WORDS + tl.arange(0, _ROW_WORDS)[None, :]
        b_tile = tl.load(p_tile - shift * _ROW_WORDS, mask=i_row >= shift)
        tl.debug_barrier()
        tl.store(p_tile, b_tile, mask=i_row >= shift)


@triton.jit
def _find_row(
    p_addresses: tl.tensor, i_layer: tl.tensor, requests: _Requests, i_request: tl.tensor
) -> tuple[tl.tensor, tl.tensor, Tables]:
    """A request's row of a layer's pool, whether it has one, and the layer's tables."""
    p_layer, slot = p_addresses + i_layer * _FIELDS, tl.load(requests.slots + i_request).to(tl.int64)
    p_row = typed(tl.load(p_layer), tl.uint8) + slot * tl.load(p_layer + 1)
    is_real = (slot != requests.padding) & (slot >= 0) & (slot < tl.load(p_layer + 2))
    return p_row, is_real, Tables(tl.load(p_layer + 3), tl.load(p_layer + 4), tl.load(p_layer + 5))


@Kernel
def accept_kernel(
    p_addresses: tl.tensor,
    first_layer: tl.tensor,
    requests: _Requests,
    p_records: tl.tensor,
    rows: tl.tensor,
    p_tickets: tl.tensor,
    first_ticket: tl.tensor,
    F: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """For records in a `[layers, rows, LONGEST, Hv, bytes]` tensor. A program has one page, and all its heads."""
    i_request, i_layer = tl.program_id(0) % requests.size, first_layer + tl.program_id(0) // requests.size
    p_page, is_real, tables = _find_row(p_addresses, i_layer, requests, i_request)
    count = tl.where(is_real, tl.minimum(tl.load(requests.accepted.pointer + i_request), LONGEST), 0)
    i_head = tl.arange(0, triton.next_power_of_2(F.H))
    p_record = p_records + ((i_layer.to(tl.int64) * rows + i_request) * (LONGEST * F.H) + i_head) * F.RECORD.end
    p_ticket = ticket_at(p_tickets, first_ticket + tl.program_id(0) * F.H + i_head, F)
    write_ticket(p_ticket, count, p_record, p_page, tables, i_head < F.H)


@Kernel
def settle_kernel(
    p_addresses: tl.tensor,
    first_layer: tl.tensor,
    layer_step: tl.tensor,
    requests: _Requests,
    frame: _Frame,
    p_tickets: tl.tensor,
    first_ticket: tl.tensor,
    F: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """`CpuStates._settle`, for records that lie in frames. A program has one frame, and all its heads."""
    i_request, i_layer = tl.program_id(0) % requests.size, first_layer + tl.program_id(0) // requests.size * layer_step
    p_frame, is_real, tables = _find_row(p_addresses, i_layer, requests, i_request)
    p_words = typed(p_frame, tl.int32)
    has_state = is_real & (entry_of(requests.fresh, i_request, 0) == 0)
    shift, pending = tl.load(p_words, mask=has_state, other=0), tl.load(p_words + 1, mask=has_state, other=0)
    count = tl.minimum(tl.minimum(shift + entry_of(requests.accepted, i_request, 1), pending), DRAFTS + 1)

    i_head = tl.arange(0, triton.next_power_of_2(F.H))
    p_ticket = ticket_at(p_tickets, first_ticket + tl.program_id(0) * F.H + i_head, F)
    p_record = p_frame + frame.records_start + i_head * F.RECORD.end
    write_ticket(p_ticket, count, p_record, p_frame + frame.page_start, tables, i_head < F.H)

    if shift > 0:
        _move_down(p_words, frame.rows, shift)
    tl.debug_barrier()
    drafted = entry_of(requests.starts, i_request + 1, 0) - entry_of(requests.starts, i_request, 0)
    if is_real:
        for row in tl.static_range(DRAFTS + 1):
            tl.store(p_words + row * _ROW_WORDS, row)
            tl.store(p_words + row * _ROW_WORDS + 1, drafted)


def settle(addresses: Tensor, layers: range, frame: Frame, group: Group, backlog: Backlog) -> None:
    slots, (_, starts, fresh, padding), accepted = group.slots.int(), group.requests, group.accepted
    bounds, counts = (
        Maybe(slots, 0) if accepted is None or x is None else Maybe(x.int(), 1) for x in (starts, accepted)
    )
    is_fresh = Maybe(backlog.tickets, 0) if fresh is None else Maybe(fresh.view(torch.uint8), 1)
    requests, pages = _Requests(len(slots), slots, padding, bounds, counts, is_fresh), len(layers) * len(slots)
    places = (
        addresses,
        layers.start,
        layers.step,
        requests,
        _Frame(frame.shape[0], frame.page_start, frame.records_start),
    )
    tickets = backlog.tickets, backlog.reserve(pages), backlog.constants
    settle_kernel(backlog.device, pages, 4, *places, *tickets, frame.drafts)


def write_tickets(
    addresses: Tensor, layers: range, records: Tensor, requests: Requests, counts: Tensor, backlog: Backlog
) -> None:
    assert requests.slots is not None
    slots, pages = requests.slots.int().contiguous(), len(layers) * len(counts)
    whose = _Requests(len(slots), slots, requests.padding, Maybe(slots, 0), Maybe(counts.int(), 1), Maybe(slots, 0))
    tickets = backlog.tickets, backlog.reserve(pages), backlog.constants, records.shape[2]
    accept_kernel(backlog.device, pages, 1, addresses, layers.start, whose, records, records.shape[1], *tickets)
