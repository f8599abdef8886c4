"""A fused step on a dense state in FP32 or BF16: the rivals that the packed kernels have to beat."""

import importlib

import torch
from torch import Tensor

from hf_stepquant_kernels.calls import Token


def dense_step(state: Tensor, token: Token, backend: str, rule: str) -> Tensor:
    """Update a contiguous `[B, Hv, K, V]` state in place, and return the `[B, Hv, V]` output in FP32."""
    token = Token(*(x.contiguous() for x in token))
    output = state.new_empty(token.value.shape, dtype=torch.float32)
    importlib.import_module(".gpu" if backend == "triton" else ".cpu", __package__).run(state, token, output, rule)
    return output
