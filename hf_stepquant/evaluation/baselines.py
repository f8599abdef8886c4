"""The plain formats that a plan is compared with, simulated on an FP32 state and rounded after every token."""

from typing import Any

import torch
from torch import Tensor

from ..seam import SimulatedCache


def round_rows(state: Tensor, bits: int) -> Tensor:
    """Symmetric integers with one FP16 scale a key row."""
    top = 2 ** (bits - 1) - 1
    scale = (state.abs().amax(-1, keepdim=True) / top).clamp(2.0**-24, torch.finfo(torch.float16).max).half().float()
    return (state / scale).round().clamp(-top, top) * scale


def integer_cache(config: Any, bits: int) -> SimulatedCache:
    return SimulatedCache(config, lambda state, _: round_rows(state, bits))
