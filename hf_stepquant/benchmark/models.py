"""The geometries of published models, and a model of random weights with the shape of one."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_stepquant_kernels import Geometry

from ..shape import StateShape


def _three_in_four(layers: int) -> tuple[int, ...]:
    return tuple(index for index in range(layers) if index % 4 != 3)


SHAPES = {
    "qwen3.8-27b": StateShape("qwen3_5", _three_in_four(64), Geometry("gdn", 48, 16, 128, 128)),
    "kimi-linear-48b": StateShape("kimi_linear", _three_in_four(26), Geometry("kda", 32, 32, 128, 128)),
    "qwen3-next-80b": StateShape("qwen3_next", _three_in_four(48), Geometry("gdn", 32, 16, 128, 128)),
    "qwen3.5-0.8b": StateShape("qwen3_5", _three_in_four(24), Geometry("gdn", 16, 16, 128, 128)),
}
_SMALL_QWEN: dict[str, Any] = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def random_model(device: torch.device, dtype: torch.dtype, **overrides: Any) -> Any:
    """The shape of Qwen3.5-0.8B, with gates as slow as trained ones: the stock ones would fill it with denormals."""
    with device:
        config = AutoConfig.for_model("qwen3_5_text", **{**_SMALL_QWEN, **overrides})
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-7, -2)
    return model.eval()
