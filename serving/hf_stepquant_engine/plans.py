"""Finding the plan that a server was asked for, and saying what it costs."""

import logging
import os
from typing import Any

from hf_stepquant import QuantPlan
from hf_stepquant.model.binding import check_shape, marked_digest
from hf_stepquant.plan import StateShape
from hf_stepquant.plan.budget import uncalibrated_plan

from .frame import Frame

_NOTABLE_WASTE = 1.01


def load_plan(
    option: Any, shape: StateShape, model: str, text_config: Any, revision: str | None = None, token: Any = None
) -> QuantPlan:
    """`option` is a plan's folder or Hub id, or True for the model's own. A model that has none gets 8-bit codes."""
    if option is not True:
        if not (isinstance(option, str | os.PathLike) and option):
            raise ValueError(f'"stepquant" takes true, or the folder or Hub id of a plan, and not {option!r}.')
        plan = QuantPlan.from_pretrained(option, token=token)
    elif (digest := marked_digest(text_config)) is None:
        plan = uncalibrated_plan(shape)
    elif (plan := QuantPlan.from_pretrained(model, revision=revision, token=token)).digest != digest:
        raise ValueError(
            f"The plan in '{model}' is not the one that its config names. Calibrate again, or name the plan's folder."
        )
    check_shape(plan, shape)
    return plan


def cost_of(plan: QuantPlan, frame: Frame, tensor_parallel: int) -> tuple[int, str]:
    """A level of logging, and a line for it, where every layer has that frame."""
    held = 8 * frame.page_nbytes * tensor_parallel / plan.shape.geometry.values
    if not plan.calibration:
        return logging.WARNING, (
            f"This model has no STEPQuant plan, so its state uses 8-bit codes ({held:.1f} bits a value). For a smaller "
            "state, run hf-stepquant calibrate --equal-layers."
        )
    if held > _NOTABLE_WASTE * plan.bits_per_value:
        return logging.WARNING, (
            f"Every layer gets the page of the widest, so this STEPQuant plan of {plan.bits_per_value:.2f} bits a "
            f"value takes {held:.2f}, and wastes {1 - plan.bits_per_value / held:.0%} of that. A plan from "
            "hf-stepquant calibrate --equal-layers wastes none."
        )
    return logging.INFO, f"STEPQuant packs the recurrent state at {held:.2f} bits a value."
