"""Tiles of a page, as `layout` draws them.

In all Triton code here, `p_` names a pointer, `b_` a tile, `i_` an index and `m_` a mask. BK and BV are K and V
rounded up to powers of two. A tile's padding reads as zero.
"""

import triton
import triton.language as tl

from .. import layout

PIVOT = tl.constexpr(layout.PIVOT)
GROUP = tl.constexpr(layout.GROUP)
HEAD_FIELDS = tl.constexpr(layout.HEAD_FIELDS)
TINY = tl.constexpr(layout.TINY)
BITS, OFFSET = tl.constexpr(layout.BITS), tl.constexpr(layout.OFFSET)
ZERO, SPACING = tl.constexpr(layout.ZERO), tl.constexpr(layout.SPACING)
REACH, IMPACT = tl.constexpr(layout.REACH), tl.constexpr(layout.IMPACT)


@triton.jit
def typed(p_bytes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return p_bytes.to(tl.pointer_type(dtype))


@triton.jit
def load_floats(p_values: tl.tensor, m_values: tl.tensor) -> tl.tensor:
    return tl.load(p_values, mask=m_values, other=0).to(tl.float32)


@triton.jit
def inverse(b_x: tl.tensor) -> tl.tensor:
    return tl.where(b_x > TINY, 1.0 / tl.maximum(b_x, TINY), 0.0)


@triton.jit
def nearest(b_x: tl.tensor, b_low: tl.tensor, b_high: tl.tensor) -> tl.tensor:
    """Clamp, then round to even: adding 1.5 · 2²³ leaves a float no bits for a fraction."""
    return (tl.minimum(tl.maximum(b_x, b_low), b_high) + 12582912.0) - 12582912.0


@triton.jit
def rotate(b_x: tl.tensor) -> tl.tensor:
    """The orthonormal Walsh-Hadamard transform of each 32 neighbours."""
    b_sign = (1.0 - 2.0 * tl.arange(0, 2))[None, :, None]
    b_y = b_x
    for bit in tl.static_range(5):
        b_pairs = tl.reshape(b_y, (b_x.numel // 2 ** (bit + 1), 2, 2**bit))
        b_sum, b_difference = tl.sum(b_pairs, 1, keep_dims=True), tl.sum(b_pairs * b_sign, 1, keep_dims=True)
        b_y = tl.reshape(tl.where(b_sign > 0, b_sum, b_difference), b_x.shape)
    return b_y * 0.1767766952966369


@triton.jit
def by_column(b_scale: tl.tensor, BV: tl.constexpr) -> tl.tensor:
    """Row scales `[rows, 1 or BV / 32]`, ready to multiply a `[rows, BV]` tile."""
    if b_scale.shape[1] == 1:
        return b_scale
    else:
        b_groups = tl.broadcast_to(b_scale[:, :, None], (b_scale.shape[0], BV // GROUP, GROUP))
        return tl.reshape(b_groups, (b_scale.shape[0], BV))


@triton.jit
def row_scale_slots(
    p_scales: tl.tensor, groups: tl.tensor, i_row: tl.tensor, K: tl.constexpr, V: tl.constexpr, BG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to `[rows, BG]` row scales, and their mask. A head with one scale a row repeats it."""
    i_group = tl.minimum(tl.arange(0, BG), groups - 1)
    return p_scales + V + i_group[None, :] * K + i_row[:, None], (i_row[:, None] < K) & (i_group[None, :] >= 0)


@triton.jit
def _planes(
    p_rows: tl.tensor, b_bits: tl.tensor, Q: tl.constexpr, BV: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers and masks of the rows' low and high 16-bit planes, and of their 8-bit plane.

    A thread takes up to `RUN` neighbouring words, which sets the shape of its share of the tile.
    """
    i_word = tl.max_contiguous(tl.arange(0, BV // 4), RUN)[None, :]
    p_low = typed(p_rows, tl.uint16)[:, None] + i_word
    p_byte = (p_rows + (b_bits == 6).to(tl.int32) * (2 * Q))[:, None] + i_word
    m_word, b_bits = i_word < Q, b_bits[:, None]
    m_low, m_byte = m_word & (b_bits >= 4) & (b_bits <= 8), m_word & ((b_bits & 2) != 0)
    return p_low, m_low, p_low + Q, m_word & (b_bits == 8), p_byte, m_byte


@triton.jit
def _load_pairs(
    p_rows: tl.tensor, b_bits: tl.tensor, Q: tl.constexpr, BV: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each word as two 16-bit halves with two codes at the bottom of each, and the widths. A pivot row reads as 0."""
    p_low, m_low, p_high, m_high, p_byte, m_byte = _planes(p_rows, b_bits, Q, BV, RUN)
    b_width = tl.minimum(b_bits, 8)[:, None].to(tl.uint32)
    b_upper = tl.load(p_high, mask=m_high, other=0) | tl.load(p_byte, mask=m_byte, other=0).to(tl.uint16)
    b_word = tl.load(p_low, mask=m_low, other=0).to(tl.uint32) | (b_upper.to(tl.uint32) << 16)
    b_word >>= tl.where(b_width == 2, 16, 0).to(tl.uint32)  # A 2-bit row has no low plane.
    return (b_word & 0xFFFF) | ((b_word << (16 - 2 * b_width)) & 0xFFFF0000), b_width


@triton.jit
def load_codes(p_rows: tl.tensor, b_bits: tl.tensor, Q: tl.constexpr, BV: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The `[rows, BV]` codes of rows of any widths, as floats."""
    b_pairs, b_width = _load_pairs(p_rows, b_bits, Q, BV, RUN)
    b_even, b_odd = tl.join(b_pairs, b_pairs >> 16), tl.join(b_pairs >> b_width, b_pairs >> (b_width + 16))
    return (tl.reshape(tl.join(b_even, b_odd), (b_bits.shape[0], BV)) & ((1 << b_width) - 1)).to(tl.float32)


@triton.jit
def _halves(b_pairs: tl.tensor, b_width: tl.tensor) -> tl.tensor:
    # A small integer in the low bits of the FP16 number 1024 is that much more than 1024.
    b_pairs = (b_pairs & (((1 << b_width) - 1) * 0x10001)) | 0x64006400
    return tl.join(b_pairs.to(tl.uint16), (b_pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def load_swapped_halves(p_rows: tl.tensor, b_bits: tl.tensor, Q: tl.constexpr, BV: tl.constexpr) -> tl.tensor:
    """1024 + the codes, in FP16 and in the order of `swap`, which lets each instruction unpack two."""
    b_pairs, b_width = _load_pairs(p_rows, b_bits, Q, BV, 16)
    b_codes = tl.join(_halves(b_pairs, b_width), _halves(b_pairs >> b_width, b_width))
    return tl.reshape(tl.permute(b_codes, (0, 1, 3, 2)), (b_bits.shape[0], BV))


@triton.jit
def swap(b_x: tl.tensor) -> tl.tensor:
    """Exchange the middle two of every four columns."""
    return tl.reshape(tl.permute(tl.reshape(b_x, (b_x.numel // 4, 2, 2)), (0, 2, 1)), b_x.shape)


@triton.jit
def store_codes(
    p_rows: tl.tensor, b_bits: tl.tensor, b_codes: tl.tensor, Q: tl.constexpr, BV: tl.constexpr, RUN: tl.constexpr
) -> None:
    b_fields = b_codes.to(tl.int32)
    b_even, b_odd = tl.split(tl.reshape(b_fields, (b_bits.shape[0], BV // 4, 2, 2)))
    b_width = tl.minimum(b_bits, 8)[:, None]
    b_first, b_second = tl.split(b_even + b_odd * (1 << b_width)[:, :, None])
    b_word = b_first + b_second * (1 << 2 * b_width)
    p_low, m_low, p_high, m_high, p_byte, m_byte = _planes(p_rows, b_bits, Q, BV, RUN)
    tl.store(p_low, b_word.to(tl.uint16), mask=m_low)
    tl.store(p_high, (b_word >> 16).to(tl.uint16), mask=m_high)
    tl.store(p_byte, (b_word >> tl.where(b_bits == 6, 16, 0)[:, None]).to(tl.uint8), mask=m_byte)


@triton.jit
def locate_rows(
    p_page: tl.tensor, p_table: tl.tensor, i_row: tl.tensor, K: tl.constexpr, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's first byte and its width, which is 0 past the last row."""
    b_offset = tl.load(p_table + OFFSET * K + i_row, mask=i_row < K, other=0)
    return p_page + b_offset // ALIGN * ALIGN, tl.load(p_table + BITS * K + i_row, mask=i_row < K, other=0)


@triton.jit
def pivot_slots(p_rows: tl.tensor, b_bits: tl.tensor, V: tl.constexpr, BV: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    i_column = tl.arange(0, BV)[None, :]
    return typed(p_rows, tl.float16)[:, None] + i_column, (b_bits[:, None] == PIVOT) & (i_column < V)


@triton.jit
def locate_window(
    p_page: tl.tensor,
    i_head: tl.tensor,
    DECAY_AT: tl.constexpr,
    WEIGHTS_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    UPDATES_AT: tl.constexpr,
    SHARERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SLOTS: tl.constexpr,
    ROW_GATE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Pointers to a head's count, decay, weights, keys and updates. `SHARERS` value heads have one key head."""
    if ROW_GATE:
        p_decay = typed(p_page + DECAY_AT, tl.float32) + i_head * K
        p_keys = typed(p_page + KEYS_AT, tl.float16) + i_head * SLOTS * K
    else:
        p_decay = typed(p_page + DECAY_AT, tl.float32) + i_head
        p_keys = typed(p_page + KEYS_AT, tl.float16) + i_head // SHARERS * SLOTS * K
    p_weights = typed(p_page + WEIGHTS_AT, tl.float32) + i_head * SLOTS
    p_updates = typed(p_page + UPDATES_AT, tl.int8) + i_head * SLOTS * V
    return typed(p_page, tl.int32) + i_head, p_decay, p_weights, p_keys, p_updates


@triton.jit
def load_by_row(p_values: tl.tensor, i_row: tl.tensor, K: tl.constexpr, ROW_GATE: tl.constexpr) -> tl.tensor:
    """A gate's value for each row: one each in KDA, the head's one in GDN."""
    return load_floats(p_values + i_row * ROW_GATE, i_row < K)
