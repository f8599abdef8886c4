"""A head's window, held in registers, and the ways in which an update joins it."""

from typing import NamedTuple

import triton
import triton.language as tl

from .page import Head, Record, count_pending, load_decay
from .tiles import add_products, load_floats, load_vector, store_vector, within


class Window(NamedTuple):
    """In the page's own types, with zeros from `pending` on.

    Attributes:
        decay: That of the packed part, as the page holds it.
        weights, updates: `[size]` and `[size, BV]`.
        keys: `[parts, size, 32]`, which gives each key a few threads of its own to sum among.
    """

    pending: tl.tensor
    decay: tl.tensor
    weights: tl.tensor
    keys: tl.tensor
    updates: tl.tensor


class Update(NamedTuple):
    """The parts of a record."""

    key: tl.tensor
    update: tl.tensor
    decay: tl.tensor
    weight: tl.tensor


@triton.jit
def _in_parts(b_rows: tl.tensor) -> tl.tensor:
    return tl.reshape(b_rows, (b_rows.shape[0] // 32, 1, 32))


@triton.jit
def _key_pointers(head: Head, pending: tl.tensor, SIZE: tl.constexpr, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    i_update, i_row = tl.arange(0, SIZE)[:, None], 32 * tl.arange(0, F.BK // 32)[:, None, None] + tl.arange(0, 32)
    return head.keys + i_update * F.K + i_row, (i_update < pending) & (i_row < F.K)


@triton.jit
def load_window(head: Head, SIZE: tl.constexpr, F: tl.constexpr) -> Window:
    if F.MAX_PENDING > 0:
        pending, i_update = count_pending(head, F), tl.arange(0, SIZE)
        i_column = tl.max_contiguous(tl.arange(0, F.BV), 4)[None, :]
        m_updates = (i_update < pending)[:, None] & (i_column < F.V)
        return Window(
            pending,
            load_decay(head.decay, F),
            load_floats(head.weights + i_update, i_update < pending),
            tl.load(*_key_pointers(head, pending, SIZE, F), other=0),
            tl.load(head.updates + i_update[:, None] * F.V + i_column, mask=m_updates, other=0),
        )
    else:
        return Window(
            tl.full((), 0, tl.int32),
            tl.full((F.BK,) if F.ROW_GATE else (), 1.0, tl.float32),
            tl.full((SIZE,), 0.0, tl.float32),
            tl.full((F.BK // 32, SIZE, 32), 0.0, tl.float32),
            tl.full((SIZE, F.BV), 0.0, tl.float32),
        )


@triton.jit
def read_window(window: Window, b_key: tl.tensor, b_query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What the pending updates add to the state's products with both vectors."""
    SIZE: tl.constexpr = window.updates.shape[0]
    COLUMNS: tl.constexpr = window.updates.shape[1]
    b_older, b_nothing = tl.permute(window.keys.to(tl.float32), (1, 2, 0)), tl.full((SIZE, 32, 1), -0.0, tl.float32)
    b_by_key = add_products(b_nothing, b_older, tl.permute(_in_parts(b_key), (1, 2, 0)))
    b_by_query = add_products(b_nothing, b_older, tl.permute(_in_parts(b_query), (1, 2, 0)))
    b_both = tl.sum(tl.reshape(tl.join(b_by_key, b_by_query), (SIZE, 32, 2)), 1) * window.weights[:, None]
    b_updates = tl.trans(window.updates.to(tl.float32))[:, None, :]
    b_reads = add_products(tl.full((COLUMNS, 2, 1), -0.0, tl.float32), b_updates, tl.trans(b_both)[None, :, :])
    return tl.split(tl.reshape(b_reads, (COLUMNS, 2)))


@triton.jit
def _decayed_keys(window: Window, update: Update, F: tl.constexpr) -> tl.tensor:
    return (window.keys * _in_parts(update.decay)).to(window.keys.dtype) if F.ROW_GATE else window.keys


@triton.jit
def extended(window: Window, update: Update, F: tl.constexpr) -> Window:
    """The window after one more update, in registers alone."""
    m_new = tl.arange(0, window.weights.shape[0]) == window.pending
    return Window(
        window.pending + 1,
        window.decay * update.decay,
        tl.where(m_new, update.weight, window.weights if F.ROW_GATE else window.weights * update.decay),
        tl.where(m_new[:, None], _in_parts(update.key.to(window.keys.dtype)), _decayed_keys(window, update, F)),
        tl.where(m_new[:, None], update.update.to(window.updates.dtype)[None, :], window.updates),
    )


@triton.jit
def append(head: Head, window: Window, update: Update, i_head: tl.tensor, F: tl.constexpr) -> None:
    """Add an update to the page's window, which must have room."""
    i_update, i_row, pending = tl.arange(0, window.weights.shape[0]), tl.arange(0, F.BK), window.pending
    after = extended(window, update, F)
    tl.debug_barrier()  # Several threads may have read one number, and one of them now changes it.
    tl.store(head.count, after.pending)
    store_vector(head.decay, after.decay, F.DECAYS)
    tl.store(head.weights + i_update, after.weights, mask=i_update <= pending)
    if F.ROW_GATE:
        p_older, m_older = _key_pointers(head, pending, window.weights.shape[0], F)
        tl.store(p_older, _decayed_keys(window, update, F), mask=m_older)
    # One head of a GDN group writes the shared key, to a place that none of them reads for this token.
    tl.store(head.keys + pending * F.K + i_row, update.key, mask=within(i_row, F.K, i_head % F.SHARERS == 0))
    store_vector(head.updates + pending * F.V, update.update, F.V)


@triton.jit
def store_record(record: Record, update: Update, F: tl.constexpr) -> None:
    store_vector(record.key, update.key, F.K)
    store_vector(record.update, update.update, F.V)
    store_vector(record.decay, update.decay, F.DECAYS)
    tl.store(record.weight, update.weight)


@triton.jit
def load_record(record: Record, F: tl.constexpr) -> Update:
    b_key, b_update = load_vector(record.key, F.K, F.BK), load_vector(record.update, F.V, F.BV)
    return Update(b_key, b_update, load_decay(record.decay, F), tl.load(record.weight))
