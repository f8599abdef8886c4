"""What the packed layers of one model share. vLLM calls them one by one: the first begins the step, and the last ends
it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm.logger import init_logger

from hf_stepquant import QuantPlan
from hf_stepquant.model.likeness import warning_about
from hf_stepquant_engine import Frame, Group, States, states_for

from .batch import groups_of


class PackedModel:
    states: States

    def __init__(self, plan: QuantPlan, frame: Frame, backend: str, most_requests: int) -> None:
        self.plan, self.frame, self._backend, self._most_requests = plan, frame, backend, most_requests
        # A class attribute refers to this object, and must not keep a finished engine's layers alive.
        self._layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._first = self._last = -1
        self._groups: dict[int, list[Group]] = {}

    def add(self, layer: Any) -> tuple[Tensor, ...]:
        """Take in a new layer, and return the tables on the device that it needs."""
        if not self._layers:
            device, share = layer.conv1d.weight.device, (layer.tp_rank, layer.tp_size)
            self.states = states_for(self._backend, device)(self.plan, self.frame, share, device, self._most_requests)
        self._layers[layer.layer_idx] = layer
        self._first, self._last = min(self._layers), max(self._layers)
        return self.states.tables_of(layer.layer_idx)

    def bind(self, layer: Any) -> None:
        """A layer has a new pool. The weights have been loaded by then."""
        self.states.bind(layer.layer_idx, layer.kv_cache[1])
        convolutions = ((f"layers.{index}.conv1d", each.conv1d) for index, each in self._layers.items())
        if layer.layer_idx == self._first and not layer.tp_rank and (warning := warning_about(self.plan, convolutions)):
            init_logger("vllm.stepquant").warning_once(warning)

    def needs_rehearsal(self, layer: Any) -> bool:
        """Layers take the same GPU kernels, but for those of a basis. The first of each kind compiles them."""
        kinds = {index: self.states.layouts[index].basis is None for index in self._layers}
        first_alike = min(index for index in kinds if kinds[index] == kinds[layer.layer_idx])
        return self._backend == "triton" and layer.layer_idx == first_alike

    @contextlib.contextmanager
    def turn_of(self, layer: Any, by_layer: dict[str, Any]) -> Iterator[list[Group]]:
        """The layer's groups, given every layer's metadata."""
        if layer.layer_idx == self._first:
            self._begin(by_layer)
        yield self._groups[layer.layer_idx]
        if layer.layer_idx == self._last:
            self.states.end()
            self._groups = {}

    def _begin(self, by_layer: dict[str, Any]) -> None:
        sharing: dict[int, tuple[list[Group], dict[int, Tensor]]] = {}  # Layers of one cache group share metadata.
        for index, layer in self._layers.items():
            metadata = by_layer[layer.prefix]
            if id(metadata) not in sharing:
                sharing[id(metadata)] = groups_of(metadata, self.states.most_prompts), {}
            self._groups[index], pools = sharing[id(metadata)]
            pools[index] = layer.kv_cache[1]
        self.states.begin((group, pools) for groups, pools in sharing.values() for group in groups)
