"""How much the model's predictions depend on each head and column, by backward passes over some short segments."""

import logging

import numpy as np
import torch
from torch import Tensor

from .gradients import head_gradients
from .prefill import Prefills

logger = logging.getLogger("hf_stepquant")

# The activations of two segments come to under 4 GiB in a model of 27B parameters.
_SEGMENTS, _LENGTH, _REPEATS = 16, 64, 4
# Other text depends on other heads, so a power under 1 and a floor bring the measured shares closer together.
_TRUST, _FLOOR = 0.75, 0.01


def _segments(prefills: Prefills, index: int) -> Tensor:
    """Some of the text, and then random tokens that repeat. Those depend on early layers up to ten times as much."""
    samples, length = prefills.token_ids.shape
    generator = np.random.default_rng([prefills.seed, index])
    start = generator.integers(max(length - _LENGTH, 0) + 1)
    text = prefills.token_ids[index % samples, start : start + _LENGTH]
    drawn = generator.integers(int(prefills.token_ids.max()) + 1, size=_LENGTH // _REPEATS)
    return torch.stack([text, torch.from_numpy(drawn).repeat(_REPEATS)[: len(text)].to(text)])


def column_information(prefills: Prefills) -> Tensor:
    """`[2, layers, Hv, V]`: the KL that a relative error in a column of a head's output causes, on text and on random
    tokens. All ones if it cannot be measured."""
    team, mine = prefills.team, torch.zeros(2, *prefills.shape.column_shape, dtype=torch.float64, device="cpu")
    try:
        for index in range(team.rank, min(_SEGMENTS, 4 * len(prefills.token_ids)), team.size):
            segments = _segments(prefills, index)
            generators = (np.random.default_rng([prefills.seed, index, kind]) for kind in range(2))
            draws = torch.from_numpy(np.stack([each.random(segments.shape[1]) for each in generators]))
            mine += head_gradients(prefills.model, prefills.shape, segments, draws)
    except RuntimeError as error:  # Some quantised weights have no backward pass.
        logger.warning("All heads and columns count alike in this plan, since gradients cannot be taken: %s", error)
        mine[:] = torch.nan
    total = team.total(mine)
    return total if total.isfinite().all() else torch.ones_like(total)


def head_sensitivity(information: Tensor, gains: Tensor) -> Tensor:
    """`[layers, Hv, 1]`, of mean 1: the same for an error that is spread evenly over a head's columns in its page."""
    total = (information / gains.double().square()).mean(-1)
    shares = (total / total.mean((1, 2), keepdim=True)).mean(0)
    shares = (shares + _FLOOR) ** _TRUST if shares.isfinite().all() else torch.ones_like(shares)
    return (shares / shares.mean())[..., None]
