"""Choosing scales and codes for a `[BK, BV]` head on chip. `reference.fit` is the definition.

A row's numbers come as `[BK, 1]` tiles, and column scales as `[1, BV]`.
"""

import triton
import triton.language as tl

from .. import layout
from .page import GROUP, by_column, inverse, nearest

HALF_MIN, HALF_MAX = tl.constexpr(layout.HALF_MIN), tl.constexpr(layout.HALF_MAX)
COLUMN_SHARE = tl.constexpr(layout.COLUMN_SHARE)


@triton.jit
def to_half(b_x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(b_x, -HALF_MAX), HALF_MAX).to(tl.float16).to(tl.float32) + b_x * 0.0


@triton.jit
def _paper_scale(b_x: tl.tensor) -> tl.tensor:
    return to_half(tl.where(b_x > 0, tl.maximum(b_x, HALF_MIN), b_x))


@triton.jit
def nearest_codes(
    b_state: tl.tensor, b_step: tl.tensor, b_column_scale: tl.tensor, b_zero: tl.tensor, b_top: tl.tensor
) -> tl.tensor:
    b_scaled = b_state * inverse(b_column_scale) * by_column(inverse(b_step), b_state.shape[1])
    return nearest(b_scaled + b_zero, 2 * b_zero - b_top, b_top)


@triton.jit
def fit_paper(
    b_state: tl.tensor,
    b_zero: tl.tensor,
    b_top: tl.tensor,
    b_spacing: tl.tensor,
    b_reach: tl.tensor,
    b_impact: tl.tensor,
    groups: tl.tensor,
    V: tl.constexpr,
    BG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Row and column scales. Pivot rows must be zero in `b_state`."""
    BV: tl.constexpr = b_state.shape[1]
    b_mean = tl.sum(tl.abs(b_state), 1, keep_dims=True) / V
    if BG > 1:
        b_sizes = tl.maximum(tl.minimum(V - tl.arange(0, BG) * GROUP, GROUP), 1)
        b_sums = tl.sum(tl.reshape(tl.abs(b_state), (b_state.shape[0], BG, GROUP)), 2)
        b_mean = tl.where(groups > 1, b_sums / b_sizes[None, :], b_mean)
    b_row_scale = _paper_scale(tl.sqrt(b_mean / b_impact))
    b_peak = tl.max(tl.abs(b_state) * by_column(inverse(b_row_scale * b_reach), BV), 0, keep_dims=True)
    b_column_scale = _paper_scale(b_peak)

    b_step = b_row_scale * b_spacing
    b_codes = nearest_codes(b_state, b_step, b_column_scale, b_zero, b_top)
    b_basis = (b_codes - b_zero) * by_column(b_impact * b_step, BV)
    b_overlap = tl.sum(b_basis * b_impact * b_state, 0, keep_dims=True)
    b_norm = tl.sum(b_basis * b_basis, 0, keep_dims=True)
    b_refit = _paper_scale(b_overlap / tl.where(b_norm > 0, b_norm, 1.0))
    return b_row_scale, tl.where(b_norm > 0, b_refit, b_column_scale)


@triton.jit
def fit_columns(b_state: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The readout method's column scales."""
    b_row_mean = tl.sum(tl.abs(b_state), 1, keep_dims=True) / V
    b_profile = tl.sum(tl.abs(b_state) * inverse(b_row_mean), 0, keep_dims=True) / K
    return to_half(b_profile * tl.sqrt(tl.sum(b_row_mean) / K * COLUMN_SHARE))


@triton.jit
def project(b_state: tl.tensor, b_basis: tl.tensor) -> tl.tensor:
    return tl.sum(b_state * b_basis, 1, keep_dims=True) * inverse(tl.sum(b_basis * b_basis, 1, keep_dims=True))
