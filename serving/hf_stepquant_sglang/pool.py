"""SGLang's pool of states, with packed pages in it.

SGLang declares one shape for all layers, but it clears and copies a slot in all of them at once. So the plugin declares
the mean page, and lays a slot's pages side by side at their own sizes:

    slot   │ layer 0's page │ layer 1's page       │ layer 2's │ padding │
    to     │ "layer 0"         │ "layer 1"         │ "layer 2"         │
    SGLang
"""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from hf_stepquant import QuantPlan
from hf_stepquant_kernels.geometry import round_up


class SlotLayout:
    """Where the pages lie in a slot of one process. Every process declares the size of the largest's slot."""

    def __init__(self, plan: QuantPlan, rank: int, processes: int) -> None:
        layers, cpu = plan.shape.layers, torch.device("cpu")
        specs = [[plan.layout(index, cpu, (each, processes)).spec for index in layers] for each in range(processes)]
        sizes = [[round_up(spec.page_nbytes, 16) for spec in own] for own in specs]
        self._bounds = dict(zip(layers, itertools.pairwise([0, *itertools.accumulate(sizes[rank])]), strict=True))
        self.nbytes = round_up(max(map(sum, sizes)), 16 * len(layers))
        self.record_shape = specs[0][0].geometry.value_heads, specs[0][0].record_offsets.end

    def declared(self, params: Any) -> Any:
        """SGLang's description of a model's state, with the mean page in the place of each layer's matrices."""
        words = self.nbytes // len(self._bounds) // params.dtype.temporal.itemsize
        return dataclasses.replace(params, shape=dataclasses.replace(params.shape, temporal=(1, 1, words)))

    def arrange(self, pool: Any, rows: int, drafts: int | None) -> dict[int, Tensor]:
        """Rearrange a new `MambaPool`, and return each layer's pages. With drafts, give it `rows` of records."""
        layers, slots, *shape = pool.mamba_cache.temporal.shape
        by_slot = pool.mamba_cache.temporal.view(slots, layers, *shape)
        changes = {"temporal": by_slot.transpose(0, 1)}
        if drafts is not None:
            changes["intermediate_ssm"] = by_slot.new_zeros(layers, rows, drafts, *self.record_shape, dtype=torch.uint8)
        pool.mamba_cache = dataclasses.replace(pool.mamba_cache, **changes)
        memory = by_slot.flatten(1).view(torch.uint8)
        return {layer: memory[:, start:end] for layer, (start, end) in self._bounds.items()}
