"""SGLang's pool of states, with packed pages in it.

SGLang declares one shape for all layers, but it clears and copies a slot in all of them at once. So the plugin declares
the mean page, and lays a slot's pages side by side at their own sizes:

    slot   │ layer 0's page │ layer 1's page       │ layer 2's │ padding │
    to     │ "layer 0"         │ "layer 1"         │ "layer 2"         │
    SGLang
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hf_stepquant import QuantPlan
from hf_stepquant_kernels.geometry import round_up


class SlotLayout:
    """Where the pages lie in a slot of one process. Every process declares the largest mean page of any.

    Attributes:
        nbytes: Of a slot of all the model's layers, at that mean.
    """

    def __init__(self, plan: QuantPlan, rank: int, processes: int, stages: Sequence[Sequence[int]] = ()) -> None:
        """`stages` are the recurrent layers of each stage of a pipeline."""
        layers, cpu = plan.shape.layers, torch.device("cpu")
        specs = [
            {index: plan.layout(index, cpu, (each, processes)).spec for index in layers} for each in range(processes)
        ]
        sizes = [{index: round_up(spec.page_nbytes, 16) for index, spec in own.items()} for own in specs]
        means = (-(-sum(own[index] for index in stage) // len(stage)) for own in sizes for stage in stages or [layers])
        self._sizes, self.nbytes, spec = sizes[rank], round_up(max(means), 16) * len(layers), specs[0][layers[0]]
        self.record_shape = spec.geometry.value_heads, spec.record_offsets.end

    def declared(self, params: Any) -> Any:
        """SGLang's description of a model's state, with the mean page in the place of each layer's matrices."""
        words = self.nbytes // len(self._sizes) // params.dtype.temporal.itemsize
        return dataclasses.replace(params, shape=dataclasses.replace(params.shape, temporal=(1, 1, words)))

    def arrange(self, pool: Any, rows: int, drafts: int | None) -> None:
        """Rearrange a new `MambaPool`, and give it its slots as bytes and each layer's pages. With drafts, it also gets
        `rows` of records."""
        layers, slots, *shape = pool.mamba_cache.temporal.shape
        by_slot = pool.mamba_cache.temporal.view(slots, layers, *shape)
        changes = {"temporal": by_slot.transpose(0, 1)}
        if drafts is not None:
            changes["intermediate_ssm"] = by_slot.new_zeros(layers, rows, drafts, *self.record_shape, dtype=torch.uint8)
        pool.mamba_cache = dataclasses.replace(pool.mamba_cache, **changes)
        pool.stepquant_slots = by_slot.flatten(1).view(torch.uint8)
        bounds = itertools.pairwise([0, *itertools.accumulate(self._sizes[layer] for layer in pool.mamba_layer_ids)])
        pool.stepquant_pages = {
            layer: pool.stepquant_slots[:, start:end]
            for layer, (start, end) in zip(pool.mamba_layer_ids, bounds, strict=True)
        }
