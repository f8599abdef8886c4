"""Choosing scales and codes for a dense state. Nothing here knows about bytes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import (
    BITS,
    CARRY_ABOVE,
    COLUMN_SHARE,
    GROUP,
    HALF_MAX,
    HALF_MIN,
    IMPACT,
    PIVOT,
    REACH,
    SPACING,
    TINY,
    ZERO,
    Layout,
)


class Fit(NamedTuple):
    """A rounded state, held in FP32.

    Attributes:
        codes: `[B, Hv, K, V]`. Unsigned codes, or in a pivot row the values themselves.
        row_scale: `[B, Hv, K, groups]`, where groups is 1 unless the layer has heads with grouped scales.
        column_scale: `[B, Hv, 1, V]`.
        decay: `[B, Hv, 1 or K, 1]`, a factor on the row scales. Only a page with a window holds one that is not 1.
    """

    codes: Tensor
    row_scale: Tensor
    column_scale: Tensor
    decay: Tensor


def fit(state: Tensor, layout: Layout, previous: Fit | None = None) -> Fit:
    """Round `[B, Hv, K, V]` by the layout's method. `previous` is the last flush's fit, with the decay since."""
    return _fit_readout(state, layout, previous) if layout.spec.readout else _fit_paper(state, layout)


def reconstruct(rounded: Fit, layout: Layout) -> Tensor:
    row_scale = _by_column(rounded.row_scale * rounded.decay, layout)
    values = row_scale * rounded.column_scale * _levels(rounded.codes, layout)
    return torch.where(is_pivot(layout), rounded.codes, values)


def is_pivot(layout: Layout) -> Tensor:
    return layout.rows[:, BITS, :, None] == PIVOT


def inverse(x: Tensor) -> Tensor:
    return torch.where(x > TINY, 1 / x, 0)


def to_half(x: Tensor) -> Tensor:
    """Round to FP16, saturating. An infinity turns into NaN, so that it never comes back as a plausible number."""
    return x.clamp(-HALF_MAX, HALF_MAX).half().float() + 0 * x


def _paper_scale(x: Tensor) -> Tensor:
    """The paper's clamp to FP16's range. An exact zero is kept, as the 2-bit levels have none of their own."""
    return to_half(torch.where(x > 0, x.clamp(min=HALF_MIN), x))


def _by_column(row_scale: Tensor, layout: Layout) -> Tensor:
    if row_scale.shape[-1] == 1:
        return row_scale
    return row_scale.repeat_interleave(GROUP, dim=-1)[..., : layout.spec.value_dim]


def _levels(codes: Tensor, layout: Layout) -> Tensor:
    return (codes - layout.levels[:, ZERO, :, None]) * layout.levels[:, SPACING, :, None]


def _nearest_codes(state: Tensor, row_scale: Tensor, column_scale: Tensor, layout: Layout) -> Tensor:
    zero, spacing = layout.levels[:, ZERO, :, None], layout.levels[:, SPACING, :, None]
    top = 2.0 ** layout.rows[:, BITS, :, None] - 1
    codes = state * inverse(column_scale) * inverse(row_scale * spacing) + zero
    return codes.nan_to_num().clamp(2 * zero - top, top).round()


def _fit_paper(state: Tensor, layout: Layout) -> Fit:
    impact, reach = layout.levels[:, IMPACT, :, None], layout.levels[:, REACH, :, None]
    coded = state.masked_fill(is_pivot(layout), 0)
    magnitude = coded.abs()
    mean = magnitude.mean(-1, keepdim=True)
    if layout.spec.has_groups:
        group_mean = F.avg_pool1d(magnitude.flatten(0, 1), GROUP, ceil_mode=True).unflatten(0, state.shape[:2])
        mean = torch.where(layout.heads[:, 1, None, None] > 1, group_mean, mean)
    row_scale = _paper_scale((mean / impact).sqrt())
    r = _by_column(row_scale, layout)

    c = _paper_scale((magnitude * inverse(r * reach)).amax(-2, keepdim=True))
    basis = impact * r * _levels(_nearest_codes(coded, r, c, layout), layout)
    overlap, norm = (basis * impact * coded).sum(-2, keepdim=True), basis.square().sum(-2, keepdim=True)
    c = torch.where(norm > 0, _paper_scale(overlap / norm), c)
    codes = torch.where(is_pivot(layout), to_half(state), _nearest_codes(coded, r, c, layout))
    return Fit(codes, row_scale, c, torch.ones_like(c[..., :1]))


def _project(state: Tensor, trial: Tensor, column_scale: Tensor, decay: Tensor, layout: Layout) -> tuple[Fit, Tensor]:
    """Round on the trial row scales, then project each row onto its codes. Also gives each head's squared error."""
    codes = _nearest_codes(state, trial, column_scale, layout)
    basis = column_scale * _levels(codes, layout)
    projection = (state * basis).sum(-1, keepdim=True) * inverse(basis.square().sum(-1, keepdim=True))
    row_scale = to_half(projection / decay)
    error = (state - row_scale * decay * basis).square().sum((-2, -1), keepdim=True)
    return Fit(codes, row_scale, column_scale, decay), error


def _fit_readout(state: Tensor, layout: Layout, previous: Fit | None) -> Fit:
    magnitude = state.abs()
    row_mean = magnitude.mean(-1, keepdim=True)
    profile = (magnitude * inverse(row_mean)).mean(-2, keepdim=True)
    column_scale = to_half(profile * (row_mean.mean(-2, keepdim=True) * COLUMN_SHARE).sqrt())
    trial = (magnitude * inverse(column_scale)).amax(-1, keepdim=True) / layout.levels[:, REACH, :, None]
    fresh, fresh_error = _project(state, trial, column_scale, torch.ones_like(trial[:, :, :1]), layout)
    if previous is None:
        return fresh
    # New scales move even a state that is already rounded, so a quiet head would drift without this second try.
    carried = torch.where((previous.decay > CARRY_ABOVE) & (layout.spec.window > 1), previous.decay, 1)
    kept, kept_error = _project(state, previous.row_scale * previous.decay, previous.column_scale, carried, layout)
    return Fit(*(torch.where(kept_error < fresh_error, *pair) for pair in zip(kept, fresh, strict=True)))
