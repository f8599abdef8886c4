"""A fused step on a dense state in FP32 or BF16: the rivals that the packed kernels have to beat."""

import importlib
from typing import Any

import torch
from torch import Tensor

from hf_stepquant_kernels.calls import Token
from hf_stepquant_kernels.geometry import Geometry

WINDOW = 16


def _kernels(backend: str) -> Any:
    return importlib.import_module(".gpu" if backend == "triton" else ".cpu", __package__)


def dense_step(state: Tensor, token: Token, backend: str, rule: str) -> Tensor:
    """Update a contiguous `[B, Hv, K, V]` state in place, and return the `[B, Hv, V]` output in FP32."""
    token = Token(*(x.contiguous() for x in token))
    output = state.new_empty(token.value.shape, dtype=torch.float32)
    _kernels(backend).run(state, token, output, rule)
    return output


class Windowed:
    """A BF16 state that is read at each step, and written once a window, as in the engines' ReplaySSM.

    Its requests are all in step. `entries` has each waiting token's key and then its update, and `decays` what the
    backend needs of its decay.
    """

    def __init__(self, state: Tensor, backend: str, geometry: Geometry) -> None:
        self.state, self.rule, self.pending, self._run = state, geometry.rule, 0, _kernels(backend).run_windowed
        sizes = len(state), geometry.value_heads, WINDOW
        self.entries = state.new_zeros(*sizes, geometry.key_dim + geometry.value_dim, dtype=torch.float16)
        self.decays = state.new_zeros(*sizes, geometry.key_dim if geometry.row_gate else 1, dtype=torch.float32)

    def step(self, token: Token, dtype: torch.dtype = torch.float32) -> Tensor:
        """A GPU takes any power of two tokens a request, up to the window, with one read of the state. All are kept."""
        output = self.state.new_empty(token.value.shape, dtype=dtype)
        self._run(self, Token(*(x.contiguous() for x in token)), output)
        self.pending = (self.pending + len(output) // len(self.state)) % WINDOW
        return output
