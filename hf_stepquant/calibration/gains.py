"""A gain for each value column, so that a few large columns do not drown those that they are rotated together with.

With `P` a column's energy and `Q` the information in an error there, rounding costs `Σ P g² · Σ Q / g²`. That is least
at `g⁴ = Q / P`.
"""

from torch import Tensor

from hf_stepquant_kernels.layout import MAX_GAIN

from .passes.prefill import Prefills
from .passes.tracing import Trace

# Other text may use any column, so each gets this share of the median on top. Outliers would set the mean.
_DOUBT = 0.01


def column_energy(prefills: Prefills) -> Tensor:
    """`[layers, Hv, V]`: each column's mean share of a state's energy."""
    return prefills.summed("columns", _column_shares)[0] / prefills.num_states


def _column_shares(trace: Trace) -> list[Tensor]:
    return [trace.summed(lambda state: _shares(state.square().sum(-2)))]


def _shares(x: Tensor) -> Tensor:
    """Of mean 1 on the last axis. A head of zeros gets equal shares."""
    return (x / x.mean(-1, keepdim=True)).nan_to_num(1)


def _with_doubt(shares: Tensor) -> Tensor:
    return shares + _DOUBT * shares.median(-1, keepdim=True).values.clamp(min=1e-4)


def balanced_gains(energy: Tensor, information: Tensor) -> Tensor:
    """FP16 gains that leave each head's energy as it is. `information` has a leading axis for the kinds of text."""
    energy = _with_doubt(energy)
    # The doubt goes on the product, which stays the same if a model scales a column up and scales its output down.
    gains = _with_doubt(_shares(information * energy).mean(0)) ** 0.25 / energy.sqrt()
    gains *= (energy.sum(-1, keepdim=True) / (energy * gains.square()).sum(-1, keepdim=True)).sqrt()
    return gains.clamp(1 / MAX_GAIN, MAX_GAIN).half()
