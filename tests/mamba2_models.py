"""Mamba2 models for the engines: the trained Nemotron-H, and a random Granite 4 that has one group."""

import shutil

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_stepquant as sq

from .helpers import ASSETS
from .models.tiny import tiny_model


def granite():
    sizes = {"vocab_size": 2048, "hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 2048}
    sizes |= {"mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 64, "initializer_range": 0.08}
    return tiny_model("granitemoehybrid", **sizes)


def write_mamba2_models(root, bits):
    shutil.copytree(ASSETS / "mamba2", root / "nemotron_h")
    granite().save_pretrained(root / "granitemoehybrid")
    AutoTokenizer.from_pretrained(ASSETS / "mamba2").save_pretrained(root / "granitemoehybrid")
    for family in ("nemotron_h", "granitemoehybrid"):
        model = AutoModelForCausalLM.from_pretrained(root / family)
        statistics = sq.collect_statistics(model, ASSETS / "calibration.txt", num_samples=4, seq_len=512)
        sq.attach_to_folder(root / family, statistics.plan(bits, window=4, equal_layers=True))
