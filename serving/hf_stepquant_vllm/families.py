"""The families that the plugin serves."""

from typing import Any

from hf_stepquant.model.families import state_shape
from hf_stepquant.plan import StateShape
from hf_stepquant_kernels import Geometry

FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "kimi_linear")


def served_shape(text_config: Any) -> StateShape:
    """The state of a model, from the config class that vLLM gave it."""
    family = text_config.model_type.removesuffix("_text")
    if family not in FAMILIES:
        raise ValueError(f"STEPQuant does not serve {family} models in vLLM. It serves {', '.join(FAMILIES)}.")
    if family != "kimi_linear":
        return state_shape(text_config)
    # vLLM has a class of its own for Kimi-Linear, with the checkpoint's names and layers that count from 1.
    sizes = getattr(text_config, "linear_attn_config", None) or {}
    if "kda_layers" not in sizes or sizes.get("use_full_rank_gate"):
        raise ValueError("STEPQuant serves kimi_linear only with kda_layers and a low-rank gate in linear_attn_config.")
    heads, width = sizes["num_heads"], sizes["head_dim"]
    layers = tuple(index for index in range(text_config.num_hidden_layers) if index + 1 in sizes["kda_layers"])
    return StateShape(family, layers, Geometry("kda", heads, heads, width, width))
