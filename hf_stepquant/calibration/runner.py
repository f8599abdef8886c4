"""All that calibration asks of a model. This runs it in transformers, and vLLM's plugin has a subclass."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model import likeness
from ..model.families import state_shape
from ..plan import QuantPlan
from .passes.gradients import head_gradients
from .passes.replay import replay
from .passes.sums import Sample, Sums
from .passes.team import Team
from .passes.tracing import trace_layers

logger = logging.getLogger("hf_stepquant")


class Runner:
    def __init__(self, model: Any) -> None:
        self._model, self.config, self.name = model, model.config, model.name_or_path
        self.shape, self.team = state_shape(model.config), Team(model)

    def weight_signs(self) -> str | None:
        return likeness.weight_signs(self._model.named_modules(), self.shape.layers)

    def summed(self, sums: Sums, samples: Iterable[Sample]) -> list[Tensor]:
        for sample in samples:
            trace_layers(self._model, self.shape, sample.token_ids, sample.stops, functools.partial(sums.visit, sample))
            sums.sweep(sample)
        return self.team.total(sums.stacked() if sums.totals else [])

    def column_information(self, segments: Tensor, seed: int) -> Tensor:
        """For `[N, kinds, T]` token ids, `[kinds, layers, Hv, V]`: the KL that a relative error in a column of a head's
        output causes. All ones if it cannot be measured."""
        mine = torch.zeros(segments.shape[1], *self.shape.column_shape, dtype=torch.float64, device="cpu")
        try:
            for index in range(self.team.rank, len(segments), self.team.size):
                generators = (np.random.default_rng([seed, index, kind]) for kind in range(len(mine)))
                draws = torch.from_numpy(np.stack([each.random(segments.shape[2]) for each in generators]))
                mine += head_gradients(self._model, self.shape, segments[index], draws)
        except RuntimeError as error:  # Some quantised weights have no backward pass.
            logger.warning("All heads and columns count alike in this plan, since gradients cannot be taken: %s", error)
            mine[:] = torch.nan
        (total,) = self.team.total([mine])
        return total if total.isfinite().all() else torch.ones_like(total)

    def replay(
        self, token_ids: Tensor, ends: Sequence[int], formats: Sequence[QuantPlan | str], advance: Callable[..., Any]
    ) -> Tensor:
        """As the function of that name. `advance` is told of progress, which comes to 1 for each layer."""
        return replay(self._model, token_ids, ends, formats, advance)
