"""Calling a model by hand, whatever its placement and the version of transformers."""

import collections
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel


def unwrapped(model: Any) -> Any:
    """The transformers model inside `torch.compile`, an adapter or another wrapper."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if (inner := next((module for module in modules if isinstance(module, PreTrainedModel)), None)) is None:
        raise TypeError(f"Pass a transformers model, or a module that wraps one, and not a {type(model).__name__}.")
    return inner


def layer_devices(model: Any) -> dict[int, torch.device]:
    """Where each layer computes. accelerate moves an offloaded one to a device that its hook names."""
    devices: dict[int, torch.device] = collections.defaultdict(lambda: input_device(model))
    for module in unwrapped(model).get_decoder().modules():
        weight, hook = next(module.parameters(), None), getattr(module, "_hf_hook", None)
        if isinstance(getattr(module, "layer_idx", None), int) and weight is not None:
            place = getattr(hook, "execution_device", None) if weight.is_meta else weight.device
            devices[module.layer_idx] = input_device(model) if place is None else torch.device(place)
    return devices


def parameters_of(kind: Any) -> list[str]:
    """Of the `forward` of a module's class, in order."""
    return [*inspect.signature(kind.forward).parameters][1:]


def cache_argument(model: Any) -> str:
    """The name under which this version of transformers passes a cache, and returns it."""
    taken = inspect.signature(unwrapped(model).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")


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
