"""The families that the engines' plugins serve, and their sizes as the engines' own config classes give them."""

from collections.abc import Sequence
from typing import Any

from hf_stepquant.model.families import RULES, state_shape
from hf_stepquant.plan import StateShape
from hf_stepquant_kernels import Geometry

FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "kimi_linear", "nemotron_h", "granitemoehybrid")


def served_shape(text_config: Any, layers: Sequence[int] | None = None) -> StateShape:
    """`layers` are the recurrent ones, for an engine that does not go by the config's `layer_types`."""
    family = text_config.model_type.removesuffix("_text")
    if family not in FAMILIES:
        raise ValueError(f"STEPQuant does not serve {family} models in this engine. It serves {', '.join(FAMILIES)}.")
    if family == "nemotron_h" and layers is None:  # NVIDIA's checkpoints bring a config class, which has only this.
        layers = [index for index, letter in enumerate(text_config.hybrid_override_pattern) if letter == "M"]
    if family != "kimi_linear":
        if layers is None:
            return state_shape(text_config)
        return StateShape(family, tuple(layers), RULES[family].geometry(text_config))
    # The engines' class for Kimi-Linear has the checkpoint's names, and layers that count from 1.
    sizes = getattr(text_config, "linear_attn_config", None) or {}
    if "kda_layers" not in sizes or sizes.get("use_full_rank_gate"):
        raise ValueError("STEPQuant serves kimi_linear only with kda_layers and a low-rank gate in linear_attn_config.")
    heads, width = sizes["num_heads"], sizes["head_dim"]
    layers = tuple(index for index in range(text_config.num_hidden_layers) if index + 1 in sizes["kda_layers"])
    return StateShape(family, layers, Geometry("kda", heads, heads, width, width))


def attention_layers(text_config: Any, shape: StateShape) -> int:
    """How many there are. In Nemotron-H, an MLP is a layer of its own."""
    if shape.model_type == "nemotron_h":
        return text_config.hybrid_override_pattern.count("*")
    return text_config.num_hidden_layers - len(shape.layers)


def attention_values(text_config: Any, tensor_parallel: int) -> int:
    """The keys and values that one process caches for a token, in one attention layer."""
    if text_config.model_type == "kimi_linear":
        return text_config.kv_lora_rank + text_config.qk_rope_head_dim
    width = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    return 2 * max(text_config.num_key_value_heads // tensor_parallel, 1) * width


def convolution_values(text_config: Any, shape: StateShape, tensor_parallel: int, drafts: int = 0) -> int:
    """The inputs that one process keeps for a request's convolution, in one layer."""
    names, share = ("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"), shape.share(tensor_parallel).geometry
    found = (getattr(text_config, name) for name in names if hasattr(text_config, name))
    width = next(found, None) or text_config.linear_attn_config["short_conv_kernel_size"]
    return (2 * share.key_heads * share.key_dim + share.value_heads * share.value_dim) * (width - 1 + drafts)
