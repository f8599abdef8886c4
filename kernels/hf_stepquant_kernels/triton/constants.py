"""What the kernels are compiled for. One compilation serves all the layers of a model, whatever their widths."""

import dataclasses

import triton

from ..spec import GROUP, RecordOffsets, Spec, WindowOffsets


@dataclasses.dataclass(frozen=True)
class Format:
    """The members of a `Spec`, and the sizes of tiles. Kernels take it as the constant `F`.

    Attributes:
        BK, BV, BS, BP: The key dim, the value dim, the window and its pending updates, rounded up to powers of two.
        BLOCKS: How many blocks of 32 columns BV is.
        ROWS: How many rows a flush holds on chip at a time.
        ALIGN: What the offsets of all scales and planes are multiples of.
    """

    H: int
    K: int
    V: int
    SHARERS: int
    SLOTS: int
    DECAYS: int
    BIT_NBYTES: int
    WORD_NBYTES: int
    ROW_GATE: bool
    READOUT: bool
    ROTATED: bool
    PIVOTS: bool
    WIDE: bool
    GROUPED: bool
    FP32_SCALES: bool
    CARRIES: bool
    HALF_UPDATES: bool
    WINDOW: WindowOffsets
    RECORD: RecordOffsets
    BK: int
    BV: int
    BS: int
    BP: int
    BLOCKS: int
    ROWS: int
    ALIGN: int


def format_of(spec: Spec, rows: int) -> Format:
    geometry = spec.geometry
    columns = max(triton.next_power_of_2(geometry.value_dim), GROUP)
    return Format(
        H=geometry.value_heads,
        K=geometry.key_dim,
        V=geometry.value_dim,
        SHARERS=spec.sharers,
        SLOTS=spec.window - 1,
        DECAYS=spec.decays,
        BIT_NBYTES=geometry.bit_nbytes,
        WORD_NBYTES=spec.word_nbytes,
        ROW_GATE=spec.row_gate,
        READOUT=spec.readout,
        ROTATED=spec.rotated,
        PIVOTS=spec.has_pivots,
        WIDE=spec.has_wide_rows,
        GROUPED=spec.has_groups,
        FP32_SCALES=spec.fp32_scales,
        CARRIES=spec.carries_decay,
        HALF_UPDATES=spec.update_nbytes == 2,
        WINDOW=spec.window_offsets,
        RECORD=spec.record_offsets,
        BK=max(triton.next_power_of_2(geometry.key_dim), 32),
        BV=columns,
        BS=max(triton.next_power_of_2(spec.window), 8),
        BP=triton.next_power_of_2(max(spec.window - 1, 1)),
        BLOCKS=columns // GROUP,
        ROWS=rows,
        ALIGN=16 if spec.word_nbytes == 4 else 2,
    )
