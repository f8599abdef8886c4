"""Moving codes, scales and the window into and out of a page's bytes, as `layout` draws them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import BITS, GROUP, OFFSET, Layout, Spec
from .fit import Fit, is_pivot


class Window(NamedTuple):
    """Views of the pages' window sections, each with the batch first."""

    counts: Tensor
    decay: Tensor
    weight: Tensor
    keys: Tensor
    updates: Tensor


class _Field(NamedTuple):
    """Scattered 8-bit or 16-bit integers of a page: their byte offsets, and which of them exist."""

    offsets: Tensor
    present: Tensor
    dtype: torch.dtype

    def read(self, pages: Tensor) -> Tensor:
        return pages.view(self.dtype)[:, self.offsets // self.dtype.itemsize * self.present] * self.present

    def write(self, pages: Tensor, values: Tensor) -> None:
        present = self.present.expand_as(self.offsets)
        pages.view(self.dtype)[:, self.offsets[present] // self.dtype.itemsize] = values[:, present].to(self.dtype)


def window_of(pages: Tensor, spec: Spec) -> Window:
    def section(offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return pages[:, offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).unflatten(1, shape)

    heads, slots = spec.value_heads, spec.window - 1
    return Window(
        section(0, torch.int32, heads),
        section(spec.decay_offset, torch.float32, heads, spec.key_dim if spec.row_gate else 1),
        section(spec.weight_offset, torch.float32, heads, slots),
        section(spec.key_offset, torch.float16, heads if spec.row_gate else spec.key_heads, slots, spec.key_dim),
        section(spec.update_offset, torch.int8, heads, slots, spec.value_dim),
    )


def _code_planes(layout: Layout) -> list[tuple[_Field, Tensor]]:
    """Each kind of plane, with the bit of a word at which it starts."""
    bits, start = layout.rows[:, BITS, :, None], layout.rows[:, OFFSET, :, None]
    word = torch.arange(layout.spec.words, device=bits.device)
    second, late = start + 2 * layout.spec.words, bits == 6
    return [
        (_Field(start + 2 * word, (bits >= 4) & (bits <= 8), torch.int16), torch.zeros_like(bits)),
        (_Field(second + 2 * word, bits == 8, torch.int16), torch.full_like(bits, 16)),
        (_Field(torch.where(late, second, start) + word, late | (bits == 2), torch.uint8), 16 * late),
    ]


def _half_fields(layout: Layout) -> tuple[_Field, _Field, _Field]:
    """Pivot values, row scales and column scales, shaped like the members of a `Fit`."""
    spec, device = layout.spec, layout.rows.device
    start, groups = layout.heads[:, 0, None, None], layout.heads[:, 1, None, None]
    column, row = torch.arange(spec.value_dim, device=device), torch.arange(spec.key_dim, device=device)[:, None]
    group = (column[::GROUP] // GROUP if spec.has_groups else column[:1]) * (groups > 1)
    return (
        _Field(layout.rows[:, OFFSET, :, None] + 2 * column, is_pivot(layout), torch.int16),
        _Field(start + 2 * (spec.value_dim + group * spec.key_dim + row), groups > 0, torch.int16),
        _Field(start + 2 * column, groups > 0, torch.int16),
    )


def _code_shifts(layout: Layout) -> Tensor:
    return layout.rows[:, BITS, :, None, None] * torch.arange(4, device=layout.rows.device)


def read_fit(pages: Tensor, layout: Layout) -> Fit:
    planes = [(field.read(pages).long() & 0xFFFF) << shift for field, shift in _code_planes(layout)]
    words = planes[0] | planes[1] | planes[2]
    codes = (words[..., None] >> _code_shifts(layout)) & (2 ** layout.rows[:, BITS, :, None, None] - 1)
    pivots, row_scale, column_scale = (field.read(pages).view(torch.float16).float() for field in _half_fields(layout))
    codes = torch.where(is_pivot(layout), pivots, codes.flatten(-2)[..., : layout.spec.value_dim])
    decay = (
        window_of(pages, layout.spec).decay[..., None]
        if layout.spec.window > 1
        else torch.ones_like(codes[..., :1, :1])
    )
    return Fit(codes, row_scale, column_scale, decay)


def write_fit(pages: Tensor, rounded: Fit, layout: Layout) -> None:
    """Store a fit, and empty the window."""
    padding = 4 * layout.spec.words - layout.spec.value_dim
    codes = F.pad(rounded.codes.masked_fill(is_pivot(layout), 0).long(), (0, padding))
    words = (codes.unflatten(-1, (-1, 4)) << _code_shifts(layout)).sum(-1)
    for field, shift in _code_planes(layout):
        field.write(pages, words >> shift)
    for field, values in zip(_half_fields(layout), rounded[:3], strict=True):
        field.write(pages, values.half().view(torch.int16))
    if layout.spec.window > 1:
        window = window_of(pages, layout.spec)
        window.counts.zero_()
        window.decay.copy_(rounded.decay[..., 0])
