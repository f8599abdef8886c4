"""Passes of the model over the calibration samples, and the places in them at which states are taken."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..runner import Runner
from .scan import CHUNK
from .sums import Sample, Sums
from .tracing import Trace

MAX_STATES, ROUNDED_STATES = 64, 2


@dataclasses.dataclass(eq=False)
class Prefills:
    """`gains` are `[layers, Hv, V]`, as for `Sums`."""

    runner: Runner
    token_ids: Tensor
    seed: int
    states: int = MAX_STATES
    gains: Tensor | None = None
    title: str = "Calibrating"

    def __post_init__(self) -> None:
        self.shape, (samples, length) = self.runner.shape, self.token_ids.shape
        stride = min(CHUNK, max(length // 4, 1))
        places = [(sample, stop) for sample in range(samples) for stop in range(stride, length + 1, stride)]
        chosen = [places[index] for index in np.random.default_rng(self.seed).permutation(len(places))[: self.states]]
        self.num_states, self._samples = len(chosen), []
        for number, row in enumerate(self.token_ids):
            stops = sorted(stop for sample, stop in chosen if sample == number)
            rounded = [place for place, stop in enumerate(stops) if (number, stop) in chosen[:ROUNDED_STATES]]
            self._samples.append(Sample(number, row, stops, rounded))

    def part(self, samples: slice, states: int = MAX_STATES, length: int | None = None) -> "Prefills":
        return dataclasses.replace(self, token_ids=self.token_ids[samples, :length], states=states)

    def summed(
        self, purpose: str, terms: Callable[[Trace], Sequence[Tensor]], only_states: bool = False, **options: Any
    ) -> list[Tensor]:
        """The `[layers, Hv, ...]` sums over all samples, or over those that have a state. `options` are of `Sums`."""
        team, sums = self.runner.team, Sums(self.shape.layers, terms, self.seed, self.gains, **options)
        mine = [sample for sample in self._samples if sample.stops or not only_states][team.rank :: team.size]
        progress = tqdm(mine, desc=f"{self.title}: {purpose}", unit="sample", disable=team.rank > 0)
        return self.runner.summed(sums, progress)

    def zeros(self) -> Tensor:
        """A number for each key row of the model."""
        return torch.zeros(self.shape.row_shape, dtype=torch.float64, device="cpu")
