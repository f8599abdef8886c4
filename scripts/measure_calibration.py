"""Time calibration and count its operator calls, on a narrow random model that has Qwen3.8-27B's recurrent heads."""

import argparse
import time
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import hf_stepquant as sq
from hf_stepquant.benchmark import hardware
from hf_stepquant.inspection import published_config


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="recurrent layers")
    parser.add_argument("--samples", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256, "num_attention_heads": 4, "head_dim": 32}
    kinds = ["linear_attention"] * args.layers + ["full_attention"]
    config = published_config("qwen3.8-27b", **sizes, num_hidden_layers=len(kinds), layer_types=kinds)
    model, token_ids = AutoModelForCausalLM.from_config(config), torch.randint(256, (args.samples, 2048))
    with Calls() as calls:
        sq.collect_statistics(model, token_ids)
    start = time.process_time()
    sq.collect_statistics(model, token_ids)
    seconds, parts = time.process_time() - start, args.layers * args.samples
    print(hardware(torch.device("cpu")))
    print(f"A layer and a sample: {seconds / parts:.2f} s of CPU time, and {calls.count // parts:,} operator calls")


if __name__ == "__main__":
    main()
