"""Time `generate` on a batch of prompts, and measure its peak memory beyond the weights, with both caches.

The model has random weights, in the shape of Qwen3.5-0.8B's first few layers.
"""

import argparse
import functools
from typing import Any

import torch

import hf_stepquant as sq
from hf_stepquant.benchmark import hardware
from hf_stepquant.benchmark.models import random_model
from hf_stepquant.benchmark.timing import Workload, race
from hf_stepquant.benchmark.whole_model import peak_nbytes
from hf_stepquant.inspection import estimate_plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    device = torch.device("cpu")
    model = random_model(device, getattr(torch, args.dtype), num_hidden_layers=args.layers)
    sq.attach(model, estimate_plan(model.config))
    token_ids = torch.randint(model.config.vocab_size, (args.prompts, args.tokens))

    def generate(cache: str | None, _: Any = None) -> None:
        model.generate(token_ids, max_new_tokens=2, cache_implementation=cache)

    runs = {name: functools.partial(generate, cache) for name, cache in (("stock", None), ("stepquant", "stepquant"))}
    timings = race({name: Workload(run, 1) for name, run in runs.items()}, device, args.rounds)
    print(hardware(device))
    for name, run in runs.items():
        print(f"{name}: {timings[name].seconds:.2f} s, peak {peak_nbytes(lambda: None, run, device) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
