"""A model of each family that the engines serve. All are trained, but for Granite 4, which has one group."""

import dataclasses
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3Model

import hf_stepquant as sq

from ..helpers import ASSETS
from ..tiny import tiny_model

FAMILIES = ("qwen3_5", "qwen3_next", "kimi_linear", "nemotron_h", "granitemoehybrid")


def granite():
    sizes = {"vocab_size": 2048, "hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 2048}
    sizes |= {"mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 64, "initializer_range": 0.08}
    return tiny_model("granitemoehybrid", **sizes)


def rewrite(folder, change):
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    change(config, weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def with_two_key_heads(config, weights):
    """SGLang cannot give one key head of attention to two processes here. In vLLM, this halves a block's tokens."""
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


def write_model(folder, family, **options):
    """With a plan of those options. Returns the statistics that it came from."""
    from demo_models.export import export

    if family.startswith("qwen"):
        export(folder, family)
    elif family == "granitemoehybrid":
        granite().save_pretrained(folder)
        AutoTokenizer.from_pretrained(ASSETS / "mamba2").save_pretrained(folder)
    else:
        shutil.copytree(ASSETS / {"kimi_linear": "kda", "nemotron_h": "mamba2"}[family], folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    statistics = sq.collect_statistics(model, ASSETS / "calibration.txt", num_samples=4, seq_len=512)
    assert statistics.basis or family == "kimi_linear"
    sq.attach_to_folder(folder, statistics.plan(**options))
    for change in {"qwen3_5": (with_two_key_heads, with_mtp), "kimi_linear": (as_published_kimi,)}.get(family, ()):
        rewrite(folder, change)
    return statistics


def other_plan(folder, place):
    """The folder of a plan with pages of the same size, which differs only in its gains."""
    plan = sq.QuantPlan.from_pretrained(folder)
    layouts = {index: x._replace(gains=x.gains * 4) for index, x in plan._layouts.items()}
    dataclasses.replace(plan, _layouts=layouts).save_pretrained(place)
    return str(place)


def write_drafter(folder, architecture):
    """A DFlash or DSpark drafter of random weights for the demo Qwen, which proposes 8 tokens at a time."""
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    own = {"block_size": 9 if "DFlash" in architecture else 8, "num_target_layers": 4, "markov_rank": 16}
    own |= {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 2]}, "markov_head_type": "vanilla"}
    own |= {"mask_token_id": 3, "target_layer_ids": [0, 2], "architectures": [architecture]}
    config = Qwen3Config(vocab_size=2048, num_hidden_layers=1, head_dim=32, **sizes, **own)
    weights = {name: x for name, x in Qwen3Model(config).state_dict().items() if "embed_tokens" not in name}
    weights |= {"fc.weight": torch.eye(128, 256), "hidden_norm.weight": torch.ones(128)}
    if "DSpark" in architecture:
        weights |= {f"markov_head.markov_w{number}.weight": 0.02 * torch.randn(2048, 16) for number in (1, 2)}
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
