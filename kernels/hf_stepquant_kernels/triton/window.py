"""Taking a record into a head: into its window, or by a flush."""

import triton
import triton.language as tl

from .fit import fit
from .page import Head, Record, count_pending, load_decay
from .source import open_page
from .tiles import load_floats, store_vector, within


@triton.jit
def _copy(
    p_target: tl.tensor, p_source: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    i_value = tl.arange(0, PADDED)
    tl.store(p_target + i_value, tl.load(p_source + i_value, mask=i_value < SIZE), mask=within(i_value, SIZE, wanted))


@triton.jit
def append(head: Head, record: Record, pending: tl.tensor, i_head: tl.tensor, F: tl.constexpr) -> None:
    i_slot, i_row, b_decay = tl.arange(0, F.BS), tl.arange(0, F.BK), load_decay(record.decay, F)
    b_carried, b_weights = load_decay(head.decay, F), load_floats(head.weights + i_slot, i_slot < pending)
    tl.debug_barrier()  # Several threads may have read one number, and one of them now changes it.
    store_vector(head.decay, b_carried * b_decay, F.DECAYS)
    if F.ROW_GATE:
        OLDER: tl.constexpr = F.SLOTS - 1
        for slot in tl.static_range(OLDER):
            p_key, m_key = head.keys + slot * F.K + i_row, within(i_row, F.K, slot < pending)
            tl.store(p_key, load_floats(p_key, m_key) * b_decay, mask=m_key)
    else:
        b_weights *= b_decay
    tl.store(
        head.weights + i_slot, tl.where(i_slot < pending, b_weights, tl.load(record.weight)), mask=i_slot <= pending
    )
    # One head of a GDN group writes the shared key, to a slot that none of them reads for this token.
    _copy(head.keys + pending * F.K, record.key, i_head % F.SHARERS == 0, F.K, F.BK)
    _copy(head.updates + pending * F.V, record.update, True, F.V, F.BV)
    tl.store(head.count, pending + 1)


@triton.jit
def flush(head: Head, record: Record, F: tl.constexpr) -> None:
    fit(head, open_page(head, record, F), F)


@triton.jit
def absorb(head: Head, record: Record, i_head: tl.tensor, F: tl.constexpr) -> None:
    if F.SLOTS == 0:
        flush(head, record, F)
    else:
        pending = count_pending(head, F)
        if pending < F.SLOTS:
            append(head, record, pending, i_head, F)
        else:
            flush(head, record, F)
