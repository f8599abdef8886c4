"""The kernels: which head, page and tokens a program has. The work itself is in the other modules."""

from typing import NamedTuple

import triton
import triton.language as tl

from .absorb import absorb
from .fit import fit
from .page import Tables, locate_head, locate_record, tile_at
from .read import Inputs, read_token
from .source import Dense, dense_slots, load_tile, open_page
from .tiles import rotate, typed, within

COPY_WORDS = tl.constexpr(4096)
# These change from call to call, and no value of theirs is worth a compilation of its own.
_jit = triton.jit(do_not_specialize=["pool_size", "padding", "tokens", "share", "words"])


class Pages(NamedTuple):
    pointer: tl.tensor
    stride: tl.tensor


class Batch(NamedTuple):
    """The tensors of `Requests`, and the number of records to commit for each. Any may be None."""

    slots: tl.tensor
    starts: tl.tensor
    fresh: tl.tensor
    accepted: tl.tensor


@triton.jit
def _slot_of(
    batch: Batch, i_request: tl.tensor, pool_size: tl.tensor, padding: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The request's slot, and whether it has a page."""
    slot = i_request if batch.slots is None else tl.load(batch.slots + i_request).to(tl.int64)
    return slot, (slot >= 0) & (slot < pool_size) & (slot != padding)


@triton.jit
def _tokens_of(batch: Batch, i_request: tl.tensor, tokens: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The request's first token, and how many it has."""
    first, length = i_request * share, share
    if batch.starts is not None:
        first = tl.maximum(tl.minimum(tl.load(batch.starts + i_request).to(tl.int64), tokens), 0)
        length = tl.maximum(tl.minimum(tl.load(batch.starts + i_request + 1), tokens), 0) - first
    if batch.accepted is not None:
        length = tl.minimum(length, tl.maximum(tl.load(batch.accepted + i_request), 0))
    return first, length.to(tl.int32)


@_jit
def token_kernel(
    pages: Pages,
    tables: Tables,
    batch: Batch,
    pool_size: tl.tensor,
    padding: tl.tensor,
    inputs: Inputs,
    p_records: tl.tensor,
    F: tl.constexpr,
    READS: tl.constexpr = True,
) -> None:
    """One token a request and one head a program. It either reads the `inputs` or absorbs the records."""
    i_request, i_head = (tl.program_id(0) // F.H).to(tl.int64), tl.program_id(0) % F.H
    slot, served = _slot_of(batch, i_request, pool_size, padding)
    if batch.accepted is not None:
        served &= tl.load(batch.accepted + i_request) > 0
    if served:
        head = locate_head(pages.pointer + slot * pages.stride, tables, i_head, F)
        record = locate_record(p_records, i_request, i_head, F)
        if READS:
            read_token(head, inputs, record, i_request, i_head, F)
        else:
            absorb(head, record, i_head, F)


@_jit
def run_kernel(
    pages: Pages,
    tables: Tables,
    batch: Batch,
    pool_size: tl.tensor,
    padding: tl.tensor,
    inputs: Inputs,
    p_records: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    F: tl.constexpr,
    READS: tl.constexpr = True,
    DRAFTS: tl.constexpr = False,
) -> None:
    """Any number of tokens. A program has the heads that share their pending keys, and all of them take one token
    before any takes the next. With `DRAFTS`, `pages` are copies in the order of the requests."""
    SPANS: tl.constexpr = F.H // F.SHARERS
    i_request, i_owner = (tl.program_id(0) // SPANS).to(tl.int64), tl.program_id(0) % SPANS * F.SHARERS
    slot, served = _slot_of(batch, i_request, pool_size, padding)
    p_page = pages.pointer + (i_request if DRAFTS else slot) * pages.stride
    first, length = _tokens_of(batch, i_request, tokens, share)
    # What the compiler would hoist out of this loop does not fit in the registers.
    for turn in tl.range(tl.where(served, length, 0) * F.SHARERS, disable_licm=True):
        i_token, i_head = first + turn // F.SHARERS, i_owner + turn % F.SHARERS
        head, record = locate_head(p_page, tables, i_head, F), locate_record(p_records, i_token, i_head, F)
        if READS:
            read_token(head, inputs, record, i_token, i_head, F)
            tl.debug_barrier()
        if turn < (length - DRAFTS) * F.SHARERS:  # No draft follows the last, so its update need not reach the copy.
            absorb(head, record, i_head, F)
        tl.debug_barrier()


@_jit
def copy_kernel(
    pages: Pages, copies: Pages, batch: Batch, pool_size: tl.tensor, padding: tl.tensor, words: tl.tensor
) -> None:
    """Copy each request's page, with zeros for a fresh one. With no `copies`, clear the fresh pages in place."""
    i_request, i_word = tl.program_id(0).to(tl.int64), tl.program_id(1) * COPY_WORDS + tl.arange(0, COPY_WORDS)
    slot, served = _slot_of(batch, i_request, pool_size, padding)
    p_words, words = typed(pages.pointer + slot * pages.stride, tl.int32) + i_word, tl.where(served, words, 0)
    fresh = 0 if batch.fresh is None else tl.load(batch.fresh + i_request)
    if copies is None:
        tl.store(p_words, 0, mask=within(i_word, words, fresh != 0))
    else:
        b_words = tl.load(p_words, mask=within(i_word, words, fresh == 0), other=0)
        tl.store(typed(copies.pointer + i_request * copies.stride, tl.int32) + i_word, b_words, mask=i_word < words)


@_jit
def dense_kernel(
    pages: Pages,
    tables: Tables,
    batch: Batch,
    pool_size: tl.tensor,
    padding: tl.tensor,
    p_state: tl.tensor,
    F: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """Pack or unpack one head. Unpacking leaves the state of a fresh request as it finds it."""
    i_request, i_head = (tl.program_id(0) // F.H).to(tl.int64), tl.program_id(0) % F.H
    slot, served = _slot_of(batch, i_request, pool_size, padding)
    if not PACK and batch.fresh is not None:
        served &= tl.load(batch.fresh + i_request) == 0
    if served:
        head = locate_head(pages.pointer + slot * pages.stride, tables, i_head, F)
        p_values = p_state + tl.program_id(0).to(tl.int64) * (F.K * F.V)
        if PACK:
            fit(head, Dense(p_values, 1.0, 1.0), F)
        else:
            source = open_page(head, (), F)
            for first in range(0, F.K, F.ROWS):
                rows = tile_at(head, first, F)
                b_state = load_tile(head, source, rows, F) * source.unit
                if F.ROTATED:
                    b_state = rotate(b_state)
                p_rows, m_rows = dense_slots(p_values, rows, F)
                tl.store(p_rows, b_state, mask=m_rows)
