"""Compare FP32, BF16 and packed states in vLLM, on models of random weights. Prints a line of JSON for each result.

concurrency   The engine's own figure, for the state and attention cache of Qwen3.8-27B in a pool of 4 GiB.
throughput    `vllm bench throughput` on four layers of Qwen3.5-0.8B's shape. The states take turns.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import hf_stepquant as sq
from hf_stepquant.benchmark.models import random_model
from hf_stepquant.calibration.synthetic import synthetic_statistics
from hf_stepquant.model.families import state_shape

STATES: dict[str, dict[str, Any]] = {
    "fp32": {"mamba_ssm_cache_dtype": "float32"},
    "bf16": {"mamba_ssm_cache_dtype": "bfloat16"},
    "packed": {"additional_config": {"stepquant": True}},
}
# Only what a request holds has the real sizes.
LIKE_27B = {"num_hidden_layers": 64, "num_key_value_heads": 4, "linear_num_value_heads": 48, "hidden_size": 64}


def save_model(folder: str, bits: float, **sizes: Any) -> None:
    model = random_model(torch.device("cpu"), torch.bfloat16, **sizes)
    sq.attach(
        model, synthetic_statistics(state_shape(model.config), "readout", basis=True).plan(bits, equal_layers=True)
    )
    model.save_pretrained(folder)


def _max_concurrency(folder: str, drafts: int, context: int, state: str) -> float:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    options = {"max_model_len": context, "kv_cache_memory_bytes": 2**32, "max_num_batched_tokens": 256}
    options |= {"max_num_seqs": 8, "skip_tokenizer_init": True, "enforce_eager": True}
    drafting = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 3} if drafts else None
    core = LLM(folder, speculative_config=drafting, **options, **STATES[state]).llm_engine.engine_core.engine_core
    return get_max_concurrency_for_kv_cache_config(core.vllm_config, core.scheduler.kv_cache_config)


def concurrency(folder: str, settings: argparse.Namespace) -> None:
    save_model(folder, settings.bits, **LIKE_27B, vocab_size=1024, intermediate_size=64)
    for drafts, context, state in itertools.product((0, 3), (1024, 4096, 32768), STATES):
        with multiprocessing.get_context("spawn").Pool(1) as process:  # Its end frees the pool.
            requests = process.apply(_max_concurrency, (folder, drafts, context, state))
        print(
            json.dumps({"drafts": drafts, "context": context, "state": state, "max_concurrency": requests}), flush=True
        )


def throughput(folder: str, settings: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    from export_demo_model import DEMO

    # Four of 24 layers, so a sixth of the vocabulary leaves the output layer its share of the work.
    save_model(folder, settings.bits, num_hidden_layers=4, vocab_size=248320 // 6 // 128 * 128)
    AutoTokenizer.from_pretrained(DEMO).save_pretrained(folder)
    report, lengths = Path(folder, "report.json"), (settings.prompt_length, settings.new_tokens)
    for _, pool, state in itertools.product(range(settings.rounds), settings.pool_mib, STATES):
        options = {"model": folder, "dataset_name": "random", "num_prompts": 64, "output_json": report}
        options |= {"random_input_len": lengths[0], "random_output_len": lengths[1], "max_model_len": sum(lengths) + 16}
        options |= {"kv_cache_memory_bytes": pool * 2**20, **STATES[state]}
        command = [str(Path(sys.executable).with_name("vllm")), "bench", "throughput", "--enforce-eager"]
        command += [f"--{name}={json.dumps(x) if isinstance(x, dict) else x}" for name, x in options.items()]
        subprocess.run([*command, "--disable-detokenize"], stdout=sys.stderr, check=True)
        rate = json.loads(report.read_text())["tokens_per_second"]
        print(json.dumps({"pool_mib": pool, "state": state, "tokens_per_second": rate}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["concurrency", "throughput"])
    parser.add_argument("--bits", type=float, default=6)
    parser.add_argument("--pool-mib", type=int, nargs="+", default=[1024, 96])
    parser.add_argument("--prompt-length", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    with tempfile.TemporaryDirectory() as scratch:
        {"concurrency": concurrency, "throughput": throughput}[arguments.what](scratch, arguments)
