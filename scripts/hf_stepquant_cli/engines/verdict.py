"""How `inspect` ends: what fits in the engine, whether packing is worth it, and the commands to run."""

import shlex
from pathlib import Path

from rich.console import Console

from hf_stepquant_engine.families import ENGINES

from ..loading import Source
from ..reporting import Report, size, table
from .target import Target

_LEAST_GAIN = 1.1
_STATES = {"fp32": "FP32", "bf16": "BF16", "packed": "Packed"}
_COLUMNS = {
    "vllm": {
        "block_size": ("Block size", ","),
        "padding": ("Padding", ".0%"),
        "max_concurrency": ("Maximum concurrency", ",.2f"),
        "cached_prefixes": ("Cached prefixes", ","),
        "warm_conversations": ("Warm chats", ","),
    },
    "sglang": {
        "slots": ("Slots", ","),
        "tokens": ("Tokens", ","),
        "running": ("Running", ","),
        "cached_prefixes": ("Cached prefixes", ","),
        "warm_conversations": ("Warm chats", ","),
        "max_concurrency": ("Running at the best ratio", ",.1f"),
    },
}


def judge(
    report: Report, target: Target, source: Source, plan: str | None, calibrate: list[str] | None, in_vllm: bool
) -> Report:
    """`calibrate` has the options for the plan that was judged, if that has yet to be made. `in_vllm` says that
    transformers cannot load the model."""
    capacity, memory = report.get(str(target.engine)), report["memory"]
    sides, count = (memory, "requests_that_fit_one_prefill") if capacity is None else (capacity, "max_concurrency")
    packed, bf16 = sides["packed"][count], sides["bf16"][count]
    place = "transformers" if capacity is None else ENGINES[str(target.engine)]
    fitting = (
        f"{place} fits {int(packed):,} requests of {memory['context']:,} tokens, and {int(bf16):,} with a BF16 state"
    )
    gain = packed / bf16 if bf16 else None
    if packed < 1:
        text = f"No request of {memory['context']:,} tokens fits. Quantise the weights, or take more memory."
    elif gain is not None and gain < _LEAST_GAIN:
        text = f"Packing gains under a tenth here: {fitting}." + " A BF16 state will do." * (not target.host_gib)
    else:
        text = f"With a packed state {fitting}" + ("." if gain is None else f": {gain:.2f}× as many.")
    if capacity is not None and packed >= 1 and (target.host_gib or target.shared_prefix):
        warm, rival = (capacity[state]["warm_conversations"] for state in ("packed", "bf16"))
        text += f" Up to {warm:,} conversations stay warm, against {rival:,} with a BF16 state."
    commands, plan, model = [], plan if calibrate is None else "plan", source.name
    revision = [] if source.revision is None else ["--revision", source.revision]
    has_code = report["plan"]["model_type"] == "kimi_linear" and not Path(model, "tokenizer.json").exists()
    loading = [*revision, *["--trust-tokenizer-code"] * has_code]
    if calibrate is not None:
        options = [*calibrate, *([] if capacity is None or "paper" in calibrate else target.options()), *loading]
        options += ["--in-vllm", *["--trust-remote-code"] * has_code] * in_vllm
        commands.append(shlex.join(["hf-stepquant", "calibrate", model, *options, "--output", "plan"]))
    if capacity is None:
        options = [*(["--plan", plan] if plan else []), *loading]
        commands.append(shlex.join(["hf-stepquant", "generate", model, "Hello", *options]))
    else:
        options = [*revision, *["--trust-remote-code"] * has_code]
        commands.append(f"{target.serve_command(model, plan, capacity)} {shlex.join(options)}".strip())
    return {"gain": gain, "text": text, "commands": commands if packed >= 1 else []}


def show_verdict(console: Console, report: Report) -> None:
    for engine, columns in _COLUMNS.items():
        if (capacity := report[engine]) is None:
            continue
        rows = (
            [label, *(format(capacity[state][name], style) for name, (_, style) in columns.items())]
            for state, label in _STATES.items()
        )
        title = f"{ENGINES[engine]} on {capacity['device']}, with a pool of {size(capacity['pool_nbytes'])}"
        caption = (
            f"It loads {size(capacity['weights_nbytes'])} of weights, and keeps about "
            f"{size(capacity['reserve_nbytes'])} of each card in reserve. --pool-gib sets the pool exactly."
        )
        console.print("", table(title, ("State", *(heading for heading, _ in columns.values())), rows, caption))
    if report["verdict"] is not None:
        console.print(f"\n{report['verdict']['text']}", style="bold")
        for command in report["verdict"]["commands"]:
            console.print(f"  {command}", soft_wrap=True)
