"""Running the benchmarks, and showing them as tables."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table

from hf_stepquant.benchmark import SHAPES, hardware, measure_model, measure_update
from hf_stepquant.benchmark.models import random_model
from hf_stepquant.benchmark.update import BASELINES

from .loading import parse_device
from .reporting import Report, table


def _with_spread(row: dict[str, Any], field: str, name: str) -> str:
    return f"{row[field][name]:.3g} ±{row['spread'][name] / 2:.0%}"


def _update_table(geometry: str, rows: list[dict[str, Any]]) -> Table:
    names = (*BASELINES, "paper", "readout")
    cells = (
        [
            str(row["batch"]),
            *(_with_spread(row, "microseconds", name) for name in names),
            *(f"{ratio:.2f}×" for ratio in row["speedup"]["readout"].values()),
            f"{row['fused_share_of_copy']:.0%}",
        ]
        for row in rows
    )
    headings = ("Batch", *names, *(f"readout against {name}" for name in BASELINES), "fused FP32 against copy")
    return table(f"State update at the geometry of {geometry}, µs a head and token", headings, cells)


def _model_table(rows: list[dict[str, Any]], dtype: str) -> Table:
    cells = (
        [
            row["phase"],
            str(row["batch"]),
            *(_with_spread(row, "tokens_per_second", name) for name in ("stock", "stepquant")),
            f"{row['speedup']:.2f}×",
            *(f"{nbytes / 2**20:.0f}" for nbytes in row.get("peak_nbytes", {}).values()),
        ]
        for row in rows
    )
    headings = ("Phase", "Batch", "Tokens/s, stock", "Tokens/s, stepquant", "Speed-up", "MiB, stock", "MiB, stepquant")
    return table(f"Qwen3.5-0.8B's shape in {dtype}. Memory is the peak beyond the weights", headings, cells)


def run(
    geometries: Sequence[str],
    batches: Sequence[int],
    model_batches: Sequence[int],
    device_name: str | None,
    bits: float,
    state_mib: int,
    rounds: int,
    dtype: str | None = None,
) -> Report:
    if unknown := [name for name in geometries if name not in SHAPES]:
        raise ValueError(f"There is no geometry {unknown[0]!r}. Choose from {', '.join(SHAPES)}.")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = parse_device(device_name)
    dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")  # Many CPUs only emulate BF16.
    report: dict[str, Any] = {"hardware": hardware(device), "bits": bits, "dtype": dtype, "update": {}, "model": []}
    with Console(stderr=True).status("") as status:
        if model_batches:  # The model is timed first, before other benchmarks have changed the allocator's state.
            status.update("Timing a whole model")
            model = random_model(device, getattr(torch, dtype))
            report["model"] = list(measure_model(model, model_batches, bits=bits, rounds=rounds))
            del model
        for name in geometries:
            status.update(f"Timing the update of {name}")
            rows = measure_update(SHAPES[name], batches, device, bits=bits, least_nbytes=state_mib << 20, rounds=rounds)
            report["update"][name] = list(rows)
    return report


def show(console: Console, report: Report) -> None:
    console.print(", ".join(f"{name}: {value}" for name, value in report["hardware"].items()))
    for name, rows in report["update"].items():
        console.print(_update_table(name, list(rows)))
    if report["model"]:
        console.print(_model_table(report["model"], report["dtype"]))
