"""A cache that imitates a state format in FP32."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from .families import state_shape


class SimulatedCache(DynamicCache):
    """Passes each delta-rule state through `rounding(state, layer_idx)` whenever it is stored. It saves no memory."""

    def __init__(self, config: Any, rounding: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__(config=config)
        self._rounding, self._rounded_layers = rounding, state_shape(config).layers

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        if layer_idx in self._rounded_layers:
            recurrent_states = self._rounding(recurrent_states, layer_idx)
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)
