"""Where every byte of a packed state lives.

A head's state is `diag(decay) · (r cᵀ ⊙ z) + Σ weightₛ · keyₛ updateₛᵀ`, with `z = (code − zero) · spacing`. Where V
is a multiple of 32, the readout method holds it with each 32 columns rotated by a Hadamard matrix.

One request's share of one layer is one page of bytes. With Hv value heads of K × V, and P = window − 1:

    page    ┌ counts   i32 [Hv]          updates since the last flush              ┐
            │ decay    f32 [Hv, 1 or K]  of the packed part: GDN, or KDA           │
            │ weight   f32 [Hv, P]       scale of each pending update              │ absent with
            │ keys     f16 [Hk, P, K]    GDN: shared by a group, decay in `weight` │ a window of 1
            │           or [Hv, P, K]    KDA: decayed in place                     │
            │ updates  i8  [Hv, P, V]                                              ┘
            └ head 0, head 1, …

    head    ┌ c        f16 [V]           ┐ absent when every row is a pivot
            │ r        f16 [groups, K]   ┘ one group, or one for every 32 columns
            └ rows, widest first

    row     Four neighbouring b-bit codes make a word, the first in its lowest bits. A row has Q words (V is padded
            to a multiple of 8), split into planes so that every load is of a whole integer type:

             2 bits    u8  [Q]
             4 bits    u16 [Q]
             6 bits    u16 [Q]  low 16 bits    u8  [Q]  high 8 bits
             8 bits    u16 [Q]  low 16 bits    u16 [Q]  high 16 bits
             pivot     f16 [4 Q]

Offsets, row order and levels are tables of the `Layout`. They exist once, not once a request.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

WIDTHS = (2, 4, 6, 8)
PIVOT = 16
GROUP = 32
METHODS = ("readout", "paper")
MAX_WINDOW = 32
MAX_HEAD_DIM = 256

# Numbers that every backend must share.
NORM_EPS = 1e-6
HALF_MIN = 2.0**-24
HALF_MAX = 65504.0
TINY = 1e-30  # a divisor below this counts as zero
COLUMN_SHARE = 1 / 32  # splits the state's magnitude between r and c, so that neither underflows
ROUNDING_VARIANCE = 1 / 12  # of an error spread evenly over one level
# A flush that keeps its scales leaves a decay above this in FP32. Folded into an FP16 scale, a slow one would be lost.
CARRY_ABOVE = 0.5
# The readout fit puts a row's top level at this share of its largest value.
CLIP = {2: 0.55, 4: 0.85, 6: 1.0, 8: 1.0}

# Indices into `Layout.rows` and `Layout.levels`.
BITS, OFFSET, ORDER = range(3)
ZERO, SPACING, REACH, IMPACT = range(4)
HEAD_FIELDS = 7


@dataclass(frozen=True)
class Geometry:
    """The shape of one layer's state. The gate decays a whole head ("gdn") or each key row ("kda")."""

    gate: str
    value_heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        sizes = (self.value_heads, self.key_heads, self.key_dim, self.value_dim)
        if self.gate not in ("gdn", "kda") or any(type(size) is not int or size < 1 for size in sizes):
            raise ValueError(f"a geometry needs the gate 'gdn' or 'kda' and positive whole sizes, not {self!r}")
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads do not divide among {self.key_heads} key heads")
        if max(self.key_dim, self.value_dim) > MAX_HEAD_DIM:
            raise ValueError(f"the kernels take heads of up to {MAX_HEAD_DIM}×{MAX_HEAD_DIM}, not {self}")

    def __str__(self) -> str:
        heads = f"{self.value_heads} value heads ({self.key_heads} key heads)"
        return f"{self.gate.upper()}, {heads} of {self.key_dim}×{self.value_dim}"

    @property
    def values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def words(self) -> int:
        """Words in a row, which is also the bytes that two more bits of width cost."""
        return _round_up(self.value_dim, 8) // 4


class Spec(NamedTuple):
    """A layout's numbers, all integers so that they pass through an operator schema. Offsets are in bytes."""

    value_heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    words: int
    row_gate: int
    readout: int
    rotated: int
    window: int
    has_pivots: int
    has_groups: int
    alignment: int
    decay_offset: int
    weight_offset: int
    key_offset: int
    update_offset: int
    head_offset: int
    page_nbytes: int


class Layout(NamedTuple):
    """One layer's page format.

    Attributes:
        rows: int32 `[Hv, 3, K]`. Each row's width and offset in the page, and the rows in stored order.
        levels: float32 `[Hv, 4, K]`. Each row's zero code, the spacing of its levels, the level that its largest
            value is fitted to, and its impact.
        heads: int32 `[Hv, 7]`. Each head's offset in the page, its groups of row scales (0 for a pivot head), and
            how many of its rows are wider than 0, 2, 4, 6 and 8 bits.
    """

    spec: Spec
    rows: Tensor
    levels: Tensor
    heads: Tensor

    @property
    def bits(self) -> Tensor:
        return self.rows[:, BITS]

    @property
    def impact(self) -> Tensor:
        return self.levels[:, IMPACT]

    def nbytes_by_part(self) -> dict[str, int]:
        spec, groups = self.spec, self.heads[:, 1]
        rows = self.bits // 2 * spec.words
        parts = {
            "codes": int(rows[self.bits != PIVOT].sum()),
            "scales": 2 * int((spec.value_dim * (groups > 0) + spec.key_dim * groups).sum()),
            "pivots": int(rows[self.bits == PIVOT].sum()),
            "window": spec.head_offset,
        }
        return {**parts, "padding": spec.page_nbytes - sum(parts.values())}

    def to(self, device: torch.device | str) -> "Layout":
        return Layout(self.spec, self.rows.to(device), self.levels.to(device), self.heads.to(device))


