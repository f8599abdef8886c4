"""A fused FP32 step on a dense state: the baseline that the packed kernels have to beat."""

from torch import Tensor

from ..layout import Token


def dense_step(state: Tensor, token: Token, backend: str) -> Tensor:
    """Update a contiguous FP32 `[B, Hv, K, V]` state in place, and return the `[B, Hv, V]` output in FP32."""
    if backend == "triton":
        from .gpu import run
    else:
        from .cpu import run
    query, key, value, log_decay, beta = (x.contiguous() for x in token)
    output = state.new_empty(value.shape)
    run(state, Token(query, key, value, log_decay.view(*beta.shape, -1), beta), output)
    return output
