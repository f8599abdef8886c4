"""Teacher-forced decoding through a cache."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..seam import cache_argument


class Decoded(NamedTuple):
    """`[B, steps, vocabulary]` log probabilities, and the time that the steps took."""

    log_probs: Tensor
    seconds: float


@torch.no_grad()
def decode(model: Any, token_ids: Tensor, cache: Any, prompt_length: int) -> Decoded:
    """Read the first `prompt_length` of `[B, T]` tokens at once, then feed each of the others alone."""
    options = {cache_argument(model): cache, "use_cache": True, "logits_to_keep": 1}
    model(token_ids[:, :prompt_length], **options)
    start = time.perf_counter()
    logits = [model(token, **options).logits[:, -1] for token in token_ids[:, prompt_length:].split(1, dim=1)]
    log_probs = torch.stack(logits, dim=1).float().log_softmax(-1).cpu()
    return Decoded(log_probs, time.perf_counter() - start)


def divergence(exact: Decoded, rounded: Decoded) -> Tensor:
    """`[B, steps]` KL(exact ‖ rounded), in nats."""
    return (exact.log_probs.exp() * (exact.log_probs - rounded.log_probs)).sum(-1)
