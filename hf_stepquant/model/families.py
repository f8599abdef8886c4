"""The model families that have delta-rule layers, and reading their geometry from a config."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hf_stepquant_kernels import Token

from ..plan import StateShape
from .checks import remote_code
from .rules import GDN, KDA, modeling

RULES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), GDN),
    **dict.fromkeys(("olmo_hybrid", "lara_mini"), GDN),
    **dict.fromkeys(("kimi_linear", "bailing_hybrid", "glm5_next"), KDA),
}


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def state_shape(config: Any) -> StateShape:
    text = text_config(config)
    family = text.model_type.removesuffix("_text")
    if type(text).__module__.startswith("transformers_modules"):
        raise ValueError(remote_code(family))
    kinds = (getattr(text, "layer_types", None) or ())[: getattr(text, "num_hidden_layers", None)]
    layers = tuple(index for index, kind in enumerate(kinds) if kind == "linear_attention")
    if family not in RULES or not layers:
        raise ValueError(
            f"This {family} model has no delta-rule layer, so there is no recurrent state to pack. Use another cache "
            f"with it, or a model with linear-attention layers from one of these families: {', '.join(RULES)}."
        )
    return StateShape(family, layers, RULES[family].geometry(text))


def stock_step(shape: StateShape) -> Callable[[Tensor, Token], Tensor]:
    """transformers' own decode step, as a function that updates a dense state in place and returns the output."""
    rule = RULES[shape.model_type]
    return functools.partial(rule.stock_step, getattr(modeling(shape.model_type), rule.functions[0]))
