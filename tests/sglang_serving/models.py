"""Write the demo models for SGLang, with plans. A script, since SGLang replaces transformers' config classes."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_stepquant as sq

from ..helpers import ASSETS, ROOT
from ..mamba2_models import write_mamba2_models

sys.path.append(str(ROOT / "scripts"))

from export_demo_model import FAMILIES, export


def rewrite(folder, change):
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    change(config, weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def with_two_key_heads(config, weights):
    """SGLang cannot give one key head of attention to two processes here."""
    config["num_key_value_heads"] *= 2
    weights |= {name: torch.cat([x, x]) for name, x in weights.items() if ".k_proj." in name or ".v_proj." in name}


def with_mtp(config, weights):
    """The model's last layer also serves as a head that predicts the token after next, from the newest alone."""
    last, hidden = f"layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    head = {f"layers.0.{name.partition(last)[2]}": x.clone() for name, x in weights.items() if last in name}
    head |= {f"{name}.weight": torch.zeros(hidden) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    weights |= {f"mtp.{name}": x for name, x in (head | {"fc.weight": torch.eye(hidden, 2 * hidden)}).items()}
    config["mtp_num_hidden_layers"] = 1


def as_published_kimi(config, weights):
    sizes = {"num_heads": config["linear_num_heads"], "head_dim": config["linear_head_dim"]}
    config["linear_attn_config"] = {
        **sizes,
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "short_conv_kernel_size": 4,
    }
    config |= {"mla_use_nope": True, "first_k_dense_replace": 4, "num_experts": None, "tie_word_embeddings": False}
    config["dtype"] = "float16"  # One of SGLang's layers takes this, whatever the engine is asked for.
    for name in list(weights):
        weights[name.replace("block_sparse_moe", "mlp")] = weights.pop(name)


def main(root):
    for family in (*FAMILIES, "kimi_linear"):
        folder = root / family
        if family in FAMILIES:
            export(folder, family)
        else:
            shutil.copytree(ASSETS / "kda", folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        statistics = sq.collect_statistics(model, ASSETS / "calibration.txt", num_samples=4, seq_len=512)
        assert statistics.basis or family == "kimi_linear"
        sq.attach_to_folder(folder, statistics.plan(12, window=4))
        statistics.plan(6).save_pretrained(folder / "narrow")
    rewrite(root / "qwen3_5", with_two_key_heads)
    rewrite(root / "qwen3_5", with_mtp)
    rewrite(root / "kimi_linear", as_published_kimi)
    write_mamba2_models(root, 12)
    rewrite(root / "nemotron_h", lambda config, _: config.update(mamba_n_groups=config["n_groups"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
