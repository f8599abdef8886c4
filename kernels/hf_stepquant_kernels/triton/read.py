"""One token for one head: read the codes once against both q and k, write the output, and record the update."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import numerics
from .page import (
    FIRST_CODED,
    Head,
    Record,
    before,
    count_groups,
    count_pending,
    load_decay,
    pivot_rows,
    row_scales,
    rows_at,
)
from .products import multiply_codes
from .tiles import GROUP, ROUNDER, add_products, inverse, largest, load_floats, load_vector, rotate, store_vector

NORM_EPS = tl.constexpr(numerics.NORM_EPS)


class Operand(NamedTuple):
    """A `[T, heads, ...]` tensor."""

    pointer: tl.tensor
    stride: tl.tensor
    head_stride: tl.tensor


class Inputs(NamedTuple):
    """`sharers` value heads have one query and key. `written` may be None."""

    query: Operand
    key: Operand
    value: Operand
    log_decay: Operand
    beta: Operand
    written: Operand
    output: Operand
    sharers: tl.constexpr
    normalize: tl.constexpr


@triton.jit
def _at(operand: Operand, i_token: tl.tensor, i_head: tl.tensor) -> tl.tensor:
    return operand.pointer + (i_token * operand.stride + i_head * operand.head_stride)


@triton.jit
def _read_pivots(head: Head, b_key: tl.tensor, b_query: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    i_column, pivots = tl.arange(0, F.BV), tl.load(head.fields + FIRST_CODED)
    b_key_read, b_query_read = tl.full((F.BV,), 0, tl.float32), tl.full((F.BV,), 0, tl.float32)
    for first in range(0, pivots, 8):
        rows = rows_at(head, first, tl.arange(0, 8), F)
        m_values = before(rows, pivots)[:, None] & (i_column < F.V)[None, :]
        b_values = load_floats(pivot_rows(head, rows, F)[:, None] + i_column[None, :], m_values)
        b_key_read += tl.sum(tl.gather(b_key, rows.row, 0)[:, None] * b_values, 0)
        b_query_read += tl.sum(tl.gather(b_query, rows.row, 0)[:, None] * b_values, 0)
    return b_key_read, b_query_read


@triton.jit
def _read_window(head: Head, b_key: tl.tensor, b_query: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys are loaded as `[parts, slots, 32]`, which gives each slot a few threads of its own to sum among."""
    pending, i_slot = count_pending(head, F), tl.arange(0, F.BP)
    i_row = 32 * tl.arange(0, F.BK // 32)[:, None, None] + tl.arange(0, 32)
    b_older = load_floats(head.keys + i_slot[:, None] * F.K + i_row, (i_slot < pending)[:, None] & (i_row < F.K))
    b_older, b_weights = tl.permute(b_older, (1, 2, 0)), load_floats(head.weights + i_slot, i_slot < pending)
    b_nothing = tl.full((F.BP, 32, 1), -0.0, tl.float32)
    b_by_key = add_products(b_nothing, b_older, tl.permute(tl.reshape(b_key, i_row.shape), (1, 2, 0)))
    b_by_query = add_products(b_nothing, b_older, tl.permute(tl.reshape(b_query, i_row.shape), (1, 2, 0)))
    b_both = tl.sum(tl.reshape(tl.join(b_by_key, b_by_query), (F.BP, 32, 2)), 1) * b_weights[:, None]

    i_column = tl.max_contiguous(tl.arange(0, F.BV), 4)[None, :]
    b_updates = load_floats(
        head.updates + i_slot[:, None] * F.V + i_column, (i_slot < pending)[:, None] & (i_column < F.V)
    )
    b_reads = add_products(
        tl.full((F.BV, 2, 1), -0.0, tl.float32), tl.trans(b_updates)[:, None, :], tl.trans(b_both)[None, :, :]
    )
    return tl.split(tl.reshape(b_reads, (F.BV, 2)))


@triton.jit
def _read_state(head: Head, b_key: tl.tensor, b_query: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    i_column, groups = tl.arange(0, F.BV), count_groups(head, F)
    b_key_read, b_query_read = tl.full((F.BV,), 0, tl.float32), tl.full((F.BV,), 0, tl.float32)
    if F.PIVOTS:
        b_key_read, b_query_read = _read_pivots(head, b_key, b_query, F)
    for group in range(groups):
        b_step = load_vector(row_scales(head, F) + group * F.K, F.K, F.BK)
        if F.CARRIES:
            b_step *= load_decay(head.decay, F)
        b_by_key, b_by_query = multiply_codes(head, b_key * b_step, b_query * b_step, F)
        b_column_scale = load_vector(head.scales, F.V, F.BV)
        if F.GROUPED:
            b_column_scale = tl.where(tl.minimum(i_column // GROUP, groups - 1) == group, b_column_scale, 0.0)
        b_key_read += b_by_key * b_column_scale
        b_query_read += b_by_query * b_column_scale

    if F.SLOTS > 0:
        b_by_key, b_by_query = _read_window(head, b_key, b_query, F)
        b_key_read, b_query_read = b_key_read + b_by_key, b_query_read + b_by_query
    return b_key_read, b_query_read


@triton.jit
def read_token(
    head: Head, inputs: Inputs, record: Record, i_token: tl.tensor, i_head: tl.tensor, F: tl.constexpr
) -> None:
    i_key_head = i_head // inputs.sharers
    b_query = load_vector(_at(inputs.query, i_token, i_key_head), F.K, F.BK)
    b_key = load_vector(_at(inputs.key, i_token, i_key_head), F.K, F.BK)
    if inputs.normalize:
        b_query *= tl.rsqrt(tl.sum(b_query * b_query) + NORM_EPS)
        b_key *= tl.rsqrt(tl.sum(b_key * b_key) + NORM_EPS)
    b_decay = tl.exp(load_decay(_at(inputs.log_decay, i_token, i_head), F))
    b_key_read, b_query_read = _read_state(head, b_key * b_decay, b_query * b_decay, F)
    if inputs.written is not None:
        b_key = load_vector(_at(inputs.written, i_token, i_key_head), F.K, F.BK)

    b_value = load_vector(_at(inputs.value, i_token, i_head), F.V, F.BV)
    if F.ROTATED:
        b_value = rotate(b_value)
    b_update = tl.load(_at(inputs.beta, i_token, i_head)).to(tl.float32) * (b_value - b_key_read)
    b_output = (b_query_read + tl.sum(b_query * b_key) * b_update) * F.K**-0.5
    if F.ROTATED:
        b_output = rotate(b_output)
    store_vector(_at(inputs.output, i_token, i_head), b_output, F.V)

    weight = 1.0
    if F.SLOTS > 0:
        weight = largest(b_update) * (1 / 127)
        weight += weight * 0.0  # NaN unless every value is finite
        if F.HALF_UPDATES:
            b_update *= inverse(weight)
        else:
            b_update = (b_update * inverse(weight) + ROUNDER).to(tl.int32, bitcast=True)
    store_vector(record.key, b_key, F.K)
    store_vector(record.update, b_update, F.V)
    store_vector(record.decay, b_decay, F.DECAYS)
    tl.store(record.weight, weight)
