"""SGLang's own slots and tokens for the state and attention cache of Qwen3.8-27B, in a given memory.

Run this in .venv-sglang. It starts the real engine on the tests' platform, with dummy weights of a small hidden size.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent))  # for the platform in tests/

import tests.sglang_serving.conftest  # noqa: F401  It sets the environment, so it must come first.

# isort: split
from hf_stepquant.benchmark import SHAPES
from hf_stepquant.calibration.synthetic import synthetic_statistics
from tests.sglang_serving.engines import engine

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=12)
    gib = parser.parse_args().gib
    cases: list[tuple[str, int, float | None]] = [(state, 32768, 0.9) for state in ("float32", "bfloat16", "packed")]
    # A BF16 request of 2,048 tokens has five slots of 74.8 MiB and 128 MiB of attention, which is its best split.
    cases += [("packed", 32768, None), ("bfloat16", 2048, 5 * 74.8 / 128), ("packed", 2048, None)]
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch))
        for state, context, ratio in cases:
            result = capacity(Path(scratch), state, gib, context, mamba_full_memory_ratio=ratio)
            print(json.dumps({"state": state, "context": context, "ratio": ratio, **result}), flush=True)
