"""Write the cards in `model_cards/` that give the state sizes of published models."""

from pathlib import Path

from huggingface_hub import ModelCardData

from hf_stepquant.benchmark import SHAPES
from hf_stepquant.calibration.synthetic import synthetic_statistics
from hf_stepquant.inspection.published import HUB_IDS
from hf_stepquant.plan.card import TAG

FOLDER = Path(__file__).parent.parent / "model_cards"
CARDS = ("qwen3.8-27b", "kimi-linear-48b", "qwen3-next-80b", "qwen3.5-0.8b")
# From the STEPQuant paper, in the order of the table in `_published`.
PAPER_ACCURACY = {
    "qwen3.8-27b": (80.60, 71.86, 45.04, 12.73, 80.59, 80.51),
    "kimi-linear-48b": (61.52, 56.02, 45.70, 21.63, 61.47, 58.52),
}
_PLANS = {"readout": (6, 4.6), "paper": (6, 4)}


def _sizes(name: str) -> str:
    fp32 = 4 * SHAPES[name].values
    rows = [f"| FP32 | 32 | {fp32 / 2**20:.1f} | |"]
    for method, budgets in _PLANS.items():
        statistics = synthetic_statistics(SHAPES[name], method, basis=True)
        for bits in budgets:
            plan, option = statistics.plan(bits), " --method paper" * (method == "paper")
            sizes = f"{plan.bits_per_value:.2f} | {plan.nbytes_per_request / 2**20:.1f}"
            rows.append(f"| `--bits {bits}{option}` | {sizes} | {fp32 / plan.nbytes_per_request:.2f}× |")
    return "\n".join(rows)


def _caveat(name: str) -> str:
    if SHAPES[name].geometry.row_gate:
        return ""
    own = " The paper's own plan takes 21,804,032 bytes, 6.93× smaller than FP32." * (name == "qwen3.8-27b")
    return f"\nThe last row depends on calibration, since each 2-bit head needs more scales.{own}"


def _published(name: str) -> str:
    if name not in PAPER_ACCURACY:
        return ""
    return f"""
The STEPQuant paper (Yao et al., arXiv 2609.38169) reports this mean accuracy over seven long tasks. These are the
paper's results, from its own code and method.

| FP32 | INT8 | INT6 | INT4 | Nominal 6 | Nominal 4 |
|---|---|---|---|---|---|
| {" | ".join(f"{score:.2f}" for score in PAPER_ACCURACY[name])} |
"""


def card(name: str) -> str:
    shape, hub_id = SHAPES[name], HUB_IDS[name]
    return f"""---
{ModelCardData(base_model=hub_id, tags=[TAG])}
---

# The state of {hub_id.split("/")[1]}

It has {len(shape.layers)} recurrent layers, each {shape.geometry}.

| State | Bits a value | MiB a request | Smaller than FP32 |
|---|---|---|---|
{_sizes(name)}

`scripts/write_model_cards.py` computes these sizes from the geometry, with random statistics.{_caveat(name)}

To make the plan, and to measure it:

```bash
hf-stepquant calibrate {hub_id} --bits 6 --device auto --output plan
hf-stepquant eval {hub_id} --plan plan --device auto
```

## Quality

**hf_stepquant has not been run on this model**, and no plan for it ships here.
{_published(name)}"""


if __name__ == "__main__":
    for name in CARDS:
        (FOLDER / f"{name}.md").write_text(card(name), encoding="utf-8")
