"""Work that is left for a later launch, so that one launch can do it for many layers.

A ticket says that a head has some records to take in. It holds addresses, so the tickets of any pools can lie together.
Each is followed by room for one record:

    ticket  ┌ count                 i64   records left
            │ record, page          i64   the next record, whose successors are a token's records apart, and the page
            │ rows, levels, heads   i64   the layout's tables
            └ a record
"""

import triton
import triton.language as tl

from .page import Tables, count_pending, locate_head, record_at
from .requests import Maybe, Pages, Shares, entry_of, find_page, find_tokens
from .rounding.fit import fit
from .rounding.source import open_page
from .runtime.launching import Kernel
from .tiles import aligned_pointer, typed
from .window import append, load_record, load_window

TICKET_NBYTES = tl.constexpr(48)


@triton.jit
def ticket_at(p_tickets: tl.tensor, index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return aligned_pointer(p_tickets, 16) + index.to(tl.int64) * (TICKET_NBYTES + F.RECORD.end)


@triton.jit
def write_ticket(
    p_ticket: tl.tensor,
    count: tl.tensor,
    p_record: tl.tensor,
    p_page: tl.tensor,
    tables: Tables,
    m_ticket: tl.tensor = None,
) -> None:
    fields = (count, p_record, p_page, tables.rows, tables.levels, tables.heads)
    for index in tl.static_range(len(fields)):
        tl.store(typed(p_ticket, tl.int64) + index, fields[index].to(tl.int64), mask=m_ticket)


@triton.jit
def _read_ticket(p_tickets: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, Tables]:
    """This program's ticket, with its count, record, page and tables."""
    p_ticket = typed(ticket_at(p_tickets, tl.program_id(0), F), tl.int64)
    p_record, p_page = typed(tl.load(p_ticket + 1), tl.uint8), typed(tl.load(p_ticket + 2), tl.uint8)
    p_rows, p_heads = typed(tl.load(p_ticket + 3), tl.int32), typed(tl.load(p_ticket + 5), tl.int32)
    tables = Tables(p_rows, typed(tl.load(p_ticket + 4), tl.float32), p_heads)
    return p_ticket, tl.load(p_ticket).to(tl.int32), p_record, p_page, tables


@triton.jit
def _tick(p_ticket: tl.tensor, left: tl.tensor, p_next: tl.tensor) -> None:
    tl.debug_barrier()  # Every thread has read the ticket.
    tl.store(p_ticket, left.to(tl.int64))
    tl.store(p_ticket + 1, p_next.to(tl.int64))


@Kernel
def ticket_kernel(
    pages: Pages,
    tables: Tables,
    shares: Shares,
    accepted: Maybe,
    p_records: tl.tensor,
    p_tickets: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Write a head's ticket for its request's accepted records."""
    i_request, i_head = tl.program_id(0) // F.H, tl.program_id(0) % F.H
    p_page, served = find_page(pages, i_request)
    first, length = find_tokens(shares, i_request)
    count = tl.where(served, tl.minimum(entry_of(accepted, i_request, length), length), 0)
    p_record = p_records + (first.to(tl.int64) * F.H + i_head) * F.RECORD.end
    write_ticket(ticket_at(p_tickets, tl.program_id(0), F), count, p_record, p_page, tables)


@Kernel
def append_kernel(p_tickets: tl.tensor, F: tl.constexpr) -> None:
    """Add a ticket's records to its window, until that is full.

    This cannot share a launch with a flush: one head of a GDN group would overwrite keys that another has yet to round.
    """
    p_ticket, count, p_record, p_page, tables = _read_ticket(p_tickets, F)
    if count > 0:
        i_head = tl.program_id(0) % F.H
        head = locate_head(p_page, tables, i_head, F)
        taken = tl.minimum(count, F.MAX_PENDING - count_pending(head, F))
        for _ in range(taken):
            update = load_record(record_at(p_record, F), F)
            append(head, load_window(head, F.BS, F), update, i_head, F)
            tl.debug_barrier()
            p_record += F.H * F.RECORD.end
        _tick(p_ticket, count - taken, p_record)


@Kernel
def flush_kernel(p_tickets: tl.tensor, F: tl.constexpr) -> None:
    """Round a ticket's next record into its head, together with the window, which must be full."""
    p_ticket, count, p_record, p_page, tables = _read_ticket(p_tickets, F)
    if count > 0:
        _tick(p_ticket, count - 1, p_record + F.H * F.RECORD.end)
        head = locate_head(p_page, tables, tl.program_id(0) % F.H, F)
        fit(head, open_page(head, record_at(p_record, F), F), F)
