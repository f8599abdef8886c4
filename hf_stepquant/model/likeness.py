"""Noticing a plan that was calibrated on other weights of the same shape.

A plan records the signs of some weights of its model's convolutions, which decide what each key row holds. Fine-tuning
and a change of dtype leave nearly all of them, quantisers skip convolutions, and the first process of a tensor-parallel
engine has the first channels. Unrelated weights agree in about half.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..plan import QuantPlan

logger = logging.getLogger("hf_stepquant")

FIELD = "weight_signs"
LAYERS, _SIGNS = 4, 64
_LEAST_AGREEMENT = 0.75
_TOLD = "_stepquant_compared"


def weight_signs(modules: Iterable[tuple[str, Any]], layers: Iterable[int]) -> str | None:
    """From a model's named modules and its recurrent layers. None if the weights are offloaded or sharded."""
    found: dict[int, Any] = {}
    for name, module in modules:
        if place := re.search(r"layers\.(\d+)\..*conv1d$", name):
            # On some CPUs vLLM rearranges the weight for a kernel of its own.
            found.setdefault(int(place[1]), getattr(module, "_cpu_unpacked_conv_weight", module.weight))
    weights = [found.get(index) for index in [*layers][:LAYERS]]
    if not all(isinstance(x, torch.Tensor) and not x.is_meta and not hasattr(x, "placements") for x in weights):
        return None
    signs = torch.cat([x.detach().flatten()[:_SIGNS].cpu() > 0 for x in weights if x is not None])
    return np.packbits(signs.numpy()).tobytes().hex()


def has_other_weights(
    calibration: Mapping[str, Any], layers: Iterable[int], modules: Iterable[tuple[str, Any]]
) -> bool | None:
    """None if that cannot be told."""
    recorded = calibration.get(FIELD)
    own = weight_signs(modules, layers) if isinstance(recorded, str) else None
    if own is None or not re.fullmatch(f"[0-9a-f]{{{len(own)}}}", str(recorded)):
        return None
    return (int(own, 16) ^ int(str(recorded), 16)).bit_count() > (1 - _LEAST_AGREEMENT) * 4 * len(own)


def warning_about(plan: QuantPlan, modules: Iterable[tuple[str, Any]]) -> str | None:
    if not has_other_weights(plan.calibration, plan.shape.layers, modules):
        return None
    return (
        "This STEPQuant plan was calibrated on a model of the same shape but other weights. Its error here may be a "
        "thousand times what it was there. Calibrate a plan on this model."
    )


def warn_of_other_weights(plan: QuantPlan, model: Any) -> None:
    """Once for each plan and model."""
    if vars(model).get(_TOLD) != plan.digest:
        vars(model)[_TOLD] = plan.digest
        if warning := warning_about(plan, model.named_modules()):
            logger.warning(warning)
