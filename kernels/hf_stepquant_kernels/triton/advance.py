"""One token for one head: read the codes once against both q and k, and record the update."""

import triton
import triton.language as tl

from .. import layout
from .page import (
    GROUP,
    HEAD_FIELDS,
    PIVOT,
    SPACING,
    ZERO,
    inverse,
    load_by_row,
    load_floats,
    load_swapped_halves,
    locate_rows,
    locate_window,
    nearest,
    pivot_slots,
    rotate,
    row_scale_slots,
    swap,
    typed,
)

NORM_EPS = tl.constexpr(layout.NORM_EPS)
HALF_ROOM = tl.constexpr(16384.0)  # the largest coefficient, near the top of FP16's range


@triton.jit
def _to_int8(b_x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Codes and their scale, which is NaN unless every value is finite."""
    scale = tl.max(tl.abs(b_x)) / 127 + tl.sum(b_x * 0.0)
    return nearest(b_x * inverse(scale), -127.0, 127.0).to(tl.int8), scale


@triton.jit
def step_kernel(
    p_pages: tl.tensor,
    p_scratch: tl.tensor,
    p_table: tl.tensor,
    p_levels: tl.tensor,
    p_heads: tl.tensor,
    page_nbytes: tl.tensor,
    p_query: tl.tensor,
    p_key: tl.tensor,
    p_value: tl.tensor,
    p_log_decay: tl.tensor,
    p_beta: tl.tensor,
    p_output: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    log_decay_stride: tl.tensor,
    log_decay_head_stride: tl.tensor,
    beta_stride: tl.tensor,
    beta_head_stride: tl.tensor,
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
    BR: tl.constexpr,
    INPUT_SHARERS: tl.constexpr,
) -> None:
    i_item = tl.program_id(0).to(tl.int64)
    i_request, i_head = i_item // H, tl.program_id(0) % H
    i_key, i_column = tl.arange(0, BK), tl.arange(0, BV)
    m_key, m_column = i_key < K, i_column < V
    p_page = p_pages + i_request * page_nbytes
    p_table, p_levels = p_table + i_head * 3 * K, p_levels + i_head * 4 * K
    p_scales = typed(p_page + tl.load(p_heads + HEAD_FIELDS * i_head) // ALIGN * ALIGN, tl.float16)
    groups = tl.load(p_heads + HEAD_FIELDS * i_head + 1)
    p_count, p_decay, p_weights, p_keys, p_updates = locate_window(
        p_page, i_head, DECAY_AT, WEIGHTS_AT, KEYS_AT, UPDATES_AT, SHARERS, K, V, SLOTS, ROW_GATE
    )
    i_wide_head = i_item % H
    p_query += i_request * query_stride + i_wide_head // INPUT_SHARERS * query_head_stride
    p_key += i_request * key_stride + i_wide_head // INPUT_SHARERS * key_head_stride
    p_value += i_request * value_stride + i_wide_head * value_head_stride
    p_log_decay += i_request * log_decay_stride + i_wide_head * log_decay_head_stride
    p_beta += i_request * beta_stride + i_wide_head * beta_head_stride

    b_query, b_key = load_floats(p_query + i_key, m_key), load_floats(p_key + i_key, m_key)
    query_factor = tl.rsqrt((tl.sum(b_query * b_query) + NORM_EPS) * K)
    key_factor = tl.rsqrt(tl.sum(b_key * b_key) + NORM_EPS)
    b_query, b_key = b_query * query_factor, b_key * key_factor
    b_decay = tl.exp(load_by_row(p_log_decay, i_key, K, ROW_GATE))

    # The rows meet q and k in a product on the tensor cores, where levels and pivots are exact in FP16. Every other
    # factor of a row folds into its coefficients, which go in as two FP16 halves, scaled to fill that type's range.
    # Row `8 g + 4 p + 2 h + s` of the product is for column group g, pivots or not, half h, and k or q.
    BM: tl.constexpr = max(16, 8 * BG)
    i_probe = tl.arange(0, BM)[:, None]
    m_query, m_remainder, m_pivots = (i_probe & 1) != 0, (i_probe & 2) != 0, (i_probe & 4) != 0
    b_page_decay = b_decay
    if SLOTS > 0:
        b_page_decay *= load_by_row(p_decay, i_key, K, ROW_GATE)
    p_row_scale, m_row_scale = row_scale_slots(p_scales, groups, i_key, K, V, BG)
    b_size = b_page_decay * (tl.abs(b_key) + tl.abs(b_query))
    b_size *= tl.max(tl.abs(load_floats(p_row_scale, m_row_scale)), 1) * load_floats(
        p_levels + SPACING * K + i_key, m_key
    )
    unit = tl.max(b_size) / HALF_ROOM
    b_sums, b_offsets = tl.zeros((BM, BV), tl.float32), tl.zeros((BM, BR), tl.float32)
    for first in tl.static_range(0, K, BR):
        i_row = first + tl.arange(0, BR)
        m_row = i_row < K
        p_rows, b_bits = locate_rows(p_page, p_table, i_row, K, ALIGN)
        b_zero = load_floats(p_levels + ZERO * K + i_row, m_row)
        b_whole_zero = tl.floor(b_zero)
        b_values = load_swapped_halves(p_rows, b_bits, Q, BV) - (1024 + b_whole_zero).to(tl.float16)[:, None]

        b_retained = tl.exp(load_by_row(p_log_decay, i_row, K, ROW_GATE))
        if SLOTS > 0:
            b_retained *= load_by_row(p_decay, i_row, K, ROW_GATE)
        b_by_key = load_floats(p_key + i_row, m_row) * key_factor * b_retained
        b_by_query = load_floats(p_query + i_row, m_row) * query_factor * b_retained
        i_group = tl.minimum(i_probe >> 3, groups - 1) if BG > 1 else tl.minimum(tl.zeros((1, 1), tl.int32), groups - 1)
        b_step = load_floats(p_scales + V + i_group * K + i_row[None, :], m_row[None, :] & (i_group >= 0))
        b_step *= (load_floats(p_levels + SPACING * K + i_row, m_row) * inverse(unit))[None, :]
        if PIVOTS:
            p_pivot, m_pivot = pivot_slots(p_rows, b_bits, V, BV)
            b_values += swap(tl.load(p_pivot, mask=m_pivot, other=0))
            b_step = tl.where(m_pivots, tl.where(b_bits[None, :] == PIVOT, HALF_ROOM, 0.0), b_step)
        b_exact = tl.where(m_query, b_by_query[None, :], b_by_key[None, :]) * b_step
        b_first_half = b_exact.to(tl.float16)
        b_sums = tl.dot(tl.where(m_remainder, (b_exact - b_first_half).to(tl.float16), b_first_half), b_values, b_sums)
        b_offsets += b_exact * (b_zero - b_whole_zero)[None, :]

    b_sums -= tl.where(m_remainder, 0.0, tl.sum(b_offsets, 1, keep_dims=True))
    b_column_scale = load_floats(p_scales + i_column, i_column < tl.where(groups > 0, V, 0)) * unit
    m_group = (i_probe >> 3) == (i_column[None, :] // GROUP if BG > 1 else 0)
    if PIVOTS:
        b_sums *= tl.where(m_pivots, 1 / HALF_ROOM, swap(b_column_scale)[None, :])
    else:
        m_group &= ~m_pivots
    b_reads = tl.sum(tl.reshape(tl.where(m_group, b_sums, 0.0), (BM // 2, 2, BV)), 0)
    b_key_read, b_query_read = tl.split(tl.permute(swap(b_reads), (1, 0)))
    if not PIVOTS:
        b_key_read, b_query_read = b_key_read * b_column_scale, b_query_read * b_column_scale

    pending = 0
    if SLOTS > 0:
        pending = tl.maximum(tl.minimum(tl.load(p_count), SLOTS), 0)
        i_slot = tl.arange(0, BS)
        m_slot = i_slot < pending
        p_older, m_older = p_keys + i_slot[:, None] * K + i_key[None, :], m_slot[:, None] & m_key[None, :]
        b_older = load_floats(p_older, m_older) * b_decay[None, :]
        b_weights = load_floats(p_weights + i_slot, m_slot)
        b_updates = load_floats(
            p_updates + i_slot[:, None] * V + i_column[None, :], m_slot[:, None] & m_column[None, :]
        )
        b_key_read += tl.sum((b_weights * tl.sum(b_older * b_key[None, :], 1))[:, None] * b_updates, 0)
        b_query_read += tl.sum((b_weights * tl.sum(b_older * b_query[None, :], 1))[:, None] * b_updates, 0)

    b_value = load_floats(p_value + i_column, m_column)
    if ROTATED:
        b_value = rotate(b_value)
    b_update = tl.load(p_beta).to(tl.float32) * (b_value - b_key_read)
    b_output = b_query_read + tl.sum(b_query * b_key) * b_update
    if ROTATED:
        b_output = rotate(b_output)
    tl.store(p_output + i_item * V + i_column, b_output.to(p_output.dtype.element_ty), mask=m_column)

    if SLOTS > 0:
        tl.debug_barrier()  # Every thread has read the window before any changes it.
        tl.store(p_count, pending + 1)
        if pending < SLOTS:
            b_update_codes, weight = _to_int8(b_update)
            tl.store(p_updates + pending * V + i_column, b_update_codes, mask=m_column)
            tl.store(p_decay + i_key, b_page_decay, mask=i_key < (K if ROW_GATE else 1))
            if ROW_GATE:
                tl.store(p_older, b_older.to(tl.float16), mask=m_older)
            else:
                tl.store(p_weights + i_slot, b_weights * tl.exp(tl.load(p_log_decay).to(tl.float32)), mask=m_slot)
            # One head of a GDN group writes the shared key, to a slot that none of them reads in this launch.
            if i_head % (1 if ROW_GATE else SHARERS) == 0:
                tl.store(p_keys + pending * K + i_key, b_key.to(tl.float16), mask=m_key)
            tl.store(p_weights + pending, weight)
    if pending == SLOTS:
        p_scratch += i_item * (2 * K + V)
        tl.store(p_scratch + i_key, b_key, mask=m_key)
        tl.store(p_scratch + K + i_key, b_decay, mask=m_key)
        tl.store(p_scratch + 2 * K + i_column, b_update, mask=m_column)
