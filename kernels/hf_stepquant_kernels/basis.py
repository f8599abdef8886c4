"""Holding a GDN state in another basis of its key axis.

The page holds `T S`, with one `T` for each key head. A decay that is one number a head commutes with `T`, so only the
inputs change: an update is written with `T k`, and the state is read with `T⁻ᵀ k` and `T⁻ᵀ q`.

A basis is FP32 `[2, Hk, K, K]`: `Tᵀ` and `T⁻¹`, by which rows of keys are multiplied.
"""

import os

import numpy as np
import torch
from torch import Tensor

from .geometry import Geometry

# A pending key is FP16, and a worse condition would let its rounding outgrow the key. Calibration stays far below.
MAX_CONDITION = 256
_FIRST_PROCESS = os.getpid()


def with_inverse(matrices: Tensor, geometry: Geometry) -> Tensor:
    """The basis for `[Hk, K, K]` matrices `T` from any source."""
    shape = (geometry.key_heads, geometry.key_dim, geometry.key_dim)
    if matrices.shape != shape or not matrices.isfinite().all():
        raise ValueError(f"a layer's basis must be finite and of shape {shape}")
    matrices = matrices.to("cpu", torch.float64)
    if ((matrices.norm(dim=-1) - 1).abs() > 0.01).any():
        raise ValueError("the rows of a basis must have unit length")
    # NumPy's, because torch's fails on a batch of wide matrices once its number of threads has been set.
    try:
        inverse = torch.from_numpy(np.linalg.inv(matrices.numpy()))
    except np.linalg.LinAlgError:
        inverse = torch.full_like(matrices, torch.inf)
    # With rows of unit length, this is the root mean square of the inverse's singular values, times that of T's.
    if not (inverse.square().mean((1, 2)) * geometry.key_dim <= MAX_CONDITION**2).all():
        raise ValueError(f"a basis must have a condition number of at most {MAX_CONDITION}")
    return torch.stack([matrices.mT, inverse]).float().contiguous()


def _change_state(state: Tensor, matrices: Tensor) -> Tensor:
    grouped = state.unflatten(1, (len(matrices), -1))
    if state.is_cpu and os.getpid() != _FIRST_PROCESS:  # In a forked child, torch would wait for threads that are gone.
        return torch.from_numpy(matrices[:, None].numpy() @ grouped.numpy()).flatten(1, 2)
    return torch.matmul(matrices[:, None], grouped, out=state.new_empty(grouped.shape)).flatten(1, 2)


def into_basis(state: Tensor, basis: Tensor | None) -> Tensor:
    return state if basis is None else _change_state(state, basis[0].mT)


def out_of_basis(state: Tensor, basis: Tensor | None) -> Tensor:
    return state if basis is None else _change_state(state, basis[1])
