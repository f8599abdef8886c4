"""Decoding the same tokens in several formats at once, so that no distribution over the vocabulary is kept."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..model.calling import evaluating, input_device
from .contenders import Contender
from .side_by_side import SideBySide


class Scores(NamedTuple):
    """`[contenders, sequences, steps]`: KL from the first contender, the next token's loss, and the likeliest token."""

    divergences: Tensor
    losses: Tensor
    top_tokens: Tensor


def _decoder(model: Any, contenders: Sequence[Contender], backend: str) -> Callable[[Tensor], Tensor]:
    """Quantised attention may round all the rows of a batch together, so such a contender gets a batch of its own."""
    runs = [list(run) for _, run in itertools.groupby(contenders, lambda x: x.attention and x.name)]
    batches = [SideBySide(model, [x.format for x in run], backend, run[0].attention) for run in runs]
    return lambda token_ids: torch.cat([logits_after(token_ids) for logits_after in batches])


def score(
    model: Any,
    token_ids: Tensor,
    contenders: Sequence[Contender],
    prompt_length: int,
    batch_size: int,
    backend: str = "auto",
) -> Scores:
    """Only steps after the prompt are scored. The prompt's own pass never reads a rounded state."""
    batches, positions = token_ids.split(batch_size), range(prompt_length, token_ids.shape[1] - 1)
    purpose = f"Decoding {len(contenders)} state formats"
    scores = torch.empty(3, len(contenders), len(token_ids), len(positions), dtype=torch.float64)
    with evaluating(model), tqdm(total=len(batches) * len(positions), desc=purpose, unit="step") as progress:
        for batch, rows in zip(batches, scores.split(batch_size, dim=2), strict=True):
            batch, logits_after = batch.to(input_device(model)), _decoder(model, contenders, backend)
            logits_after(batch[:, :prompt_length])
            for step, position in enumerate(positions):
                every = logits_after(batch[:, position, None]).float().log_softmax(-1)
                terms = (every[0].exp() * (every[0] - every)).masked_fill(every[0].isneginf(), 0)
                losses = -every[:, range(len(batch)), batch[:, position + 1].to(every.device)]
                rows[..., step] = torch.stack([terms.sum(-1), losses, every.argmax(-1).float()])
                progress.update()
    return Scores(scores[0], scores[1], scores[2].long())
