"""A batch of pages as named tensors that say what they mean, and not where a page keeps them. Nothing is rounded.

`docs/format.md` describes the tensors, since saved conversations hold them. Everything here is on the CPU.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from .layout import GROUPS, PIVOT, Layout
from .reference.fit import Fit
from .reference.page import read_fit, window_of, write_fit


def _pack_bits(codes: Tensor, width: int) -> Tensor:
    """`[B, rows, V]` codes as `[B, bytes]`, each from its lowest bit, and each byte from its lowest."""
    bits = np.unpackbits(codes.short().numpy().astype("<u2")[..., None].view(np.uint8), -1, width, "little")
    return torch.from_numpy(np.packbits(bits.reshape(len(codes), -1), -1, "little"))


def _unpack_bits(data: Tensor, width: int, rows: int, columns: int) -> Tensor:
    bits = np.unpackbits(data.numpy(), -1, rows * columns * width, "little").reshape(len(data), rows, columns, width)
    return torch.from_numpy(bits @ (1 << np.arange(width, dtype=np.int16)))


def _coded_widths(layout: Layout) -> list[int]:
    return [width for width in layout.bits.unique().tolist() if width % PIVOT]


def _scaled(layout: Layout, groups: int) -> tuple[Tensor, Tensor]:
    """Which heads have column scales, and which `[Hv, groups]` have row scales."""
    return layout.heads[:, GROUPS] > 0, torch.arange(groups) < layout.heads[:, GROUPS, None]


def export_pages(pages: Tensor, layout: Layout) -> dict[str, Tensor]:
    spec, rounded = layout.spec, read_fit(pages, layout)
    has_columns, has_rows = _scaled(layout, rounded.row_scale.shape[-1])
    row_scale = rounded.row_scale.mT[:, has_rows]
    tensors = {
        **{
            f"codes.{width}": _pack_bits(rounded.codes[:, layout.bits == width], width)
            for width in _coded_widths(layout)
        },
        "row_scale": row_scale if spec.fp32_scales else row_scale.half(),
        "column_scale": rounded.column_scale[:, has_columns, 0].half(),
    }
    if spec.has_pivots:
        tensors["pivots"] = rounded.codes[:, layout.bits == PIVOT].half()
    if spec.carries_decay:
        tensors["decay"] = rounded.decay[..., 0, 0]
    if spec.window > 1:
        window = window_of(pages, spec)
        tensors["pending.count"] = window.counts[:, 0]
        is_free = torch.arange(spec.window - 1) >= window.counts[:, :1, None]
        tensors["pending.weight"] = window.weight.masked_fill(is_free, 0)
        tensors["pending.key"] = window.keys.masked_fill(is_free[..., None], 0)
        tensors["pending.update"] = window.updates.masked_fill(is_free[..., None], 0)
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def import_pages(tensors: Mapping[str, Tensor], layout: Layout) -> Tensor:
    """The inverse of `export_pages`. Raises a ValueError unless it could have given these tensors."""
    spec, page = layout.spec, torch.zeros(1, layout.spec.page_nbytes, dtype=torch.uint8)
    wanted, batch = export_pages(page, layout), len(tensors["row_scale"])
    for name, like in wanted.items():
        if (tensors[name].shape, tensors[name].dtype) != ((batch, *like.shape[1:]), like.dtype):
            raise ValueError(f"a state's {name} must be {like.dtype} of shape {(batch, *like.shape[1:])}")
    pages = page.repeat(batch, 1)
    codes, row_scale, column_scale, decay = (part.clone() for part in read_fit(pages, layout))
    for width in _coded_widths(layout):
        rows = layout.bits == width
        codes[:, rows] = _unpack_bits(tensors[f"codes.{width}"], width, int(rows.sum()), codes.shape[-1]).float()
    if spec.has_pivots:
        codes[:, layout.bits == PIVOT] = tensors["pivots"].float()
    has_columns, has_rows = _scaled(layout, row_scale.shape[-1])
    row_scale.mT[:, has_rows], column_scale[:, has_columns, 0] = (
        tensors["row_scale"].float(),
        tensors["column_scale"].float(),
    )
    row_scale = torch.where(has_rows[:, None], row_scale, row_scale[..., :1])  # A head with one group repeats it.
    write_fit(
        pages,
        Fit(codes, row_scale, column_scale, tensors["decay"][..., None, None] if spec.carries_decay else decay),
        layout,
    )
    if spec.window > 1:
        window, counts = window_of(pages, spec), tensors["pending.count"]
        if ((counts < 0) | (counts >= spec.window)).any():
            raise ValueError(f"a window of {spec.window} holds 0 to {spec.window - 1} updates")
        window.counts.copy_(counts[:, None])
        for section, name in ((window.weight, "weight"), (window.keys, "key"), (window.updates, "update")):
            section.copy_(tensors[f"pending.{name}"])
    return pages
