"""What a model and its stock cache would allocate, found by running it on the meta device, with no weights."""

import copy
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

from ..layers.attention import quantise_attention
from ..layers.intercept import listening
from ..model.calling import cache_argument
from ..model.families import state_shape
from .peak import FusedAttention, Tally, recurrence
from .quantisation import declared, weights_nbytes


class Footprint(NamedTuple):
    """One request's bytes of attention cache and convolution states, and the most that its prompt takes beyond them."""

    attention: int
    convolution: int
    prefill: int


def auto_class(config: Any) -> Any:
    """The class that loads a model for text: the text model alone, in the families that have one."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def vision_tower(config: Any) -> dict[str, Any] | None:
    """The settings of the tower that engines load beside a Qwen3.5 model. transformers leaves it out for text."""
    return config.vision_config.to_dict() if hasattr(config, "vision_config") else getattr(config, "vision_tower", None)


def vision_parameters(settings: dict[str, Any]) -> int:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

    with torch.device("meta"):
        tower = Qwen3_5VisionModel(Qwen3_5VisionConfig(**settings))
    return sum(weight.numel() for weight in tower.parameters())


def _nbytes(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_nbytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) and held.ndim else 0


class MetaModel:
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self._shape = state_shape(config)

        with torch.device("meta"):
            self._model = auto_class(config).from_config(copy.deepcopy(config), dtype=dtype).eval()
        for module in self._model.modules():
            weight = getattr(module, "gate_up_proj", getattr(module, "up_proj", None))
            if isinstance(weight, Tensor) and hasattr(module, "num_experts"):
                module.forward = _grouped_experts(weight)
        self.parameters = sum(weight.numel() for weight in self._model.parameters())
        self.weights = sum(weight.nbytes for weight in self._model.parameters())
        tables = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        self.embeddings = sum(weight.numel() for weight in {table.weight for table in tables if table is not None})

    def quantised_weights(self) -> int | None:
        """The bytes of the weights as the config declares them, if it does so in a known way."""
        return weights_nbytes(declared(self._model.config), self._model.named_parameters())

    def attention_widths(self) -> list[int]:
        """How many keys, and how many values, each attention layer keeps for a token."""
        with torch.device("meta"), torch.no_grad(), listening(self._shape, recurrence(Tally(), True)):
            options = {cache_argument(self._model): (cache := DynamicCache(config=self._model.config))}
            self._model.base_model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=True, **options)
        held = (getattr(layer, side, None) for layer in cache.layers for side in ("keys", "values"))
        return [x.shape[1] * x.shape[3] for x in held if isinstance(x, Tensor) and x.ndim == 4]

    def check_attention_is_quantisable(self) -> None:
        quantise_attention(DynamicCache(config=self._model.config).layers, None)

    def footprint(self, context: int, chunk: int | None = None, fused: bool = True) -> Footprint:
        """`chunk` is `prefill_chunk_size`, and `fused` says that the recurrence needs no temporaries."""
        model, tally, last = self._model, Tally(), min(chunk or context, context)
        # Sparse attention selects tokens by their values, which meta tensors lack. It caches them all either way.
        select_all = fx_config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]
        listen = listening(self._shape, recurrence(tally, fused))
        with torch.device("meta"), torch.no_grad(), select_all, listen, FusedAttention(), tally:
            cache: Any = DynamicCache(config=model.config)
            for length in filter(None, (context - last, last)):
                tally.peak, token_ids = tally.alive, torch.zeros(1, length, dtype=torch.long)
                model.base_model(input_ids=token_ids, use_cache=True, **{cache_argument(model): cache})
        convolution = sum(_nbytes(cache.layers[index].conv_states) for index in self._shape.layers)
        everything = sum(_nbytes(vars(layer)) for layer in cache.layers)
        return Footprint(everything - convolution, convolution, tally.peak - everything)


def _grouped_experts(weight: Tensor) -> Any:
    """Takes the memory of `grouped_mm`, the default: for each choice of an expert, an input and an output or two."""

    def forward(hidden: Tensor, chosen: Tensor, *_: Any, **__: Any) -> Tensor:
        width = hidden.shape[-1]
        hidden.new_empty(chosen.numel(), width + max(2 * weight.shape[1:].numel() // width, 3 * width))
        return torch.empty_like(hidden)

    return forward
