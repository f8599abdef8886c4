"""Spending a budget on units whose choices each cost one step more than the last.

`costs[unit, choice]` is the error that a choice leaves. Both solvers return each unit's choice, and the choices sum
to at most `steps`.
"""

import numpy as np
import torch
from torch import Tensor


def allocate_exactly(costs: Tensor, steps: int) -> Tensor:
    """The least total error, by dynamic programming over the budget. Of equal errors, it takes the wider choice."""
    table = costs.double().numpy()
    units, choices = table.shape
    steps = min(steps, units * (choices - 1))
    best = np.zeros(steps + 1)
    taken = np.zeros((units, steps + 1), dtype=np.uint8)
    for unit in range(units):
        previous, best = best, best + table[unit, 0]
        for choice in range(1, min(choices, steps + 1)):
            candidate = previous[:-choice] + table[unit, choice]
            better = candidate <= best[choice:]
            best[choice:][better], taken[unit, choice:][better] = candidate[better], choice
    result = np.zeros(units, dtype=np.int64)
    for unit in reversed(range(units)):
        result[unit] = taken[unit, steps]
        steps -= int(result[unit])
    return torch.from_numpy(result)


def allocate_by_multiplier(costs: Tensor, steps: int) -> Tensor:
    """Take every step whose gain passes a Lagrange multiplier, then spend all that is left greedily."""
    table = costs.double().numpy()
    units, choices = table.shape
    top = choices - 1
    if steps >= units * top:
        return torch.from_numpy(np.full(units, top))

    def gain(start: int, end: int) -> np.ndarray:
        return (table[:, start] - table[:, end]) / (end - start)

    # A step's gain on the unit's lower convex hull. The multiplier is the largest such gain that doesn't fit.
    gains = np.stack(
        [
            np.min([np.max([gain(start, end) for end in range(step + 1, choices)], 0) for start in range(step + 1)], 0)
            for step in range(top)
        ]
    )
    multiplier = -np.partition(-gains.ravel(), steps)[steps]
    result = (gains > multiplier).sum(0)
    while left := steps - int(result.sum()):
        unfinished = np.flatnonzero(result < top)
        next_gain = table[unfinished, result[unfinished]] - table[unfinished, result[unfinished] + 1]
        result[unfinished[np.flatnonzero(next_gain == next_gain.max())[:left]]] += 1
    return torch.from_numpy(result)
