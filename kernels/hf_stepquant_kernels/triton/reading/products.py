"""Multiplying a head's codes by two vectors, one plane at a time, in int8 on the tensor cores.

The vectors' entries become integers of four int8 limbs, so the sums are exact. A field of a byte goes in where it lies,
masked but not shifted. The sums are kept in one tile for each field, with its rows in the order byte, word, block.
From one plane to the next, they are scaled to their new fields' places.

Each warp takes 32 rows of a plane at a time, and has its own sums, which are the first axis of every tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import layout
from ..page import PLANE_COUNT, PLANES, SPACING, ZERO, Head, before, load_levels, rows_at
from ..tiles import inverse, largest, takes_ptx, typed

READ_ROWS = tl.constexpr(32)  # the depth of one int8 product
ROOM = tl.constexpr(2.0**28)  # A plane's weight takes the integers up to 2³⁰.
FIRST_RUNS = tl.constexpr(tuple(layout.RUNS + layout.runs_of(plane).start for plane in layout.PLANES))
END_RUNS = tl.constexpr(tuple(layout.RUNS + layout.runs_of(plane).stop for plane in layout.PLANES))


class Levels(NamedTuple):
    """Each row's zero code and spacing, and for each plane its first position and the one after its last."""

    zero: tl.tensor
    spacing: tl.tensor
    bounds: tl.tuple


@triton.jit
def load_plane_levels(head: Head, F: tl.constexpr) -> Levels:
    bounds: tl.tuple = ()
    for index in tl.static_range(PLANE_COUNT):
        bounds += ((tl.load(head.fields + FIRST_RUNS[index]), tl.load(head.fields + END_RUNS[index])),)
    return Levels(load_levels(head, ZERO, F), load_levels(head, SPACING, F), bounds)


@triton.jit
def _bytes_of(b_words: tl.tensor) -> tl.tensor:
    """int8, with two new last axes for the four bytes."""
    return tl.join(tl.join(b_words, b_words >> 16), tl.join(b_words >> 8, b_words >> 24)).to(tl.int8)


