"""The `calibrate` command."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rich.console import Console

import hf_stepquant as sq
from hf_stepquant.calibration import measure
from hf_stepquant.calibration.checking import check_limit, checked_plan
from hf_stepquant.calibration.runner import Runner
from hf_stepquant.calibration.statistics import STATISTICS_FILE, budgeted_part, budgets_to_try, pivot_count
from hf_stepquant.data.rows import WIKITEXT
from hf_stepquant.data.samples import calibration_samples, check_segments
from hf_stepquant.inspection import describe_plan
from hf_stepquant.model.binding import marked_default
from hf_stepquant.model.checks import check_layers
from hf_stepquant.model.families import state_shape
from hf_stepquant.plan import StateShape
from hf_stepquant.plan.check import has_failed

from .engines.in_vllm import InVllm
from .engines.target import Target
from .inspection import show_check, summary
from .loading import Source, data_source, parse_device
from .reporting import Report
from .statistics import read_statistics


def _check_writable(folder: Path) -> None:
    """Raise now if the plan could not be saved, and not after a long calibration."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"The plan cannot be written to '{folder}': {error.strerror}. Pass another --output.") from error


def _model_in(folder: Path, shape: StateShape) -> Any:
    """The config of the model that the plan will be attached to, if the folder has one."""
    if not (folder / "config.json").is_file():
        return None
    mend = f"The plan cannot go to '{folder}', which holds another model. Pass another --output."
    try:
        config = Source(str(folder), None, "auto", None).config()
    except (OSError, ValueError) as error:
        raise ValueError(f"{mend} {error}") from error
    if state_shape(config) != shape:
        raise ValueError(mend)
    return config


