"""Finding the plan that a server was asked for, and saying that it is in use."""

import functools
import os
from typing import Any

from hf_stepquant import QuantPlan
from hf_stepquant.model.binding import check_shape, marked_digest
from hf_stepquant.plan import StateShape
from hf_stepquant.plan.budget import uncalibrated_plan

NO_PLAN = "This model has no STEPQuant plan, so it uses 8-bit codes. For a smaller state, run hf-stepquant calibrate"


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


@functools.cache
def _gauge() -> Any:
    from prometheus_client import Gauge

    return Gauge("hf_stepquant_state_bytes", "The bytes of a packed recurrent state.", multiprocess_mode="max")


def publish(plan: QuantPlan) -> None:
    """Say in the engine's metrics that the state is packed."""
    _gauge().set(plan.nbytes_per_request)
