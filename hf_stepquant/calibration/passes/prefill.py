"""Passes of the model over the calibration samples, and the rounding error of states sampled on the way.

Nothing is kept from one layer's visit to the next but sums. A measurement that depends on an earlier one therefore
takes another pass: 64 states of a 27B model would be 9 GiB.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_stepquant_kernels import Layout, build_layout, round_trip

from ...plan import StateShape
from .team import Team
from .tracing import Trace, trace_layers

MAX_STATES = 64
# States are sampled at multiples of the prefill functions' chunk, so that stopping there wastes no work.
_CHUNK = 64


class Prefills:
    def __init__(self, model: Any, shape: StateShape, token_ids: Tensor, seed: int, states: int = MAX_STATES) -> None:
        self.model, self.shape, self.token_ids, self.seed = model, shape, token_ids, seed
        self.team = Team(model)
        samples, length = token_ids.shape
        stride = min(_CHUNK, max(length // 4, 1))
        places = [(sample, stop) for sample in range(samples) for stop in range(stride, length + 1, stride)]
        self.stops: list[list[int]] = [[] for _ in range(samples)]
        for index in np.random.default_rng(seed).permutation(len(places))[:states]:
            self.stops[places[index][0]].append(places[index][1])
        self.num_states = min(len(places), states)

    def part(self, samples: slice, states: int = MAX_STATES) -> "Prefills":
        return Prefills(self.model, self.shape, self.token_ids[samples], self.seed, states)

    def samples(self, purpose: str) -> Iterator[int]:
        """This process's samples. `team.total` turns a sum over them into the sum over all."""
        mine = range(self.team.rank, len(self.token_ids), self.team.size)
        return iter(mine if self.team.rank else tqdm(mine, desc=f"Calibrating: {purpose}", unit="sample"))

    def run(self, sample: int, visit: Callable[[Trace], None], *, states: bool) -> None:
        def visit_if_finite(trace: Trace) -> None:
            if not trace.size.isfinite().all():
                raise ValueError(
                    f"Layer {self.shape.layers[trace.layer]} gave NaN or infinite values on the calibration data. "
                    "Check the model's weights, or load it in BF16 or FP32."
                )
            visit(trace)

        stops = self.stops[sample] if states else ()
        trace_layers(self.model, self.shape, self.token_ids[sample], stops, visit_if_finite)

    def zeros(self, *trailing: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """A sum for each key row of the model."""
        return torch.zeros(*self.shape.row_shape, *trailing, dtype=dtype, device="cpu")


class RowErrors:
    """Each row's mean squared error over the sampled states, with all rows at each of `widths` in turn."""

    def __init__(
        self,
        prefills: Prefills,
        method: str,
        widths: Sequence[int],
        impact: Tensor | None = None,
        floor: Tensor | None = None,
    ) -> None:
        """`floor` gives some rows a least width, which is how pivots stay out of the fit."""
        self._prefills, self._method, self._widths, self._impact = prefills, method, widths, impact
        self._floor = prefills.zeros().long() if floor is None else floor
        self._mine = prefills.zeros(len(widths))

    def mean(self) -> Tensor:
        return self._prefills.team.total(self._mine) / self._prefills.num_states

    def _layout(self, layer: int, width: int) -> Layout:
        impact = None if self._impact is None else self._impact[layer]
        bits = self._floor[layer].clamp(min=width)
        return build_layout(self._prefills.shape.geometry, bits, impact, method=self._method)

    def add(self, trace: Trace) -> None:
        for position, width in enumerate(self._widths if trace.states else ()):
            layout = self._layout(trace.layer, width).to(trace.size.device)
            errors = sum((round_trip(state, layout) - state)[0].square().mean(-1) for state in trace.states)
            self._mine[trace.layer, ..., position] += torch.as_tensor(errors).cpu()