def run(
    source: Source,
    data: str | None,
    kept: str | None,
    target: Target,
    output: Path | None,
    default: bool | None,
    push: str | None,
    hub: dict[str, Any],
    budget: dict[str, Any],
    measuring: dict[str, Any],
    named: dict[str, Any],
    check: bool,
    max_kl: float | None,
    vllm_options: list[str] | None,
) -> Report:
    """`kept` names the statistics of an earlier calibration. `budget` has the arguments of `Statistics.plan`, and
    `named` the options that the command line gives. With `vllm_options`, the model runs in vLLM."""
    in_vllm = None if vllm_options is None else InVllm(source, target, vllm_options)
    source, target = (source, target) if in_vllm is None else (in_vllm.source, in_vllm.target)
    shape, method, text = state_shape(own := source.config()), measuring["method"], data_source(data)
    check_limit(max_kl)
    if source.device != "auto":  # A mistake in it should not wait for the text to load.
        parse_device(source.device)
    target.check(shape)
    check_segments(own, measuring["num_samples"], measuring["seq_len"])
    if kept is not None and data is not None and not check:
        raise ValueError("--statistics takes the place of a run over --data. Pass only one of the two, or add --check.")
    if target.engine == "vllm" and method == "paper":
        raise ValueError("The paper's method spends one budget on the whole model. Leave out --engine vllm.")
    if target.engine is not None:
        budget |= {
            "equal_layers": target.engine == "vllm",
            "tensor_parallel": target.tensor_parallel if target.engine == "vllm" else None,
        }
    part = budgeted_part(shape, method, budget["equal_layers"], budget["tensor_parallel"])
    bits, pivots = budget.pop("bits"), pivot_count(shape, method, measuring["pivots"])
    budgets, is_named = (
        budgets_to_try(part, method, bits, budget["window"], pivots),
        bits is not None or method == "paper",
    )
    if output is None and not os.path.isdir(source.name):
        raise ValueError(f"'{source.name}' is on the Hub, so pass --output with a folder for the plan.")
    folder = output or Path(source.name)
    _check_writable(folder)
    attached = (config := _model_in(folder, shape)) is not None
    if default and not attached:
        raise ValueError(f"--default is kept in a model's config, and '{folder}' has none. Save the model there first.")
    default = attached and marked_default(config) if default is None else default

    if kept is not None:
        statistics = read_statistics(kept, source.name, own, method, named)
        measuring |= {
            name: statistics.settings.get(name, measuring[name]) for name in ("num_samples", "seq_len", "seed")
        }
        if check and data is None and (measured_on := statistics.settings.get("data")) != "/".join(WIKITEXT):
            raise ValueError(
                f"The check needs the text that the statistics were measured on, {measured_on}. Pass --data."
            )

    def plan_at(bits: float) -> sq.QuantPlan:
        return (
            target.plan(own, statistics, bits, budget["window"]) if target.engine else statistics.plan(bits, **budget)
        )

    is_first = os.environ.get("RANK", "0") == "0"  # Every process has the same plan, and the first saves it.
    with contextlib.ExitStack() as stack:
        if kept is None or check:
            drawing = (measuring[name] for name in ("column", "num_samples", "seq_len", "seed"))
            # The text comes first, so that a mistake in it does not surface after the weights have loaded.
            samples = calibration_samples(SimpleNamespace(config=own), text, source.load_tokenizer(), *drawing)
            if in_vllm is None:
                check_layers(model := source.load_model(), shape)
            runner = Runner(model) if in_vllm is None else stack.enter_context(in_vllm.started(own, samples.length))
        if kept is None:
            statistics = measure(runner, samples, method, measuring["basis"], pivots, measuring["seed"])
        if not check:
            plan = plan_at(budgets[0] if is_named else max(budgets[0], statistics.settings.get("bits", 0)))
        else:
            try:
                plan = checked_plan(runner, samples, plan_at, budgets, is_named, max_kl, measuring["seed"])
            except BaseException:  # Keep a long measurement, unless it would replace that of an earlier plan.
                if is_first and not (folder / STATISTICS_FILE.name).exists():
                    statistics.save_pretrained(folder)
                raise
    if check and not is_named:  # Unchecked plans from these statistics then start from the budget that passed.
        statistics = dataclasses.replace(statistics, settings={**statistics.settings, "bits": plan.calibration["bits"]})
    if not is_first:
        raise SystemExit
    path = sq.attach_to_folder(folder, plan, default) if attached else plan.save_pretrained(folder)
    statistics.save_pretrained(folder)
    try:
        url = (
            None
            if push is None or (max_kl is not None and has_failed(plan.check))
            else plan.push_to_hub(push, **hub).commit_url
        )
    except Exception as error:
        raise OSError(f"The plan is saved in {path}, but pushing it failed. {error}") from error
    place = {"path": str(path), "folder": str(folder), "attached": attached, "default": default}
    apart = None if folder == Path(source.name) else str(folder)
    serve = target.serve_command(source.name, apart) if target.engine else None
    if in_vllm is not None and target.engine != "sglang":
        serve = in_vllm.serve_command(apart)
    return {**place, "serve": serve, "commit": url, "plan": describe_plan(plan)}


def show(console: Console, report: Report) -> None:
    console.print(summary(report["plan"]))
    if column := report["plan"]["calibration"].get("column"):
        console.print(f"Calibrated on the column: {column}")
    show_check(console, check := report["plan"]["check"])
    if check is None:
        console.print("To check it, calibrate again with --check.")
    elif has_failed(check):
        console.print("With the default method and no --bits, calibrate finds a budget that passes.")
    console.print(f"Saved to {report['path']}", soft_wrap=True)
    if report["commit"]:
        console.print(f"Pushed: {report['commit']}", soft_wrap=True)
    if report["serve"]:
        console.print(
            f"{'To serve it anyway' if has_failed(check) else 'Serve it with'}: {report['serve']}", soft_wrap=True
        )
        return
    if report["default"]:
        console.print("Once hf_stepquant is imported, plain model.generate(...) uses it.")
        return
    option = "" if report["attached"] else f', cache_config={{"plan": {report["folder"]!r}}}'
    console.print(f'Use it with model.generate(..., cache_implementation="stepquant"{option})', soft_wrap=True)
