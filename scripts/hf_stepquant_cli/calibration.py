"""The `calibrate` command."""

import os
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console

import hf_stepquant as sq
from hf_stepquant.calibration.statistics import budgeted_part, check_budget, pivot_count
from hf_stepquant.data.samples import check_segments
from hf_stepquant.inspection import describe_plan
from hf_stepquant.model.binding import marked_default
from hf_stepquant.model.families import state_shape
from hf_stepquant.plan import StateShape

from .engines.target import Target
from .inspection import summary
from .loading import Source, data_source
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
) -> Report:
    """`kept` names the statistics of an earlier calibration. `budget` has the arguments of `Statistics.plan`, and
    `named` the options that the command line gives."""
    shape, method, samples = state_shape(own := source.config()), measuring["method"], data_source(data)
    target.check(shape)
    check_segments(own, measuring["num_samples"], measuring["seq_len"])
    if kept is not None and data is not None:
        raise ValueError("--statistics takes the place of a run over --data. Pass only one of the two.")
    if target.engine == "vllm" and method == "paper":
        raise ValueError("The paper's method spends one budget on the whole model. Leave out --engine vllm.")
    if target.engine is not None:
        budget |= {
            "equal_layers": target.engine == "vllm",
            "tensor_parallel": target.tensor_parallel if target.engine == "vllm" else None,
        }
    part = budgeted_part(shape, method, budget["equal_layers"], budget["tensor_parallel"])
    check_budget(part, method, budget["bits"], budget["window"], pivot_count(shape, method, measuring["pivots"]))
    if output is None and not os.path.isdir(source.name):
        raise ValueError(f"'{source.name}' is on the Hub, so pass --output with a folder for the plan.")
    folder = output or Path(source.name)
    _check_writable(folder)
    attached = (config := _model_in(folder, shape)) is not None
    if default and not attached:
        raise ValueError(f"--default is kept in a model's config, and '{folder}' has none. Save the model there first.")
    default = attached and marked_default(config) if default is None else default

    if kept is None:
        model, tokenizer = source.load()
        statistics = sq.collect_statistics(model, samples, tokenizer=tokenizer, **measuring)
    else:
        statistics = read_statistics(kept, source.name, own, method, named)
    plan = (
        target.plan(own, statistics, budget["bits"], budget["window"]) if target.engine else statistics.plan(**budget)
    )
    if os.environ.get("RANK", "0") != "0":  # Every process has the same plan, and the first saves it.
        raise SystemExit
    path = sq.attach_to_folder(folder, plan, default) if attached else plan.save_pretrained(folder)
    statistics.save_pretrained(folder)
    try:
        url = None if push is None else plan.push_to_hub(push, **hub).commit_url
    except Exception as error:
        raise OSError(f"The plan is saved in {path}, but pushing it failed. {error}") from error
    place = {"path": str(path), "folder": str(folder), "attached": attached, "default": default}
    serve = (
        target.serve_command(source.name, None if folder == Path(source.name) else str(folder))
        if target.engine
        else None
    )
    return {**place, "serve": serve, "commit": url, "plan": describe_plan(plan)}


def show(console: Console, report: Report) -> None:
    console.print(summary(report["plan"]))
    if column := report["plan"]["calibration"].get("column"):
        console.print(f"Calibrated on the column: {column}")
    console.print(f"Saved to {report['path']}", soft_wrap=True)
    if report["commit"]:
        console.print(f"Pushed: {report['commit']}", soft_wrap=True)
    if report["serve"]:
        console.print(f"Serve it with: {report['serve']}", soft_wrap=True)
        return
    if report["default"]:
        console.print("Once hf_stepquant is imported, plain model.generate(...) uses it.")
        return
    option = "" if report["attached"] else f', cache_config={{"plan": {report["folder"]!r}}}'
    console.print(f'Use it with model.generate(..., cache_implementation="stepquant"{option})', soft_wrap=True)
