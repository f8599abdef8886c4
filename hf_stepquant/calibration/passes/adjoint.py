"""What an error in the state does to all later outputs, estimated by running random signs backwards in time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .gradients import RMS_EPS
from .tracing import Trace

DRAWS = 16
_BLOCK = 32
# Only this many of the draws go into the second moments at each token, since those cost K times as much as their
# diagonal.
_DRAWS_KEPT = 2


def row_weights(traces: Sequence[Trace], signs: Tensor, moments: Tensor | None = None) -> Tensor:
    """`[layers, Hv, K]`: the mean of `λ²` over positions and over the `[T, draws]` random signs `ξ`, where

        λ ← Aₜᵀ (λ + ξₜ qₜ / rms(yₜ))

    runs backwards in time. An RMSNorm follows each head or group, so only error relative to the output counts.
    `moments`, which must be zero, receives the mean of `λ λᵀ`.

    A head whose outputs lie under the norm's epsilon comes out of it small, and the model has learned to amplify it
    later. Each head is therefore weighed as if the norm had brought its mean square to 1.
    """
    length, heads = traces[0].beta.shape[:2]
    key_heads, key_dim = traces[0].key.shape[1:]
    signs = signs.to(traces[0].key.device)[..., None]
    adjoint = signs.new_zeros(len(traces), heads, signs.shape[1], key_dim)
    total = torch.zeros_like(adjoint)
    for start in reversed(range(0, length, _BLOCK)):
        query, key, log_decay, erased, size = (
            torch.stack([getattr(trace, name)[start : start + _BLOCK] for trace in traces], 1).float()[..., None, :]
            for name in ("query", "key", "log_decay", "erased", "size")
        )
        query, key = (traces[0].as_used(x).repeat_interleave(heads // key_heads, dim=2) for x in (query, key))
        query = query * (size.square() + RMS_EPS).rsqrt() * traces[0].geometry.query_scale
        steps = zip(signs[start : start + _BLOCK], query, key.mT, -erased * key, log_decay.exp(), strict=True)
        kept = []
        for step, (sign, scaled_query, column, erasure, decay) in enumerate(reversed(list(steps))):
            adjoint.addcmul_(sign, scaled_query)
            adjoint.addcmul_(adjoint @ column, erasure).mul_(decay)
            total.addcmul_(adjoint, adjoint)
            if moments is not None:
                kept.append(adjoint[:, :, step * _DRAWS_KEPT % signs.shape[1] :][:, :, :_DRAWS_KEPT].clone())
        if moments is not None:
            vectors = torch.cat(kept, dim=2).flatten(0, 1)
            moments.flatten(0, 1).baddbmm_(vectors.mT, vectors, alpha=1 / _DRAWS_KEPT)
    power = torch.stack([trace.size.square() for trace in traces])
    scale = length * (power / (power + RMS_EPS)).mean(1).clamp(min=1e-6)
    if moments is not None:
        moments /= scale[..., None]
    return total.mean(-2) / scale
