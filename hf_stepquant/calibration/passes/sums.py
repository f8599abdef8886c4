"""The sums of one pass over the samples, kept by each process for the heads and layers that it runs.

Nothing else is kept from one layer's visit to the next. A measurement that depends on an earlier one therefore takes
another pass: 64 states of a 27B model would be 9 GiB.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .adjoint import DRAWS, row_weights
from .tracing import Trace

# Layers' inputs are collected, up to this many bytes, so that one backward sweep serves several layers.
WAITING_NBYTES = 2**26


class Sample(NamedTuple):
    """States are taken after each of `stops` tokens, and `rounded` is as in a `Trace`."""

    number: int
    token_ids: Tensor
    stops: Sequence[int]
    rounded: Sequence[int]


@dataclasses.dataclass
class Sums:
    """Until its first visit, this can be sent to another process.

    Attributes:
        layers: The model's recurrent layers.
        terms: What a trace adds to each sum, with the value heads on the first axis.
        gains: The states that `terms` sees are multiplied by these, as a page would hold them.
        adjoint: A last sum, of each sample's `row_weights` or of their moments.
        totals: By a layer's position, and then by the number of the sum.
    """

    layers: tuple[int, ...]
    terms: Callable[[Trace], Sequence[Tensor]]
    seed: int
    gains: Tensor | None = None
    adjoint: Literal["weights", "moments"] | None = None
    dtype: torch.dtype = torch.float64
    totals: dict[int, dict[int, Tensor]] = dataclasses.field(default_factory=dict)
    _waiting: list[Trace] = dataclasses.field(default_factory=list)

    def _add(self, layer: int, number: int, term: Tensor, dtype: torch.dtype) -> None:
        sums = self.totals.setdefault(layer, {})
        sums[number] = term.cpu().to(dtype) + sums.get(number, 0)

    def visit(self, sample: Sample, trace: Trace) -> None:
        if not trace.size.isfinite().all():
            raise ValueError(
                f"Layer {self.layers[trace.layer]} gave NaN or infinite values on the calibration data. Check the "
                "model's weights, or load it in BF16 or FP32."
            )
        if self.gains is not None:
            gains = trace.own(self.gains)[:, None].to(trace.size)
            trace = trace._replace(states=[state * gains for state in trace.states])
        for number, term in enumerate(self.terms(trace._replace(rounded=sample.rounded))):
            self._add(trace.layer, number, term, self.dtype)
        if self.adjoint is not None:
            waiting, nbytes = self._waiting, trace.query.nbytes + trace.key.nbytes + trace.log_decay.nbytes
            if waiting and (waiting[0].key.device != trace.key.device or len(waiting) * nbytes >= WAITING_NBYTES):
                self.sweep(sample)
            # q and k are views of a larger tensor, which should not be kept.
            self._waiting.append(trace._replace(query=trace.query.clone(), key=trace.key.clone(), states=[]))

    def sweep(self, sample: Sample) -> None:
        """Call this after a sample's last layer."""
        traces, self._waiting = self._waiting, []
        if not traces:
            return
        signs = np.random.default_rng([self.seed, sample.number]).choice([-1.0, 1.0], (len(traces[0].key), DRAWS))
        sizes = len(traces), traces[0].geometry.value_heads, *[traces[0].geometry.key_dim] * 2
        moments = traces[0].size.new_zeros(sizes, dtype=torch.float32) if self.adjoint == "moments" else None
        weights = row_weights(traces, torch.from_numpy(signs).float(), moments)
        for trace, found in zip(traces, weights if moments is None else moments, strict=True):
            self._add(trace.layer, -1, found, self.dtype if moments is None else moments.dtype)

    def stacked(self) -> list[Tensor]:
        """Each sum as `[layers, Hv, ...]`."""
        by_layer = (self.totals[layer].values() for layer in range(len(self.layers)))
        return [torch.stack(each) for each in zip(*by_layer, strict=True)]
