"""SGLang's own slots and tokens for the state and attention of Qwen3.8-27B, with dummy weights of a small width."""

import json
import re
from pathlib import Path
from typing import Any

from hf_stepquant.benchmark import SHAPES
from hf_stepquant.calibration.synthetic import synthetic_statistics

from .engines import engine

SHAPE = SHAPES["qwen3.8-27b"]


def write_model(folder: Path, bits: float = 6) -> None:
    geometry = SHAPE.geometry
    config = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "hidden_size": 32,
        "intermediate_size": 32,
        "vocab_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "max_position_embeddings": 32768,
        "linear_num_value_heads": geometry.value_heads,
        "linear_num_key_heads": geometry.key_heads,
        "linear_key_head_dim": geometry.key_dim,
        "linear_value_head_dim": geometry.value_dim,
    }
    (folder / "config.json").write_text(json.dumps(config))
    synthetic_statistics(SHAPE, "readout").plan(bits).save_pretrained(folder)


def capacity(folder: Path, state: str, gib: float, context: int, **options: Any) -> dict[str, Any]:
    """`state` is "packed" or a dtype. `gib` is what is left beside the weights and SGLang's reserve."""
    options |= dict.fromkeys(("max_total_tokens", "max_mamba_cache_size", "max_running_requests"))
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "context_length": context}
    options |= {} if state == "packed" else {"mamba_ssm_dtype": state}
    plan = folder if state == "packed" else ""
    with engine(folder, plan, "stand_ins.fixed_memory", {"FREE_GIB": str(gib)}, **options) as served:
        log = served.log.read_text()
    slots, tokens, running = (
        int(re.findall(rf"{name}(\d+)", log)[-1])
        for name in ("max_mamba_cache_size: ", "max_total_num_tokens=", ", max_running_requests=")
    )
    line = "".join(re.findall("STEPQuant packs.*", log))
    return {"slots": slots, "tokens": tokens, "requests of 2,048": min(running, tokens // 2048), "line": line}
