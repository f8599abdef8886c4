import torch

import hf_stepquant_kernels as kernels
from hf_stepquant_kernels import Token

from ..helpers import mixed_bits


def make_layout(geometry, method, window=3, widths=None):
    impact = torch.rand(geometry.value_heads, geometry.key_dim) + 0.5
    bits = mixed_bits(geometry, method, widths)
    return kernels.build_layout(geometry, bits, impact, method=method, window=1 if method == "paper" else window)


def make_state(geometry, batch=2):
    """Rows and columns of very different sizes, as real states have."""
    shape = (batch, geometry.value_heads, geometry.key_dim, geometry.value_dim)
    return torch.randn(shape) * torch.randn(*shape[:3], 1).exp() * torch.randn(*shape[:2], 1, shape[3]).mul(0.5).exp()


def make_token(geometry, batch=2, dtype=torch.float32):
    """Views of a wider tensor, as layers pass them. β reaches 2."""
    heads = (batch, geometry.value_heads)
    query, key = torch.randn(batch, geometry.key_heads, 2 * geometry.key_dim).to(dtype).chunk(2, dim=-1)
    value = torch.randn(*heads, geometry.value_dim + 3).to(dtype)[..., 3:]
    log_decay = -0.2 * torch.rand(*heads, geometry.key_dim)
    beta = (2 * torch.rand(heads)).to(dtype)
    return Token(query, key, value, log_decay if geometry.gate == "kda" else log_decay[..., 0], beta)


def to(token, device):
    return Token(*(tensor.to(device) for tensor in token))