class Token(NamedTuple):
    """One position's inputs to the recurrence, each in FP32, BF16 or FP16.

    Attributes:
        query, key: `[B, Hk or Hv, K]`, not yet normalised.
        value: `[B, Hv, V]`.
        log_decay: `[B, Hv]` for GDN, `[B, Hv, K]` for KDA.
        beta: `[B, Hv]`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def check_format(geometry: Geometry, bits: Tensor, impact: Tensor, method: str, window: int) -> None:
    """Raise a ValueError unless the arguments describe a page that the kernels can address."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    if type(window) is not int or not 1 <= window <= MAX_WINDOW:
        raise ValueError(f"window must be a whole number from 1 to {MAX_WINDOW}, not {window!r}")
    if method == "paper" and window != 1:
        raise ValueError("the paper's method rounds after every token, so its window is 1")
    shape = (geometry.value_heads, geometry.key_dim)
    if bits.shape != shape or impact.shape != shape:
        raise ValueError(f"widths and impacts must have shape {shape}, not {(*bits.shape,)} and {(*impact.shape,)}")
    allowed = (*WIDTHS, PIVOT) if method == "paper" else WIDTHS
    if not set(bits.unique().tolist()) <= set(allowed):
        raise ValueError(f"the {method} method takes the widths {allowed}, not {bits.unique().tolist()}")
    if method == "paper" and geometry.gate == "gdn" and (bits != bits[:, :1]).any():
        raise ValueError("the paper's method gives all rows of a GDN head one width")
    if not (impact.isfinite() & (impact > 0)).all():
        raise ValueError("impacts must be finite and positive")


def _levels(width: int, gate: str, method: str) -> tuple[float, float, float]:
    """A width's zero code, spacing and reach. A pivot's spacing is 0, which takes it out of every sum over codes."""
    if width == PIVOT:
        return 0.0, 0.0, 1.0
    top_code = 2**width - 1
    if method == "readout":
        return top_code / 2, 1.0, top_code / 2 / CLIP[width]
    if gate == "gdn" and width == 2:
        return 1.5, 2.0, 3.0
    zero, spacing = 2 ** (width - 1), 2 ** (8 - width) if gate == "kda" else 1
    return zero, spacing, (top_code - zero) * spacing


def build_layout(
    geometry: Geometry, bits: Tensor, impact: Tensor | None = None, *, method: str, window: int = 1
) -> Layout:
    """Derive a layer's layout from its `[Hv, K]` row widths and impacts. The tables are on the CPU."""
    impact = torch.ones_like(bits, dtype=torch.float32) if impact is None else impact
    check_format(geometry, bits, impact, method, window)
    bits = bits.to("cpu", torch.int64)
    heads, key_dim, value_dim = geometry.value_heads, geometry.key_dim, geometry.value_dim
    row_gate, pending = geometry.gate == "kda", window - 1

    window_sections = (
        4 * heads,
        4 * heads * (key_dim if row_gate else 1),
        4 * heads * pending,
        2 * pending * key_dim * (heads if row_gate else geometry.key_heads),
        pending * heads * value_dim,
    )
    section_ends = accumulate(_round_up(size, 16) if pending else 0 for size in window_sections)
    decay_offset, weight_offset, key_offset, update_offset, head_offset = section_ends

    groups = (bits != PIVOT).any(1).long()
    if method == "paper" and not row_gate:
        groups[bits[:, 0] == 2] = -(-value_dim // GROUP)
    scale_nbytes = 2 * (value_dim * (groups > 0) + key_dim * groups)
    sorted_bits, order = bits.sort(dim=1, descending=True, stable=True)
    sizes = torch.cat([scale_nbytes[:, None], sorted_bits // 2 * geometry.words], dim=1)
    starts = head_offset + sizes.flatten().cumsum(0).view_as(sizes) - sizes
    offsets = torch.empty_like(bits).scatter_(1, order, starts[:, 1:])

    spec = Spec(
        heads,
        geometry.key_heads,
        key_dim,
        value_dim,
        geometry.words,
        int(row_gate),
        int(method == "readout"),
        int(method == "readout" and value_dim % GROUP == 0),
        window,
        int((bits == PIVOT).any()),
        int((groups > 1).any()),
        16 if value_dim % 64 == 0 and key_dim % 8 == 0 else 2,
        decay_offset,
        weight_offset,
        key_offset,
        update_offset,
        head_offset,
        _round_up(head_offset + int(sizes.sum()), 4),
    )
    table = torch.zeros(PIVOT + 1, 3, dtype=torch.float32, device="cpu")
    for width in (*WIDTHS, PIVOT):
        table[width] = table.new_tensor(_levels(width, geometry.gate, method))
    return Layout(
        spec,
        rows=torch.stack([bits, offsets, order], dim=1).int(),
        levels=torch.stack([*table[bits].unbind(-1), impact.to(table)], dim=1),
        heads=torch.stack([starts[:, 0], groups, *((bits > width).sum(1) for width in (0, *WIDTHS))], dim=1).int(),
    )