@triton.jit
def _load_bytes(
    p_rows: tl.tensor, left: tl.tensor, PLANE: tl.constexpr, FIRST: tl.constexpr, WARPS: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """int8 `[warps, bytes, rows]` for up to four words of each block, from `FIRST` on. Only `left` rows count."""
    WORDS: tl.constexpr = min(PLANE, 4)
    i_row, i_block = tl.arange(0, WARPS * READ_ROWS)[:, None, None], tl.arange(0, F.BLOCKS)[:, None]
    i_word = tl.arange(0, WORDS) + FIRST
    if F.WORD_NBYTES == 4:
        p_words = typed(p_rows, tl.int32) + ((i_row * (F.V // 32) + i_block) * PLANE + i_word)
        b_bytes = _bytes_of(tl.load(p_words, mask=(i_row < left) & (i_block < F.V // 32)))
    else:
        i_group = 4 * i_block[:, :, None] + tl.arange(0, 4)
        p_bytes = typed(p_rows, tl.int8) + (i_row[:, :, :, None] * F.BIT_NBYTES + i_group) * PLANE + i_word[:, None]
        b_bytes = tl.load(p_bytes, mask=(i_row[:, :, :, None] < left) & (i_group < F.BIT_NBYTES))
    # With the bytes of a word furthest apart, the compiler transposes whole words and then sorts them in registers.
    b_bytes = tl.permute(tl.reshape(b_bytes, (WARPS, READ_ROWS, F.BLOCKS, WORDS, 4)), (0, 4, 3, 2, 1))
    return tl.reshape(b_bytes, (WARPS, 4 * F.BLOCKS * WORDS, READ_ROWS))


@triton.constexpr_function
def _masking(mask: int) -> str:
    return f"lop3.b32 $0, $1, {(mask & 128) * 0x01010101}, {mask * 0x01010101}, 0x28;"  # 0x28 is (a ^ b) & c


@triton.jit
def _field(b_bytes: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The bytes' masked bits, less 128 if the top bit is among them."""
    if takes_ptx():  # Triton 3.8 would mask the bytes one at a time, which nearly doubles a step.
        return tl.inline_asm_elementwise(_masking(MASK), "=r,r", [b_bytes], tl.int8, is_pure=True, pack=4)
    else:
        return b_bytes & MASK if MASK < 128 else (b_bytes ^ -128) & (MASK - 256)


@triton.jit
def _add_field(b_sums: tl.tensor, b_bytes: tl.tensor, b_limbs: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    b_sums = tl.dot(_field(b_bytes, MASK), b_limbs, b_sums, out_dtype=tl.int32)
    if MASK >= 128:  # The tensor cores take signed bytes, so 128 is put back as twice 64.
        b_half = tl.full(b_bytes.shape, 64, tl.int8)
        b_sums = tl.dot(b_half, b_limbs, tl.dot(b_half, b_limbs, b_sums, out_dtype=tl.int32), out_dtype=tl.int32)
    return b_sums


@triton.jit
def _add_rows(
    head: Head,
    b_sums: tl.tuple,
    b_whole: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    INDEX: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    PLANE: tl.constexpr = PLANES[INDEX]
    WARPS: tl.constexpr = b_sums[0].shape[0]
    rows = rows_at(head, first, tl.arange(0, WARPS * READ_ROWS), F)
    b_weight = tl.where(before(rows, end), 1 << (rows.bits & (PLANE - 1)), 0)
    b_both = tl.join(tl.gather(b_whole[0], rows.row, 0) * b_weight, tl.gather(b_whole[1], rows.row, 0) * b_weight)
    b_limbs = tl.reshape(_bytes_of((b_both + 0x808080) ^ 0x808080), (WARPS, READ_ROWS, 8))  # each from −128 to 127
    b_next: tl.tuple = ()
    for word in tl.static_range(0, PLANE, 4):
        b_bytes = _load_bytes(head.planes[INDEX] + first * (F.BIT_NBYTES * PLANE), end - first, PLANE, word, WARPS, F)
        for field in tl.static_range(8 // PLANE):
            b_next += (_add_field(b_sums[word // 4 + field], b_bytes, b_limbs, (2**PLANE - 1) << (PLANE * field)),)
    return b_next


@triton.jit
def _add_plane(
    head: Head, levels: Levels, b_sums: tl.tuple, b_whole: tl.tuple, INDEX: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    ROWS: tl.constexpr = b_sums[0].shape[0] * READ_ROWS
    start, end = levels.bounds[INDEX]
    if F.K <= ROWS:  # With no loop, the loads of all the planes can be under way at once.
        b_sums = _add_rows(head, b_sums, b_whole, start, end, INDEX, F)
    else:
        for first in range(start, end, ROWS):
            b_sums = _add_rows(head, b_sums, b_whole, first, end, INDEX, F)
    return b_sums


@triton.jit
def _halve(b_sums: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    b_halves = tl.permute(tl.reshape(b_sums, (4 * b_sums.shape[0], 2, 2 * F.BLOCKS, 8)), (0, 2, 3, 1))
    return tl.split(tl.reshape(b_halves, (b_sums.shape[0], 8 * F.BLOCKS, 8, 2)))


@triton.jit
def multiply_codes(
    head: Head, levels: Levels, b_key: tl.tensor, b_query: tl.tensor, WARPS: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The levels' products with both vectors."""
    # A wide row's spacing is left out of the largest entry, which makes room for the weight of its upper plane.
    b_room = tl.maximum(levels.spacing, 1.0) if F.WIDE else levels.spacing
    key_unit, query_unit = largest(b_key * b_room) * (1 / ROOM), largest(b_query * b_room) * (1 / ROOM)
    b_key, b_query = b_key * levels.spacing, b_query * levels.spacing
    b_whole = (b_key * inverse(key_unit)).to(tl.int32), (b_query * inverse(query_unit)).to(tl.int32)

    b_empty = tl.full((WARPS, F.BV // 2, 8), 0, tl.int32)
    b_first, b_second = _add_plane(head, levels, (b_empty, b_empty), b_whole, 1, F)
    b_first, b_second = _add_plane(head, levels, (b_first, b_second << PLANES[2]), b_whole, 2, F)
    b_0, b_1 = _halve(b_first, F)
    b_2, b_3 = _halve(b_second, F)
    b_0, b_1, b_2, b_3 = _add_plane(head, levels, (b_0, b_1 << PLANES[3], b_2, b_3 << PLANES[3]), b_whole, 3, F)

    b_all = tl.reshape(tl.join(tl.join(b_0, b_2), tl.join(b_1, b_3)), (WARPS, 4, 2, F.BLOCKS, 2, 4, 4))
    b_all = tl.permute(b_all, (0, 3, 1, 6, 2, 4, 5))
    i_field, i_limb = tl.arange(0, 4)[:, None, None, None], tl.arange(0, 4)
    b_worth = ((127 + 8 * i_limb - 2 * i_field) << 23).to(tl.float32, bitcast=True)
    b_reads = tl.reshape(tl.sum(b_all.to(tl.float32) * b_worth, 6), (WARPS, F.BV, 2))
    b_key_read, b_query_read = tl.split(b_reads)
    b_key_read, b_query_read = tl.sum(b_key_read, 0), tl.sum(b_query_read, 0)
    key_zero, query_zero = tl.sum(b_whole[0] * levels.zero), tl.sum(b_whole[1] * levels.zero)
    return (b_key_read - key_zero) * key_unit, (b_query_read - query_zero) * query_unit
