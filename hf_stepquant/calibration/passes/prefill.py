"""Passes of the model over the calibration samples, and the rounding error of states sampled on the way.

Nothing is kept from one layer's visit to the next but sums. A measurement that depends on an earlier one therefore
takes another pass: 64 states of a 27B model would be 9 GiB.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_stepquant_kernels import Layout, build_layout, round_trip
from hf_stepquant_kernels.reference.fit import fit, reconstruct
from hf_stepquant_kernels.reference.recurrence import rotate

from ...plan import StateShape
from .team import Team
from .tracing import CHUNK, Trace, trace_layers

MAX_STATES, ROUNDED_STATES = 64, 2


@dataclasses.dataclass(eq=False)
class Prefills:
    """The states that a visit sees are multiplied by any `[layers, Hv, V]` `gains`, as a page would hold them."""

    model: Any
    shape: StateShape
    token_ids: Tensor
    seed: int
    states: int = MAX_STATES
    gains: Tensor | None = None
    title: str = "Calibrating"

    def __post_init__(self) -> None:
        self.team, (samples, length) = Team(self.model), self.token_ids.shape
        stride = min(CHUNK, max(length // 4, 1))
        places = [(sample, stop) for sample in range(samples) for stop in range(stride, length + 1, stride)]
        self.stops: list[list[int]] = [[] for _ in range(samples)]
        chosen = [places[index] for index in np.random.default_rng(self.seed).permutation(len(places))[: self.states]]
        for sample, stop in chosen:
            self.stops[sample].append(stop)
        self.num_states, self._rounded = len(chosen), chosen[:ROUNDED_STATES]

    def part(self, samples: slice, states: int = MAX_STATES, length: int | None = None) -> "Prefills":
        return dataclasses.replace(self, token_ids=self.token_ids[samples, :length], states=states)

    def samples(self, purpose: str) -> Iterator[int]:
        """This process's samples. `team.total` turns a sum over them into the sum over all."""
        mine = range(self.team.rank, len(self.token_ids), self.team.size)
        return iter(mine if self.team.rank else tqdm(mine, desc=f"{self.title}: {purpose}", unit="sample"))

    def run(self, sample: int, visit: Callable[[Trace], None], *, states: bool) -> None:
        def visit_if_finite(trace: Trace) -> None:
            if not trace.size.isfinite().all():
                raise ValueError(
                    f"Layer {self.shape.layers[trace.layer]} gave NaN or infinite values on the calibration data. "
                    "Check the model's weights, or load it in BF16 or FP32."
                )
            if self.gains is not None:
                gains = self.gains[trace.layer, :, None].to(trace.size)
                trace = trace._replace(states=[state * gains for state in trace.states])
            visit(trace._replace(rounded=[n for n, stop in enumerate(stops) if (sample, stop) in self._rounded]))

        stops = sorted(self.stops[sample]) if states else ()
        trace_layers(self.model, self.shape, self.token_ids[sample], stops, visit_if_finite)

    def zeros(self, *trailing: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """A sum for each key row of the model."""
        return torch.zeros(*self.shape.row_shape, *trailing, dtype=dtype, device="cpu")


class RowErrors:
    """Under the paper's method, each row's mean squared error over the sampled states, at each of `widths`."""

    def __init__(self, prefills: Prefills, widths: Sequence[int], impact: Tensor, floor: Tensor) -> None:
        """`floor` gives some rows a least width, which is how pivots stay out of the fit."""
        self._prefills, self._widths, self._impact, self._floor = prefills, widths, impact, floor
        self._mine = prefills.zeros(len(widths))

    def mean(self) -> Tensor:
        return self._prefills.team.total(self._mine) / self._prefills.num_states

    def _layout(self, layer: int, width: int) -> Layout:
        bits = self._floor[layer].clamp(min=width)
        return build_layout(self._prefills.shape.geometry, bits, self._impact[layer], method="paper")

    def add(self, trace: Trace) -> None:
        for position, width in enumerate(self._widths if trace.states else ()):
            layout = self._layout(trace.layer, width).to(trace.size.device)
            errors = sum((round_trip(state, layout) - state)[0].square().mean(-1) for state in trace.states)
            self._mine[trace.layer, ..., position] += torch.as_tensor(errors).cpu()


class ReadoutErrors:
    """The same for the readout method, at less cost. Its rotation makes all rows alike but for their size, so a row's
    error is its energy times a share that depends on the head and the width. A few states give that share."""

    def __init__(self, prefills: Prefills, widths: Sequence[int]) -> None:
        """`widths` start with 0, at which the error is the energy."""
        self._prefills, self._energy = prefills, prefills.zeros()
        self._shares = prefills.zeros(len(widths))[:, :, 0].clone()  # summed over rows and states
        bits = torch.zeros(prefills.shape.row_shape[1:], dtype=torch.long, device="cpu")
        self._layouts = [build_layout(prefills.shape.geometry, bits + width, method="readout") for width in widths[1:]]

    def mean(self) -> Tensor:
        energy, shares = map(self._prefills.team.total, (self._energy, self._shares))
        shares = (shares / shares[..., :1]).nan_to_num(1)
        return (energy / self._prefills.num_states)[..., None] * shares[:, :, None]

    def add(self, trace: Trace) -> None:
        for state in trace.states:
            self._energy[trace.layer] += state[0].square().mean(-1).cpu()
        for index in trace.rounded:
            state = rotate(trace.states[index], self._layouts[0].spec)
            layouts = (layout.to(state.device) for layout in self._layouts)
            errors = [state, *(reconstruct(fit(state, layout), layout) - state for layout in layouts)]
            squared = torch.stack([error.square().mean(-1) for error in errors], dim=-1)
            self._shares[trace.layer] += (squared / squared[..., :1]).nan_to_num(0, 0).sum((0, 2)).cpu()
