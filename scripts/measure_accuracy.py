"""Measure both methods against the FP32 state at equal bytes, and print a Markdown table.

Each figure is the mean KL in nats a token over teacher-forced decode steps through the packed cache, on the start of
one text. INT8 is simulated.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hf_stepquant as sq
from hf_stepquant.evaluation import decode, divergence, integer_cache

PROMPT_LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path, help="text to calibrate on")
    parser.add_argument("texts", type=Path, nargs="+", help="texts to measure on")
    parser.add_argument("--steps", type=int, default=3072)
    parser.add_argument("--num-samples", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=2048)
    args = parser.parse_args()

    model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    texts = [path.read_text("utf-8-sig") for path in args.texts]
    token_ids = torch.tensor(tokenizer(texts, truncation=True, max_length=PROMPT_LENGTH + args.steps).input_ids)
    if token_ids.shape[1] < PROMPT_LENGTH + args.steps:
        parser.error(f"the texts are too short for {args.steps} steps")
    paper, readout = (
        sq.collect_statistics(
            model, args.calibration, method=method, num_samples=args.num_samples, seq_len=args.seq_len
        )
        for method in ("paper", "readout")
    )
    plans: dict[str, sq.QuantPlan | None] = {"no plan": None}
    for nominal in (6, 4):
        plans[f"paper, nominal {nominal}"] = published = paper.plan(nominal)
        plans[f"readout, the bytes of nominal {nominal}"] = readout.plan(published.bits_per_value)
    plans.update({f"readout, {bits} bits": readout.plan(bits) for bits in (6, 4.6, 3.5)})

    exact = decode(model, token_ids, DynamicCache(config=model.config), PROMPT_LENGTH)

    def report(name: str, bits: float, window: int, cache: object) -> None:
        kl = divergence(exact, decode(model, token_ids, cache, PROMPT_LENGTH)).mean(1)
        print(f"| {name} | {bits:.2f} | {window} | " + " | ".join(f"{value:.1e}" for value in kl) + " |", flush=True)

    print("| State | Bits | Window | " + " | ".join(path.stem for path in args.texts) + " |")
    print("|---" * (3 + len(texts)) + "|")
    report("INT8", 8 + 16 / paper.shape.geometry.value_dim, 1, integer_cache(model.config, 8))
    for name, plan in plans.items():
        cache = sq.StepQuantRecurrentCache(model.config, plan)
        report(name, cache.plan.bits_per_value, cache.plan.window, cache)


if __name__ == "__main__":
    main()
