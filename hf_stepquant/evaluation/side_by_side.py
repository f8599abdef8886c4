"""Several state formats as rows of one batch, so that one pass over the weights serves them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.attention import CheckedCache, attention_options, quantise_attention
from ..layers.intercept import listening
from ..layers.packed import PackedLayer
from ..layers.state import Workspace
from ..layers.step import advance
from ..model.calling import cache_argument
from ..model.families import state_shape
from ..plan import QuantPlan

# A plan, or `rounding(state, layer_idx)` for an FP32 state that imitates a format whenever it is stored.
StateFormat = QuantPlan | Callable[[Tensor, int], Tensor]


class SideBySide:
    """Call it with each `[B, T]` run of tokens in turn, for `[formats, B, vocabulary]` logits of the next token.

    A stock cache holds everything but the recurrent states.
    """

    def __init__(self, model: Any, formats: Sequence[StateFormat], backend: str, attention: Any = None) -> None:
        self._model, self._formats, self._shape = model, formats, state_shape(model.config)
        self._workspace = Workspace(backend, side_stream=False)
        cache = CheckedCache(config=model.config)
        if attention is not None:
            quantise_attention(cache.layers, self._shape.layers, attention_options(attention))
        self._options = {cache_argument(model): cache, "use_cache": True}
        self._states: dict[int, list[Any]] = {index: [None] * len(formats) for index in self._shape.layers}

    def __call__(self, token_ids: Tensor) -> Tensor:
        layers = iter(self._shape.layers)

        def listen(stock: Callable[..., Any], *inputs: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
            index, shares = next(layers), zip(*(x.split(len(token_ids)) for x in (*inputs, g, beta)), strict=True)
            outputs = [self._advance(stock, index, number, share, options) for number, share in enumerate(shares)]
            return torch.cat(outputs), g.new_zeros(len(g), 1)

        with listening(self._shape, listen):
            logits = self._model(token_ids.repeat(len(self._formats), 1), **self._options, logits_to_keep=1).logits
        if next(layers, None) is not None:
            raise RuntimeError("Some delta-rule layers did not call transformers' own recurrence.")
        return logits[:, -1].unflatten(0, (len(self._formats), -1))

    def _advance(
        self, stock: Callable[..., Any], index: int, number: int, inputs: Sequence[Tensor], options: dict[str, Any]
    ) -> Tensor:
        kind, states, (query, key, value, g, beta) = self._formats[number], self._states[index], inputs
        options = {**options, "initial_state": states[number], "output_final_state": True}
        if not isinstance(kind, QuantPlan):
            output, state = stock(query, key, value, g=g, beta=beta, **options)
            states[number] = kind(state, index)
            return output
        if states[number] is None:
            layer = PackedLayer(kind, index, self._workspace, 1)
            options |= {"initial_state": layer.state_for(len(value), value.shape[2], value.device), "is_first": True}
        output, states[number] = advance(stock, query, key, value, g, beta, **options)
        return output
