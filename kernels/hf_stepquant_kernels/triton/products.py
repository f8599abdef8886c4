"""Multiplying a head's codes by two vectors, one plane at a time, in int8 on the tensor cores.

The vectors' entries become integers of four int8 limbs, so the sums are exact. A field of a byte goes in where it lies,
masked but not shifted. The sums are kept in one tile for each field, with its rows in the order byte, word, block.
From one plane to the next, they are scaled to their new fields' places.
"""

import triton
import triton.language as tl

from .. import layout
from .page import PLANES, SPACING, ZERO, Head, before, load_levels, rows_at
from .tiles import inverse, largest, typed

READ_ROWS = tl.constexpr(32)  # the depth of one int8 product
ROOM = tl.constexpr(2.0**28)  # A plane's weight takes the integers up to 2³⁰.
FIRST_RUNS = tl.constexpr(tuple(layout.RUNS + layout.runs_of(plane).start for plane in layout.PLANES))
END_RUNS = tl.constexpr(tuple(layout.RUNS + layout.runs_of(plane).stop for plane in layout.PLANES))


@triton.jit
def _bytes_of(b_words: tl.tensor) -> tl.tensor:
    """int8, with two new last axes for the four bytes."""
    return tl.join(tl.join(b_words, b_words >> 16), tl.join(b_words >> 8, b_words >> 24)).to(tl.int8)


@triton.jit
def _load_bytes(
    p_rows: tl.tensor, left: tl.tensor, PLANE: tl.constexpr, FIRST: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """int8 `[bytes, rows]` for up to four words of each block, from `FIRST` on. Rows from `left` on mean nothing."""
    WORDS: tl.constexpr = min(PLANE, 4)
    i_row, i_block = tl.arange(0, READ_ROWS)[:, None, None], tl.arange(0, F.BLOCKS)[:, None]
    i_word = tl.arange(0, WORDS) + FIRST
    if F.WORD_NBYTES == 4:
        p_words = typed(p_rows, tl.int32) + ((i_row * (F.V // 32) + i_block) * PLANE + i_word)
        b_bytes = _bytes_of(tl.load(p_words, mask=(i_row < left) & (i_block < F.V // 32)))
    else:
        i_group = 4 * i_block[:, :, None] + tl.arange(0, 4)
        p_bytes = typed(p_rows, tl.int8) + (i_row[:, :, :, None] * F.BIT_NBYTES + i_group) * PLANE + i_word[:, None]
        b_bytes = tl.load(p_bytes, mask=(i_row[:, :, :, None] < left) & (i_group < F.BIT_NBYTES))
    # With the bytes of a word furthest apart, the compiler transposes whole words and then sorts them in registers.
    b_bytes = tl.permute(tl.reshape(b_bytes, (READ_ROWS, F.BLOCKS, WORDS, 4)), (3, 2, 1, 0))
    return tl.reshape(b_bytes, (4 * F.BLOCKS * WORDS, READ_ROWS))


@triton.jit
def _add_field(b_sums: tl.tensor, b_bytes: tl.tensor, b_limbs: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    if MASK < 128:
        return tl.dot(b_bytes & MASK, b_limbs, b_sums, out_dtype=tl.int32)
    else:  # The tensor cores take signed bytes, so the top field goes in less 128, and 64 goes in twice.
        b_sums = tl.dot((b_bytes ^ -128) & (MASK - 256), b_limbs, b_sums, out_dtype=tl.int32)
        b_half = tl.full(b_bytes.shape, 64, tl.int8)
        return tl.dot(b_half, b_limbs, tl.dot(b_half, b_limbs, b_sums, out_dtype=tl.int32), out_dtype=tl.int32)


@triton.jit
def _add_plane(
    head: Head, b_sums: tl.tuple, b_key: tl.tensor, b_query: tl.tensor, INDEX: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    PLANE: tl.constexpr = PLANES[INDEX]
    p_origin, end = head.planes[INDEX], tl.load(head.fields + END_RUNS[INDEX])
    for first in range(tl.load(head.fields + FIRST_RUNS[INDEX]), end, READ_ROWS):
        rows = rows_at(head, first, tl.arange(0, READ_ROWS), F)
        b_weight = tl.where(before(rows, end), 1 << (rows.bits & (PLANE - 1)), 0)
        b_whole = tl.join(tl.gather(b_key, rows.row, 0), tl.gather(b_query, rows.row, 0)) * b_weight[:, None]
        b_limbs = tl.reshape(_bytes_of((b_whole + 0x808080) ^ 0x808080), (READ_ROWS, 8))  # each from −128 to 127
        b_next: tl.tuple = ()
        for word in tl.static_range(0, PLANE, 4):
            b_bytes = _load_bytes(p_origin + first * (F.BIT_NBYTES * PLANE), end - first, PLANE, word, F)
            for field in tl.static_range(8 // PLANE):
                b_next += (_add_field(b_sums[word // 4 + field], b_bytes, b_limbs, (2**PLANE - 1) << (PLANE * field)),)
        b_sums = b_next
    return b_sums


@triton.jit
def _halve(b_sums: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    b_halves = tl.permute(tl.reshape(b_sums, (4, 2, 2 * F.BLOCKS, 8)), (0, 2, 3, 1))
    return tl.split(tl.reshape(b_halves, (8 * F.BLOCKS, 8, 2)))


@triton.jit
def multiply_codes(head: Head, b_key: tl.tensor, b_query: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The levels' products with both vectors."""
    b_spacing, b_zero = load_levels(head, SPACING, F), load_levels(head, ZERO, F)
    # A wide row's spacing is left out of the largest entry, which makes room for the weight of its upper plane.
    b_room = tl.maximum(b_spacing, 1.0) if F.WIDE else b_spacing
    key_unit, query_unit = largest(b_key * b_room) * (1 / ROOM), largest(b_query * b_room) * (1 / ROOM)
    b_key, b_query = b_key * b_spacing, b_query * b_spacing
    b_key, b_query = (b_key * inverse(key_unit)).to(tl.int32), (b_query * inverse(query_unit)).to(tl.int32)

    b_empty = tl.full((F.BV // 2, 8), 0, tl.int32)
    b_first, b_second = _add_plane(head, (b_empty, b_empty), b_key, b_query, 1, F)
    b_first, b_second = _add_plane(head, (b_first, b_second << PLANES[2]), b_key, b_query, 2, F)
    b_0, b_1 = _halve(b_first, F)
    b_2, b_3 = _halve(b_second, F)
    b_0, b_1, b_2, b_3 = _add_plane(head, (b_0, b_1 << PLANES[3], b_2, b_3 << PLANES[3]), b_key, b_query, 3, F)

    b_all = tl.reshape(tl.join(tl.join(b_0, b_2), tl.join(b_1, b_3)), (4, 2, F.BLOCKS, 2, 4, 4))
    b_all = tl.permute(b_all, (2, 0, 5, 1, 3, 4))
    i_field, i_limb = tl.arange(0, 4)[:, None, None, None], tl.arange(0, 4)
    b_worth = ((127 + 8 * i_limb - 2 * i_field) << 23).to(tl.float32, bitcast=True)
    b_key_read, b_query_read = tl.split(tl.reshape(tl.sum(b_all.to(tl.float32) * b_worth, 5), (F.BV, 2)))
    return (b_key_read - tl.sum(b_key * b_zero)) * key_unit, (b_query_read - tl.sum(b_query * b_zero)) * query_unit
