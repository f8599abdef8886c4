"""What a model and its stock cache would allocate, found by running it on the meta device, with no weights."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental import _config as fx_config
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
)

from .calling import cache_argument
from .families import state_shape
from .recurrence import listening


class Footprint(NamedTuple):
    """Bytes of the weights, and of one request's attention cache and convolution states."""

    weights: int
    attention: int
    convolution: int


def auto_class(config: Any) -> Any:
    """The class that loads a model for text: the text model alone, in the families that have one."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def _nbytes(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_nbytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) and held.ndim else 0


def _skip_recurrence(stock: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Any:
    return value, value.new_empty(0, 0)  # The stock function would loop over the prompt in Python.


def footprint(config: Any, dtype: torch.dtype, context: int) -> Footprint:
    shape = state_shape(config)
    # Sparse attention selects tokens by their values, which meta tensors lack. It caches them all either way.
    select_all = fx_config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]  # Added at import.
    with torch.device("meta"), torch.no_grad(), select_all, listening(shape, _skip_recurrence):
        options = {"dtype": dtype, "experts_implementation": "batched_mm"}
        model = auto_class(config).from_config(copy.deepcopy(config), **options).eval()
        cache = DynamicCache(config=model.config)
        token_ids = torch.zeros(1, context, dtype=torch.long)
        model.base_model(input_ids=token_ids, use_cache=True, **{cache_argument(model): cache})
    convolution = sum(_nbytes(vars(cache.layers[index])) for index in shape.layers)
    everything = sum(_nbytes(vars(layer)) for layer in cache.layers)
    return Footprint(sum(weight.nbytes for weight in model.parameters()), everything - convolution, convolution)
