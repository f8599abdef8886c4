"""The recurrence over a whole prompt, with the state after every chunk. transformers' own gives only the last."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_stepquant_kernels import Geometry, Token, normalize

_LEAST_LOG = -18.0  # A smaller factor is lost in FP32 anyway, and would lead to denormal numbers, which are slow.


def scan(
    token: Token, unit_keys: bool, geometry: Geometry, chunk: int, stops: Collection[int]
) -> tuple[Tensor, list[Tensor]]:
    """For `[1, T, ...]` tokens with one decay a head: the output, and the states at `stops`, which `chunk` divides."""
    length, heads = token.value.shape[1:3]

    def chunked(x: Tensor) -> Tensor:
        return F.pad(x[0].float(), (0, 0, 0, 0, 0, -length % chunk)).unflatten(0, (-1, chunk)).transpose(1, 2)

    query, key = (chunked(normalize(x) if unit_keys else x) for x in token[:2])
    value, beta, so_far = (
        chunked(token.value),
        chunked(token.beta[..., None]),
        chunked(token.log_decay[..., None]).cumsum(2),
    )
    readers, sharers = torch.cat([query * geometry.query_scale, key], dim=2), heads // key.shape[1]
    overlaps, decays = (
        readers @ key.mT,
        (so_far.clamp(min=_LEAST_LOG).exp(), (so_far[:, :, -1:] - so_far).clamp(min=_LEAST_LOG).exp()),
    )
    state, outputs, states = value.new_zeros(heads, key.shape[-1], value.shape[-1]), [], []
    for index, (reader, overlap, log, written, strength, since, until) in enumerate(
        zip(readers, overlaps, so_far, value, beta, *decays, strict=True), 1
    ):
        reader, between = reader.repeat_interleave(sharers, 0), (log - log.mT).clamp(_LEAST_LOG, 0).exp().tril()
        by_query, by_key = overlap.repeat_interleave(sharers, 0).chunk(2, dim=1)
        read, held = torch.bmm(reader, state).chunk(2, dim=1)
        updates = strength * (written.addcmul(held, since, value=-1) if geometry.traits.erases else written)
        if geometry.traits.erases:  # Each update also takes away what the chunk's earlier ones wrote for its key.
            updates = torch.linalg.solve_triangular(
                strength * by_key * between, updates, upper=False, unitriangular=True
            )
        outputs.append(torch.baddbmm(read * since, by_query * between, updates))
        state = torch.baddbmm(state * since[:, -1:], reader[:, chunk:].mT, updates * until)
        if index * chunk in stops:
            states.append(state[None])
    return torch.cat(outputs, dim=1).transpose(0, 1)[None, :length].to(token.value.dtype).contiguous(), states
