"""How much memory a number of requests needs, from a config alone."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..cache import resolve_plan
from ..layers.attention import attention_options, quantised_nbytes
from ..plan import QuantPlan
from .quantisation import declared
from .sizing import MetaModel

MAX_CONTEXT = 2**22
ADVISED_CHUNK = 512
TOO_LARGE = "The weights alone do not fit this GPU."


def plan_memory(
    config: Any,
    plan: QuantPlan,
    *,
    requests: int = 32,
    context: int = 4096,
    gpu_nbytes: int = 80 * 2**30,
    dtype: torch.dtype | None = None,
    weights_nbytes: int | None = None,
    weight_bits: float | None = None,
    attention: Mapping[str, Any] | None = None,
    prefill_chunk_size: int | None = None,
    device: str = "cuda",
) -> dict[str, Any]:
    """Bytes held with an FP32 state, a BF16 state and `plan`, and how many requests of `context` tokens fit.

    `peak` adds what `generate` takes while it reads all the prompts at once. The allocator's slack is not counted.

    Args:
        dtype: By default the config's, or else BF16.
        weights_nbytes, weight_bits: The size of quantised weights, in all or for each but the embeddings, which
            stay in `dtype`.
        attention: As for the cache. It counts for all three states.
        device: On "cpu", a packed cache reads prompts with a kernel that needs less memory than transformers'.
    """
    if requests < 1 or not 1 <= context <= MAX_CONTEXT:
        raise ValueError(f"requests must be at least 1, and context from 1 to {MAX_CONTEXT:,} tokens.")
    if weight_bits is not None and (weights_nbytes is not None or not 0 < weight_bits <= 32):
        raise ValueError("Give either the size of the weights, or their bits: more than 0, and at most 32.")
    if prefill_chunk_size is not None and prefill_chunk_size < 1:
        raise ValueError("prefill_chunk_size must be positive.")
    plan, dtype = resolve_plan(config, plan), dtype or config.dtype or torch.bfloat16
    model, is_fused = MetaModel(config, dtype), device == "cpu"
    stock = model.footprint(context, prefill_chunk_size, fused=False)
    ours = model.footprint(context, prefill_chunk_size, fused=True) if is_fused else stock
    if attention is not None:
        model.check_attention_is_quantisable()
        attention = attention_options(attention)
        nbytes = quantised_nbytes(ours.attention, dtype.itemsize, context, attention)
        stock, ours = stock._replace(attention=nbytes), ours._replace(attention=nbytes)
    weights = model.weights if weights_nbytes is None else weights_nbytes
    quantisation = None
    if weights_nbytes is None and weight_bits is None and declared(config):
        weights = model.quantised_weights() or weights
        how = f"counted here as {dtype}" if weights == model.weights else "estimated from the checkpoint's settings"
        quantisation = f"The weights are quantised, and {how}. Give their real size for an exact figure."
    if weight_bits is not None:
        weights = model.embeddings * dtype.itemsize + math.ceil((model.parameters - model.embeddings) * weight_bits / 8)

    def side(held: Any, state: int, basis: int = 0) -> dict[str, Any]:
        each = {"attention": held.attention, "convolution": held.convolution, "state": state}
        parts = {"weights": weights, "basis": basis, **{name: requests * nbytes for name, nbytes in each.items()}}
        room, per_request = max(gpu_nbytes - weights - basis, 0), sum(each.values())
        totals = {"total": sum(parts.values()), "peak": sum(parts.values()) + requests * held.prefill}
        return {
            **parts,
            **totals,
            "per_request": per_request,
            "requests_that_fit": room // per_request,
            "requests_that_fit_one_prefill": max(room - held.prefill, 0) // per_request,
            "requests_that_fit_all_prefill": room // (per_request + held.prefill),
        }

    fp32, bf16 = side(stock, 4 * plan.shape.values), side(stock, 2 * plan.shape.values)
    packed, attention_dominates = (
        side(ours, plan.nbytes_per_request, plan.shared_nbytes),
        fp32["attention"] > fp32["state"],
    )
    larger, part = ("attention", "attention cache, not the state,") if attention_dominates else ("state", "FP32 state")
    savings = [1 - packed["per_request"] / rival["per_request"] for rival in (fp32, bf16)]
    notes = [
        f"At {context:,} tokens, the {part} is the largest part of a request's memory: "
        f"{fp32[larger] / requests / fp32['per_request']:.0%}. The plan makes a request {savings[0]:.0%} smaller, "
        f"and {savings[1]:.0%} smaller than with a BF16 state."
    ]
    if prefill_chunk_size is None and context > ADVISED_CHUNK:
        saved = ours.prefill - model.footprint(context, ADVISED_CHUNK, is_fused).prefill
        if saved > fp32["state"] // requests - plan.nbytes_per_request:
            notes.append(
                f"Pass prefill_chunk_size={ADVISED_CHUNK} to generate. It takes {saved / 2**20:,.0f} MiB off each "
                "prompt's peak, which is more than packing its state saves."
            )
    notes += [TOO_LARGE] * (weights >= gpu_nbytes) + ([quantisation] if quantisation else [])
    return {
        "requests": requests,
        "context": context,
        "gpu_nbytes": gpu_nbytes,
        "dtype": str(dtype).removeprefix("torch."),
        "attention": attention,
        "fp32": fp32,
        "bf16": bf16,
        "packed": packed,
        "attention_dominates": attention_dominates,
        "quantisation": quantisation,
        "notes": notes,
    }


def request_nbytes(
    config: Any, plan: QuantPlan, memory: Mapping[str, Any], contexts: list[int]
) -> dict[str, list[int]]:
    """What one request holds at each length, for each side of a report from `plan_memory`."""
    model = MetaModel(config, dtype := getattr(torch, memory["dtype"]))
    sizes: dict[str, list[int]] = {"fp32": [], "bf16": [], "packed": []}
    for context in contexts:
        held = model.footprint(context)
        for name, found in sizes.items():
            attention = held.attention
            if memory["attention"]:
                attention = quantised_nbytes(attention, dtype.itemsize, context, memory["attention"])
            found.append(attention + held.convolution + memory[name]["state"] // memory["requests"])
    return sizes
