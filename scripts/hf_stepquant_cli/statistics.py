"""The statistics of an earlier calibration, checked against the model and the options that they now meet."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors

from hf_stepquant import Statistics
from hf_stepquant.model.families import state_shape
from hf_stepquant.model.likeness import has_other_weights

logger = logging.getLogger("hf_stepquant")


def _convolutions(folder: Path) -> Iterator[tuple[str, Any]]:
    """Stand-ins for a saved model's modules, with nothing else loaded. The queries' convolution comes first."""
    found: dict[str, Any] = {}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names = (name for name in file.keys() if name.endswith("conv1d.weight"))  # noqa: SIM118
            found |= {name.removesuffix(".weight"): SimpleNamespace(weight=file.get_tensor(name)) for name in names}
    yield from sorted(found.items(), key=lambda item: not item[0].endswith("q_conv1d"))


def read_statistics(source: str, model: str, config: Any, method: str, named: Mapping[str, Any]) -> Statistics:
    """`named` has the options of `collect_statistics` that the command line gives."""
    try:
        statistics = Statistics.from_pretrained(source)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} hf-stepquant calibrate keeps them beside each plan that it makes.") from error
    these, settings = f"The statistics in '{source}'", statistics.settings
    if (statistics.shape, statistics.method) != (state_shape(config), method):
        raise ValueError(f"{these} are the {statistics.method} method's, for {statistics.shape}.")
    again = "Leave out --statistics to measure again."
    if named.get("basis") is False and statistics.basis:
        raise ValueError(f"{these} were measured in a basis, which --no-basis cannot undo. {again}")
    for name in ("column", "num_samples", "seq_len", "seed", "pivots"):
        if name in named and named[name] != settings.get(name):
            option = f"--{name.replace('_', '-')}"
            raise ValueError(f"{these} were measured with {option} {settings.get(name)}, not {named[name]}. {again}")
    is_other = has_other_weights(settings, statistics.shape.layers, _convolutions(Path(model)))
    if is_other:
        raise ValueError(f"{these} were measured on other weights than those of '{model}'. {again}")
    made_on = Path(str(settings.get("base_model", model))).name
    if is_other is None and made_on != Path(model).resolve().name:
        logger.warning("%s were measured on %s. They suit '%s' only if it has the same weights.", these, made_on, model)
    return statistics
