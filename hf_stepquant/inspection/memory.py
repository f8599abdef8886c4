"""How much memory a number of requests needs, from a config alone."""

from typing import Any

import torch

from ..plan import QuantPlan
from ..seam import footprint, resolve_plan

MAX_CONTEXT = 2**22


def plan_memory(
    config: Any,
    plan: QuantPlan,
    *,
    requests: int = 32,
    context: int = 4096,
    gpu_nbytes: int = 80 * 2**30,
    dtype: torch.dtype | None = None,
    weights_nbytes: int | None = None,
) -> dict[str, Any]:
    """Bytes held with the FP32 state and with `plan`, and how many requests of `context` tokens fit in `gpu_nbytes`.

    Activations and the allocator's slack are not counted. `dtype` is by default the config's, or else BF16. Weights are
    counted in that dtype, so give `weights_nbytes` for quantised ones.
    """
    if requests < 1 or not 1 <= context <= MAX_CONTEXT:
        raise ValueError(f"requests must be at least 1, and context from 1 to {MAX_CONTEXT:,} tokens.")
    plan, dtype = resolve_plan(config, plan), dtype or config.dtype or torch.bfloat16
    held = footprint(config, dtype, context)
    weights = held.weights if weights_nbytes is None else weights_nbytes

    def with_state(state: int, basis: int = 0) -> dict[str, Any]:
        each = {"attention": held.attention, "convolution": held.convolution, "state": state}
        parts = {"weights": weights, "basis": basis, **{name: requests * nbytes for name, nbytes in each.items()}}
        fit = max(gpu_nbytes - weights - basis, 0) // sum(each.values())
        return {**parts, "total": sum(parts.values()), "per_request": sum(each.values()), "requests_that_fit": fit}

    fp32, packed = with_state(4 * plan.shape.values), with_state(plan.nbytes_per_request, plan.shared_nbytes)
    attention_dominates = fp32["attention"] > fp32["state"]
    larger, part = ("attention", "attention cache, not the state,") if attention_dominates else ("state", "FP32 state")
    notes = [
        f"At {context:,} tokens, the {part} is the largest part of a request's memory: "
        f"{fp32[larger] / requests / fp32['per_request']:.0%}. The plan makes a request "
        f"{1 - packed['per_request'] / fp32['per_request']:.0%} smaller."
    ]
    if weights >= gpu_nbytes:
        notes.append("The weights alone do not fit this GPU.")
    if weights_nbytes is None and getattr(config, "quantization_config", None):
        notes.append(f"The weights are quantised, but counted here as {dtype}. Give their real size.")
    return {
        "requests": requests,
        "context": context,
        "gpu_nbytes": gpu_nbytes,
        "dtype": str(dtype).removeprefix("torch."),
        "fp32": fp32,
        "packed": packed,
        "attention_dominates": attention_dominates,
        "notes": notes,
    }
