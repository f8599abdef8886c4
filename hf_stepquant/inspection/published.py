"""The sizes of published models, so that they can be planned for and timed with no network.

They are those of each model's `config.json`. For Qwen3.5 they were checked against `scripts/models` in THUDM/slime and
radixark/miles, and for Nemotron 3 against NVIDIA's Megatron-LM.
"""

from typing import Any

from transformers import AutoConfig

_QWEN_3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16}
_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_NEMOTRON_3 = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
}
# transformers' defaults are the 80B, 48B, 35B and 9B models, but for Kimi-Linear's choice of attention layers.
PUBLISHED: dict[str, dict[str, Any]] = {
    "qwen3.8-27b": {
        **_QWEN_3_5,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "vision_tower": {**_QWEN_TOWER, "out_hidden_size": 5120},
    },
    "kimi-linear-48b": {
        "model_type": "kimi_linear",
        "layer_types": ["full_attention" if i % 4 == 3 or i == 26 else "linear_attention" for i in range(27)],
    },
    "qwen3-next-80b": {"model_type": "qwen3_next"},
    "qwen3.5-0.8b": {
        **_QWEN_3_5,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "vision_tower": {
            "depth": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": 1024,
        },
    },
    "qwen3.5-4b": {
        **_QWEN_3_5,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
        "vision_tower": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560},
    },
    "qwen3.5-9b": {**_QWEN_3_5, "vision_tower": {**_QWEN_TOWER, "out_hidden_size": 4096}},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text", "vision_tower": {**_QWEN_TOWER, "out_hidden_size": 2048}},
    "nemotron-3-nano": {
        **_NEMOTRON_3,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "nemotron-3-super": {
        **_NEMOTRON_3,
        "hybrid_override_pattern": (
            "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
        ),
        "hidden_size": 4096,
        "mamba_num_heads": 128,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_latent_size": 1024,
        "moe_intermediate_size": 2688,
        "moe_shared_expert_intermediate_size": 5376,
    },
}
HUB_IDS = {
    "qwen3.8-27b": "Qwen/Qwen3.8-27B",
    "kimi-linear-48b": "moonshotai/Kimi-Linear-48B-A3B-Instruct",
    "qwen3-next-80b": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "qwen3.5-0.8b": "Qwen/Qwen3.5-0.8B",
    "qwen3.5-4b": "Qwen/Qwen3.5-4B",
    "qwen3.5-9b": "Qwen/Qwen3.5-9B",
    "qwen3.5-35b-a3b": "Qwen/Qwen3.5-35B-A3B",
    "nemotron-3-nano": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron-3-super": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16",
}


def published_config(name: str, **overrides: Any) -> Any:
    if name not in PUBLISHED:
        raise ValueError(f"The sizes of {', '.join(PUBLISHED)} are built in, and not those of {name!r}.")
    return AutoConfig.for_model(**{**PUBLISHED[name], **overrides})
