"""Pack and flush, which hold a whole head on chip, and unpack, which takes `BK` of its rows at a time."""

import triton
import triton.language as tl

from .. import layout
from .fit import fit_columns, fit_paper, nearest_codes, project, to_half
from .page import (
    HEAD_FIELDS,
    IMPACT,
    PIVOT,
    REACH,
    SPACING,
    ZERO,
    by_column,
    inverse,
    load_by_row,
    load_codes,
    load_floats,
    locate_rows,
    locate_window,
    pivot_slots,
    rotate,
    row_scale_slots,
    store_codes,
    typed,
)

CARRY_ABOVE, ROUNDING_VARIANCE = tl.constexpr(layout.CARRY_ABOVE), tl.constexpr(layout.ROUNDING_VARIANCE)


@triton.jit
def rewrite_kernel(
    p_pages: tl.tensor,
    p_floats: tl.tensor,
    p_table: tl.tensor,
    p_levels: tl.tensor,
    p_heads: tl.tensor,
    page_nbytes: tl.tensor,
    H: tl.constexpr,
    SHARERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    Q: tl.constexpr,
    SLOTS: tl.constexpr,
    ROW_GATE: tl.constexpr,
    PIVOTS: tl.constexpr,
    ROTATED: tl.constexpr,
    ALIGN: tl.constexpr,
    DECAY_AT: tl.constexpr,
    WEIGHTS_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    UPDATES_AT: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    BG: tl.constexpr,
    BS: tl.constexpr,
    RUN: tl.constexpr,
    READOUT: tl.constexpr,
    FROM_PAGE: tl.constexpr,
    TO_PAGE: tl.constexpr,
) -> None:
    """`p_floats` is the dense state. A flush goes from page to page, and there it is the scratch."""
    i_item = tl.program_id(0).to(tl.int64)
    i_head = tl.program_id(0) % H
    p_page = p_pages + i_item // H * page_nbytes
    p_count, p_decay, p_weights, p_keys, p_updates = locate_window(
        p_page, i_head, DECAY_AT, WEIGHTS_AT, KEYS_AT, UPDATES_AT, SHARERS, K, V, SLOTS, ROW_GATE
    )
    if FROM_PAGE and SLOTS > 0:
        pending = tl.load(p_count)
        if TO_PAGE:  # noqa: SIM102 (the outer test is settled at compile time)
            if pending <= SLOTS:
                return

    i_row, i_column = tl.arange(0, BK), tl.arange(0, BV)
    if not TO_PAGE:
        i_row += tl.program_id(1) * BK
    m_row, m_column = i_row < K, i_column < V
    p_dense = p_floats + i_item * K * V + i_row[:, None] * V + i_column[None, :]
    m_dense = m_row[:, None] & m_column[None, :]
    p_rows, b_bits = locate_rows(p_page, p_table + i_head * 3 * K, i_row, K, ALIGN)
    p_pivot, m_pivot = pivot_slots(p_rows, b_bits, V, BV)
    p_scales = typed(p_page + tl.load(p_heads + HEAD_FIELDS * i_head) // ALIGN * ALIGN, tl.float16)
    groups = tl.load(p_heads + HEAD_FIELDS * i_head + 1)
    p_row_scale, m_row_scale = row_scale_slots(p_scales, groups, i_row, K, V, BG)
    p_column_scale, m_column_scale = p_scales + i_column[None, :], i_column[None, :] < tl.where(groups > 0, V, 0)
    p_levels += i_head * 4 * K + i_row
    b_zero = load_floats(p_levels + ZERO * K, m_row)[:, None]
    b_spacing = load_floats(p_levels + SPACING * K, m_row)[:, None]

    if FROM_PAGE:
        b_decay = tl.full((BK,), 1.0, tl.float32)
        if TO_PAGE:
            p_floats += i_item * (2 * K + V)
            b_decay = load_floats(p_floats + K + i_row, m_row)
        b_old_decay = b_decay[:, None]
        if SLOTS > 0:
            b_old_decay *= load_by_row(p_decay, i_row, K, ROW_GATE)[:, None]
        b_old_rows = load_floats(p_row_scale, m_row_scale) * b_old_decay
        b_old_columns = load_floats(p_column_scale, m_column_scale)
        b_old_step = by_column(b_old_rows * b_spacing, BV)
        b_state = (load_codes(p_rows, b_bits, Q, BV, RUN) - b_zero) * b_old_step * b_old_columns
        if PIVOTS:
            b_state += load_floats(p_pivot, m_pivot) * b_decay[:, None]
        # Positive for a row that has changed by less than its rounding error.
        b_margin = b_old_rows * b_old_rows * (ROUNDING_VARIANCE * tl.sum(b_old_columns * b_old_columns))
        if SLOTS > 0:
            i_slot = tl.arange(0, BS)
            m_slot = i_slot < tl.minimum(pending, SLOTS)
            b_keys = load_floats(p_keys + i_slot[None, :] * K + i_row[:, None], m_slot[None, :] & m_row[:, None])
            b_keys *= b_decay[:, None] * load_floats(p_weights + i_slot, m_slot)[None, :]
            b_updates = load_floats(p_updates + i_slot[:, None] * V + i_column, m_slot[:, None] & m_column[None, :])
            b_margin -= tl.sum(b_keys * b_keys * tl.sum(b_updates * b_updates, 1)[None, :], 1, keep_dims=True)
            # TF32 holds an int8 update exactly, and a key in two parts.
            b_leading = (b_keys.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
            b_window = tl.dot(b_keys - b_leading, b_updates, input_precision="tf32")
            b_state += tl.dot(b_leading, b_updates, b_window, input_precision="tf32")
        if TO_PAGE:
            b_key, b_update = load_floats(p_floats + i_row, m_row), load_floats(p_floats + 2 * K + i_column, m_column)
            b_state += b_key[:, None] * b_update[None, :]
            b_margin -= (b_key * b_key * tl.sum(b_update * b_update))[:, None]
    else:
        b_state = load_floats(p_dense, m_dense)
    if ROTATED and FROM_PAGE != TO_PAGE:
        b_state = rotate(b_state)

    if TO_PAGE:
        tl.debug_barrier()  # Every thread has read the page before any overwrites it.
        if PIVOTS:
            tl.store(p_pivot, to_half(b_state).to(tl.float16), mask=m_pivot)
            b_state = tl.where(b_bits[:, None] == PIVOT, 0.0, b_state)
        b_top = ((1 << b_bits) - 1).to(tl.float32)[:, None]
        b_reach = tl.load(p_levels + REACH * K, mask=m_row, other=1)[:, None]
        b_new_decay = tl.full((BK, 1), 1.0, tl.float32)
        if READOUT:
            b_column_scale = fit_columns(b_state, K, V)
            if FROM_PAGE:
                quiet = tl.sum(b_margin) > 0
                b_column_scale = tl.where(quiet, b_old_columns, b_column_scale)
            b_step = tl.max(tl.abs(b_state) * inverse(b_column_scale), 1, keep_dims=True) / b_reach
            if FROM_PAGE:
                b_step = tl.where(quiet, tl.where(b_margin > 0, b_old_rows, b_step), b_step)
                if SLOTS > 0:
                    b_new_decay = tl.where(quiet, tl.where(b_old_decay > CARRY_ABOVE, b_old_decay, 1.0), 1.0)
            b_codes = nearest_codes(b_state, b_step, b_column_scale, b_zero, b_top)
            b_row_scale = to_half(project(b_state, (b_codes - b_zero) * b_column_scale) / b_new_decay)
        else:
            b_impact = tl.load(p_levels + IMPACT * K, mask=m_row, other=1)[:, None]
            b_row_scale, b_column_scale = fit_paper(b_state, b_zero, b_top, b_spacing, b_reach, b_impact, groups, V, BG)
            b_codes = nearest_codes(b_state, b_row_scale * b_spacing, b_column_scale, b_zero, b_top)
        store_codes(p_rows, b_bits, b_codes, Q, BV, RUN)
        tl.store(p_row_scale, b_row_scale.to(tl.float16), mask=m_row_scale & (tl.arange(0, BG)[None, :] < groups))
        tl.store(p_column_scale, b_column_scale.to(tl.float16), mask=m_column_scale)
        if SLOTS > 0:
            tl.store(p_count, 0)
            tl.store(p_decay + i_row[:, None], b_new_decay, mask=i_row[:, None] < (K if ROW_GATE else 1))
    else:
        tl.store(p_dense, b_state, mask=m_dense)
