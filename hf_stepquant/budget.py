"""What the readout method's format costs before any row is widened, and the plan for a model that has none."""

import functools

import torch

from hf_stepquant_kernels import build_layout

from .plan import QuantPlan
from .shape import StateShape

UNCALIBRATED_WINDOW = 8
# Small heads get a shorter window, so that it never costs more than this many bits a value.
UNCALIBRATED_WINDOW_BITS = 2


def least_nbytes(shape: StateShape, window: int) -> int:
    """A request's bytes with every row at 2 bits."""
    bits = torch.full(shape.row_shape[1:], 2, device="cpu")
    return len(shape.layers) * build_layout(shape.geometry, bits, method="readout", window=window).spec.page_nbytes


@functools.lru_cache(maxsize=8)
def uncalibrated_plan(shape: StateShape) -> QuantPlan:
    """8-bit codes in every row."""
    limit = least_nbytes(shape, 1) + UNCALIBRATED_WINDOW_BITS * shape.values / 8
    window = max(size for size in range(1, UNCALIBRATED_WINDOW + 1) if least_nbytes(shape, size) <= limit)
    return QuantPlan.build(shape, torch.full(shape.row_shape, 8, device="cpu"), method="readout", window=window)
