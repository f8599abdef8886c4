"""The kernels that take a head through tokens. A program has one head of one request, and never flushes."""

import triton
import triton.language as tl

from .page import Tables, locate_head, record_at
from .reading.inputs import Inputs, load_token, vector_at
from .reading.read import begin_token, finish_token, load_scales
from .requests import Maybe, Pages, Shares, find_page, find_tokens
from .runtime.launching import Kernel
from .tickets import TICKET_NBYTES, ticket_at, write_ticket
from .tiles import store_vector, typed
from .window import append, extended, load_window, store_record


@triton.constexpr_function
def _window_size(updates: int) -> int:
    return triton.next_power_of_2(max(updates, 1))


@Kernel
def step_kernel(
    pages: Pages,
    tables: Tables,
    shares: Shares,
    inputs: Inputs,
    turn: tl.tensor,
    records: Maybe,
    absorbs: tl.tensor,
    p_tickets: tl.tensor,
    first_ticket: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Each request's token of that turn. If it `absorbs`, the update joins the window, or else a ticket asks for a
    flush. Any `records` get every update."""
    i_request, i_head = tl.program_id(0) // F.H, tl.program_id(0) % F.H
    p_page, served = find_page(pages, i_request)
    first, length = find_tokens(shares, i_request)
    i_token, p_ticket = first + turn, ticket_at(p_tickets, first_ticket + tl.program_id(0), F)
    if served & (turn < length):
        head = locate_head(p_page, tables, i_head, F)
        given, window = load_token(inputs, i_token, i_head, F, C), load_window(head, _window_size(F.MAX_PENDING), F)
        begun = begin_token(head, load_scales(head, F), window.decay, given, WARPS, F, C)
        # Loading the window this late saves registers, which large batches need. The compiler drops the earlier load.
        if WARPS == 1:
            window = load_window(head, _window_size(F.MAX_PENDING), F)
        b_output, update = finish_token(begun, window, F)
        store_vector(vector_at(inputs.output, i_token, i_head, C), b_output, F.V)
        is_full = window.pending == F.MAX_PENDING
        if is_full | (records.present != 0):
            p_kept = records.pointer + (i_token.to(tl.int64) * F.H + i_head) * F.RECORD.end
            p_record = tl.where(records.present != 0, p_kept, p_ticket + TICKET_NBYTES)
            store_record(record_at(p_record, F), update, F)
            write_ticket(p_ticket, is_full, p_record, p_page, tables)
        else:
            tl.store(typed(p_ticket, tl.int64), 0)
        if F.MAX_PENDING > 0:  # noqa: SIM102  The compiler decides this one.
            if (window.pending < F.MAX_PENDING) & (absorbs != 0):
                append(head, window, update, i_head, F)
    else:
        tl.store(typed(p_ticket, tl.int64), 0)
        if turn < length:
            store_vector(vector_at(inputs.output, i_token, i_head, C), tl.full((F.BV,), 0.0, tl.float32), F.V)


@Kernel
def draft_kernel(
    pages: Pages,
    tables: Tables,
    shares: Shares,
    inputs: Inputs,
    records: Maybe,
    records_start: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
    WARPS: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """All of a request's tokens, with no flush between them. Their updates join a longer window in registers, and the
    page stays as it is. Their records go to the request's row of `records`, or else `records_start` bytes past the
    start of its page."""
    i_request, i_head = tl.program_id(0) // F.H, tl.program_id(0) % F.H
    p_page, served = find_page(pages, i_request)
    first, length = find_tokens(shares, i_request)
    length = tl.minimum(length, LONGEST)
    if served & (length > 0):
        head = locate_head(p_page, tables, i_head, F)
        following = load_token(inputs, first, i_head, F, C)
        window = load_window(head, _window_size(max(F.MAX_PENDING + LONGEST - 1, 2)), F)
        scales = load_scales(head, F)
        p_own = records.pointer + i_request.to(tl.int64) * (LONGEST * F.H * F.RECORD.end)
        p_records = tl.where(records.present != 0, p_own, p_page + records_start)
        for turn in range(length):
            if WARPS == 1:  # As in `step_kernel`, registers matter more than waits.
                given = load_token(inputs, first + turn, i_head, F, C)
            else:
                given = following
                following = load_token(inputs, first + tl.minimum(turn + 1, length - 1), i_head, F, C)
            b_output, update = finish_token(begin_token(head, scales, window.decay, given, WARPS, F, C), window, F)
            store_vector(vector_at(inputs.output, first + turn, i_head, C), b_output, F.V)
            store_record(record_at(p_records + (turn * F.H + i_head) * F.RECORD.end, F), update, F)
            window = extended(window, update, F)
    else:
        for turn in range(length):
            store_vector(vector_at(inputs.output, first + turn, i_head, C), tl.full((F.BV,), 0.0, tl.float32), F.V)
