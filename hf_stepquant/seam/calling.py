"""Calling a model by hand, whatever its placement and the version of transformers."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch


def cache_argument(model: Any) -> str:
    """The name under which this version of transformers passes a cache, and returns it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def input_device(model: Any) -> torch.device:
    return model.device if model.device.type != "meta" else torch.device("cpu")  # Offloaded weights read as "meta".


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients. Afterwards each module is in the mode that it had."""
    training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, flag in training.items():
            module.training = flag
