"""One token for one head: read the state against the key and the query, and work out the output and the update."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import numerics
from ..page import FIRST_CODED, Head, before, count_groups, pivot_rows, row_scales, rows_at
from ..tiles import GROUP, ROUNDER, inverse, largest, load_floats, load_vector, rotate, within
from ..window import Update, Window, read_window
from .inputs import Given, decay_and_beta
from .products import Levels, load_plane_levels, multiply_codes

NORM_EPS = tl.constexpr(numerics.NORM_EPS)


class Scales(NamedTuple):
    """What turns a head's codes into values. `rows` are the scales of the first group."""

    levels: Levels
    rows: tl.tensor
    columns: tl.tensor


class Begun(NamedTuple):
    """A token that has yet to read the window.

    Attributes:
        key, query: Each times the token's decay.
        key_read, query_read: Their products with the packed part.
        overlap: The product of the query and the written key.
    """

    key: tl.tensor
    query: tl.tensor
    key_read: tl.tensor
    query_read: tl.tensor
    written: tl.tensor
    value: tl.tensor
    gains: tl.tensor
    overlap: tl.tensor
    decay: tl.tensor
    beta: tl.tensor
    skip: tl.tensor


@triton.jit
def load_scales(head: Head, F: tl.constexpr) -> Scales:
    i_row, i_column, has_scales = tl.arange(0, F.BK), tl.arange(0, F.BV), count_groups(head, F) > 0
    b_rows = 1.0
    if not F.FP32_SCALES:  # Those are the window's decay.
        b_rows = load_floats(row_scales(head, F) + i_row, within(i_row, F.K, has_scales))
    b_columns = load_floats(head.scales + i_column, within(i_column, F.V, has_scales))
    return Scales(load_plane_levels(head, F), b_rows, b_columns)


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
def _read_packed(
    head: Head, scales: Scales, b_key: tl.tensor, b_query: tl.tensor, WARPS: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if F.GROUPED:
        b_key_read, b_query_read = tl.full((F.BV,), 0, tl.float32), tl.full((F.BV,), 0, tl.float32)
        for group in range(count_groups(head, F)):
            b_step = load_vector(row_scales(head, F) + group * F.K, F.K, F.BK)
            b_by_key, b_by_query = multiply_codes(head, scales.levels, b_key * b_step, b_query * b_step, WARPS, F)
            m_group = tl.arange(0, F.BV) >= group * GROUP
            b_key_read, b_query_read = (
                tl.where(m_group, b_by_key, b_key_read),
                tl.where(m_group, b_by_query, b_query_read),
            )
    else:
        b_step = scales.rows
        b_key_read, b_query_read = multiply_codes(head, scales.levels, b_key * b_step, b_query * b_step, WARPS, F)
    b_key_read, b_query_read = b_key_read * scales.columns, b_query_read * scales.columns
    if F.PIVOTS:
        b_by_key, b_by_query = _read_pivots(head, b_key, b_query, F)
        b_key_read, b_query_read = b_key_read + b_by_key, b_query_read + b_by_query
    return b_key_read, b_query_read


@triton.jit
def begin_token(
    head: Head,
    scales: Scales,
    b_carried: tl.tensor,
    given: Given,
    WARPS: tl.constexpr,
    F: tl.constexpr,
    C: tl.constexpr,
) -> Begun:
    """Read the packed part, whose decay so far is `b_carried`."""
    b_query, b_key, b_written = given.query, given.key, given.written
    if C.UNIT_KEYS and not C.BASIS:
        b_query *= tl.rsqrt(tl.sum(b_query * b_query) + NORM_EPS)
        b_key *= tl.rsqrt(tl.sum(b_key * b_key) + NORM_EPS)
        b_written = b_key
    overlap = tl.sum(b_query * b_written)
    if not F.ERASES:  # The key reads nothing. With the query in its place, the compiler drops the work for it.
        b_key = b_query
    b_decay, beta = decay_and_beta(given, F, C)
    b_key, b_query = b_key * b_decay, b_query * b_decay
    b_key_read, b_query_read = _read_packed(head, scales, b_key * b_carried, b_query * b_carried, WARPS, F)
    b_reads = b_key, b_query, b_key_read, b_query_read
    return Begun(*b_reads, b_written, given.value, given.gains, overlap, b_decay, beta, given.skip)


@triton.jit
def finish_token(begun: Begun, window: Window, F: tl.constexpr) -> tuple[tl.tensor, Update]:
    """The output, and the update as the page will take it."""
    b_key_read, b_query_read = begun.key_read, begun.query_read
    if F.MAX_PENDING > 0 or window.weights.shape[0] > 1:
        b_by_key, b_by_query = read_window(window, begun.key, begun.query)
        b_key_read, b_query_read = b_key_read + b_by_key, b_query_read + b_by_query
    b_value = begun.value * begun.gains
    if F.ROTATED:
        b_value = rotate(b_value)
    b_update = begun.beta * (b_value - b_key_read if F.ERASES else b_value)
    b_output = (b_query_read + begun.overlap * b_update) * (F.K**-0.5 if F.SCALES_QUERY else 1.0)
    if F.ROTATED:
        b_output = rotate(b_output)
    b_root = tl.rsqrt(begun.gains)  # Squaring this takes far fewer instructions than a division.
    b_output *= b_root * b_root
    if F.TIME_STEP_GATES:
        b_output += begun.skip * begun.value

    weight = 1.0
    if F.MAX_PENDING > 0:
        weight = largest(b_update) * (1 / 127)
        weight += weight * 0.0  # NaN unless every value is finite
        b_update *= inverse(weight)
        if not F.HALF_UPDATES:
            b_update = (b_update + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    return b_output, Update(begun.written, b_update, begun.decay, weight)
