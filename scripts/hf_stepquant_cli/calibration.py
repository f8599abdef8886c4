"""The `calibrate` command."""

import os
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console

import hf_stepquant as sq
from hf_stepquant.calibration.statistics import budgeted_part, check_budget, pivot_count
from hf_stepquant.inspection import describe_plan
from hf_stepquant.seam import state_shape

from .inspection import summary
from .loading import Source, data_source
from .reporting import Report


def _check_writable(folder: Path) -> None:
    """Calibration takes too long to learn this at its end."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"The plan cannot be written to '{folder}': {error.strerror}. Pass another --output.") from error


def run(
    source: Source, data: str | None, output: Path | None, push: str | None, hub: dict[str, Any], **options: Any
) -> Report:
    shape, method, samples = state_shape(source.config()), options["method"], data_source(data)
    part = budgeted_part(shape, method, options["equal_layers"], options["tensor_parallel"])
    check_budget(part, method, options["bits"], options["window"], pivot_count(shape, method, options["pivots"]))
    if output is None and not os.path.isdir(source.name):
        raise ValueError(f"'{source.name}' is on the Hub, so pass --output with a folder for the plan.")
    folder = output or Path(source.name)
    _check_writable(folder)

    model, tokenizer = source.load()
    plan = sq.calibrate(model, samples, tokenizer=tokenizer, **options)
    if os.environ.get("RANK", "0") != "0":  # Every process has the same plan, and the first saves it.
        raise SystemExit
    attached = (folder / "config.json").is_file()
    path = sq.attach_to_folder(folder, plan) if attached else plan.save_pretrained(folder)
    try:
        url = None if push is None else plan.push_to_hub(push, **hub).commit_url
    except Exception as error:
        raise OSError(f"The plan is saved in {path}, but pushing it failed. {error}") from error
    return {"path": str(path), "folder": str(folder), "attached": attached, "commit": url, "plan": describe_plan(plan)}


def show(console: Console, report: Report) -> None:
    console.print(summary(report["plan"]))
    console.print(f"Saved to {report['path']}", soft_wrap=True)
    if report["commit"]:
        console.print(f"Pushed: {report['commit']}", soft_wrap=True)
    option = "" if report["attached"] else f', cache_config={{"plan": {report["folder"]!r}}}'
    console.print(f'Use it with model.generate(..., cache_implementation="stepquant"{option})', soft_wrap=True)
