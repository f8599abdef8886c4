"""The families that the engines' plugins serve, and their sizes as the engines' own config classes give them."""

from collections.abc import Sequence
from typing import Any

from hf_stepquant.model.families import FAMILIES, refuse_lightning, state_shape
from hf_stepquant.plan import StateShape
from hf_stepquant_kernels import Geometry

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def not_served(family: str, engine: str) -> str | None:
    served = [name for name, row in FAMILIES.items() if engine in row.engines]
    return (
        None
        if family in served
        else f"STEPQuant does not serve {family} in {ENGINES[engine]}, only {', '.join(served)}."
    )


def served_shape(text: Any, engine: str, layers: Sequence[int] | None = None) -> StateShape:
    """From a text config, which may have a checkpoint's own spelling. SGLang also gives the recurrent `layers`."""
    if problem := not_served(family := text.model_type.removesuffix("_text"), engine):
        raise ValueError(problem)
    refuse_lightning(text)
    if (layers := _layers_in_vllm(text, family) if layers is None else layers) is None:
        return state_shape(text)
    if family == "bailing_hybrid":
        heads, width = text.num_attention_heads, text.head_dim
    elif sizes := getattr(text, "linear_attn_config", None):
        heads, width = sizes["num_heads"], sizes["head_dim"]
    else:
        return StateShape(family, tuple(layers), FAMILIES[family].rule.geometry(text))
    return StateShape(family, tuple(layers), Geometry("kda", heads, heads, width, width))


def _layers_in_vllm(text: Any, family: str) -> Sequence[int] | None:
    """The recurrent layers, in the families for which vLLM does not use transformers' config class."""
    if family == "nemotron_h":
        return [index for index, letter in enumerate(text.hybrid_override_pattern) if letter == "M"]
    if family == "kimi_linear":  # Its config counts layers from 1.
        if "kda_layers" not in (sizes := getattr(text, "linear_attn_config", None) or {}):
            raise ValueError("STEPQuant serves kimi_linear only with kda_layers in linear_attn_config.")
        return [index for index in range(text.num_hidden_layers) if index + 1 in sizes["kda_layers"]]
    if family == "bailing_hybrid":  # Attention ends each group, and fills a last group that is not whole.
        size = text.layer_group_size
        return [index for index in range(text.num_hidden_layers // size * size) if (index + 1) % size]
    return None


def attention_layers(text_config: Any, shape: StateShape) -> int:
    """How many there are. In Nemotron-H, an MLP is a layer of its own. In Falcon-H1, every layer has both kinds."""
    if shape.model_type == "nemotron_h":
        return text_config.hybrid_override_pattern.count("*")
    return text_config.num_hidden_layers - len(shape.layers) * (shape.model_type != "falcon_h1")


def attention_values(text_config: Any, tensor_parallel: int) -> int:
    """The keys and values that one process caches for a token, in one attention layer."""
    if getattr(text_config, "kv_lora_rank", None):
        return text_config.kv_lora_rank + text_config.qk_rope_head_dim
    width = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    return 2 * max(text_config.num_key_value_heads // tensor_parallel, 1) * width


def convolution_values(text_config: Any, shape: StateShape, tensor_parallel: int, drafts: int = 0) -> int:
    """The inputs that one process keeps for a request's convolution, in one layer."""
    names = "linear_conv_kernel_dim", "short_conv_kernel_size", "conv_kernel", "mamba_d_conv"
    found = (getattr(text_config, name) for name in names if hasattr(text_config, name))
    width = next(found, None) or text_config.linear_attn_config["short_conv_kernel_size"]
    share = shape.share(tensor_parallel).geometry
    return (2 * share.key_heads * share.key_dim + share.value_heads * share.value_dim) * (width - 1 + drafts)
