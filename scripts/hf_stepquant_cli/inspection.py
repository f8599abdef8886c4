"""The `inspect` command."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from transformers.utils import cached_file

import hf_stepquant as sq
from hf_stepquant.calibration.synthetic import synthetic_statistics
from hf_stepquant.calibration.widths import READOUT_WIDTHS
from hf_stepquant.inspection import describe_plan, estimate_plan, plan_memory, plot_memory, plot_plan, published_config
from hf_stepquant.inspection.memory import TOO_LARGE
from hf_stepquant.inspection.published import HUB_IDS, PUBLISHED
from hf_stepquant.model.binding import marked_digest
from hf_stepquant.model.families import state_shape
from hf_stepquant.plan.check import FIGURES, has_failed, verdict

from .engines.target import Target
from .engines.verdict import judge, show_verdict
from .loading import Source, beyond_transformers, finding, parse_attention
from .options import Given
from .reporting import Report, size, table

ENGINE_OPTIONS = "engine tensor_parallel pool_gib host_gib shared_prefix drafts kv_cache_dtype prefix_caching"
_MODEL_OPTIONS = (
    "attention attention_bits requests context gpu_gib weights_gib weight_bits prefill_chunk_size device dtype"
)
_MEMORY_ROWS = {
    "weights": "Weights",
    "basis": "Key bases",
    "attention": "Attention cache",
    "convolution": "Convolution states",
    "state": "Recurrent state",
    "total": "Total",
    "peak": "Peak, reading all prompts at once",
}
_FITTING_ROWS = {
    "requests_that_fit": "Requests that fit",
    "requests_that_fit_one_prefill": "… with room to read one prompt",
    "requests_that_fit_all_prefill": "… and to read all at once",
}


def _config(source: Source) -> Any:
    """`None` if the name is that of a plan alone."""
    if os.path.isfile(source.name):
        return source.config() if source.name.endswith(".json") else None
    if source.name.lower() in PUBLISHED and not os.path.exists(source.name):
        if source.revision is not None:
            raise ValueError(f"--revision has no effect on the built-in {source.name}. Name its Hub id instead.")
        return published_config(source.name.lower())
    with finding(source.name, f"model or plan (the names {', '.join(PUBLISHED)} need no network)"):
        is_model = cached_file(source.name, "config.json", revision=source.revision) is not None
    return source.config() if is_model else None


def run(
    source: Source,
    plan_source: str | None,
    attention: tuple[str | None, int | None],
    bits: float | None,
    method: str | None,
    plots: Path | None,
    target: Target,
    is_served: bool,
    given: Given,
    **sizes: Any,
) -> Report:
    """`is_served` says that the command line names an engine, or a setting of one."""
    # Hide transformers' advice on speed, which does not apply to a pass without weights.
    transformers.logging.set_verbosity_error()
    config, planning = _config(source), bits is not None or method is not None
    if target.shared_prefix >= sizes["context"]:
        raise ValueError("--shared-prefix is a part of --context, and must be shorter.")
    if (planning and plan_source) or (config is None and (planning or plan_source)):
        raise ValueError("Name a model, and then either --plan, or --bits and --method for an estimate.")
    given.refuse(f"{ENGINE_OPTIONS} {_MODEL_OPTIONS}", config is None, "on a plan without its model")
    if config is not None and is_served:
        target.check(state_shape(config))
    if plan_source is not None:
        plan = sq.QuantPlan.from_pretrained(plan_source)
    elif config is None or (marked_digest(config) is not None and not planning):
        place = Path(source.name).parent if config is not None and os.path.isfile(source.name) else source.name
        plan = sq.QuantPlan.from_pretrained(place, revision=source.revision)
    else:
        plan, planning = estimate_plan(config, 6 if bits is None else bits, method or "readout"), True

    drawn = [] if plots is None or planning else plot_plan(plan, plots)
    report: Report = {"estimated": planning, "plan": describe_plan(plan), "memory": None, "vllm": None}
    report |= {"sglang": None, "verdict": None}
    if planning:
        report["plan"].update(layers=[], calibration={})
    if config is not None:
        dtype = None if source.dtype == "auto" else getattr(torch, source.dtype)
        sizes |= {"attention": parse_attention(config, *attention), "device": target.device}
        report["memory"] = plan_memory(config, plan, dtype=dtype, **sizes)
        if target.tensor_parallel > 1:  # That note is about one GPU.
            report["memory"]["notes"] = [note for note in report["memory"]["notes"] if note != TOO_LARGE]
        if plots is not None:
            drawn.append(plot_memory(config, plan, report["memory"], plots))
        budget = plan.calibration.get("bits", 6)
        named = [*["--bits", f"{budget:g}"] * (bits is not None), *["--method", "paper"] * (plan.method == "paper")]
        options = named if planning else None
        if target.problem(plan.shape) is None:
            if planning and plan.method == "readout":
                plan = target.plan(config, synthetic_statistics(plan.shape, plan.method), budget)
            report[str(target.engine)] = target.capacity(config, plan, report["memory"])
        name = str(Path(source.name).parent) if os.path.isfile(source.name) else source.name
        name = name if os.path.exists(name) else HUB_IDS.get(name.lower(), name)
        in_vllm = beyond_transformers(config) is not None
        report["verdict"] = judge(report, target, source._replace(name=name), plan_source, options, in_vllm)
    return {**report, "plots": list(map(str, drawn))}


def summary(plan: Report) -> str:
    return (
        f"{plan['model_type']}: {plan['geometry']}\n"
        f"Method {plan['method']}, window {plan['window']}, {plan['bits_per_value']:.2f} bits a value\n"
        f"A request's state: {size(plan['nbytes'])}, {plan['times_smaller']:.2f}× smaller than the "
        f"{size(plan['fp32_nbytes'])} of FP32"
        + f"\nKey bases, held once for all requests: {size(plan['shared_nbytes'])}"
        * bool(plan["shared_nbytes"])
    )


def show_check(console: Console, check: Report | None) -> None:
    if check is not None:
        rows = (
            [text["kind"], *(f"{text[name]:.1e}" for name in FIGURES), "yes" if text["passed"] else "NO"]
            for text in check["texts"]
        )
        console.print("", table("KL from an FP32 state, in nats a token", ("Text", *FIGURES.values(), "Passes"), rows))
    console.print(verdict(check), style="bold red" if has_failed(check) else "bold")


def _show_memory(console: Console, memory: Report) -> None:
    sides = memory["fp32"], memory["bf16"], memory["packed"]
    rows = [[label, *(size(side[name]) for side in sides)] for name, label in _MEMORY_ROWS.items()]
    rows += [[label, *(f"{side[name]:,}" for side in sides)] for name, label in _FITTING_ROWS.items()]
    title = f"Memory for {memory['requests']:,} requests of {memory['context']:,} tokens, in {memory['dtype']}"
    headings = (f"Of {size(memory['gpu_nbytes'])}", "FP32 state", "BF16 state", "With the plan")
    console.print("", table(title, headings, rows, "Leave a few percent for the allocator and the driver."), "")
    console.print("\n".join(memory["notes"]), style="yellow" if memory["attention_dominates"] else None)


def show(console: Console, report: Report, is_served: bool) -> None:
    plan, memory = report["plan"], report["memory"]
    if report["estimated"]:
        console.print("An estimate, without calibration. A calibrated plan may choose another window.", style="yellow")
    console.print(summary(plan))
    for name, value in {**plan["calibration"], **plan["evaluation"]}.items():
        console.print(f"  {name}: {value}", style="dim")
    if not report["estimated"]:
        show_check(console, plan["check"])
    parts = (
        [name, f"{nbytes:,}", f"{nbytes / plan['nbytes']:.1%}"] for name, nbytes in plan["parts"].items() if nbytes
    )
    console.print("", table("Bytes of a request", ("Part", "Bytes", "Share"), parts))
    if plan["layers"]:
        layers = (
            [str(layer["layer"]), *(f"{rows:,}" for rows in layer["rows"].values()), f"{layer['mean_width']:.2f}"]
            for layer in plan["layers"]
        )
        headings = ("Layer", *(f"{width} bits" for width in READOUT_WIDTHS), "FP16", "Mean")
        console.print("", table("Key rows of each width", headings, layers))
    if memory is not None and not is_served:
        _show_memory(console, memory)
    elif memory is not None and memory["quantisation"]:
        console.print(f"\n{memory['quantisation']}")
    for path in report["plots"]:
        console.print(f"Drew {path}", soft_wrap=True)
    show_verdict(console, report)
