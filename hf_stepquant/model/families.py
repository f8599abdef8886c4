"""The model families that have delta-rule layers, and reading their geometry from a config."""

from typing import Any

from hf_stepquant_kernels import Geometry

from ..plan import StateShape
from .checks import remote_code

GATES = {
    "qwen3_next": "gdn",
    "qwen3_5": "gdn",
    "qwen3_5_moe": "gdn",
    "qwen4": "gdn",
    "qwen4_moe": "gdn",
    "qwen4_exp": "gdn",
    "olmo_hybrid": "gdn",
    "lara_mini": "gdn",
    "kimi_linear": "kda",
    "bailing_hybrid": "kda",
    "glm5_next": "kda",
}
# The module-level functions through which a family's layers reach their state.
FUNCTIONS = {
    "gdn": ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"),
    "kda": ("recurrent_kimi_delta_attention", "chunk_kimi_delta_attention"),
}
# The config attributes that hold value heads, key heads, key dim and value dim.
_SIZES = {
    "gdn": ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "kda": ("linear_num_heads", "linear_num_heads", "linear_head_dim", "linear_head_dim"),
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
    if family not in GATES or not layers:
        raise ValueError(
            f"This {family} model has no delta-rule layer, so there is no recurrent state to pack. Use another cache "
            f"with it, or a model with linear-attention layers from one of these families: {', '.join(GATES)}."
        )
    gate = GATES[family]
    return StateShape(family, layers, Geometry(gate, *(getattr(text, name) for name in _SIZES[gate])))
