"""Finding the plan that a server was asked for, and saying that it is in use."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from hf_stepquant import QuantPlan
from hf_stepquant.model.binding import check_shape, marked_digest
from hf_stepquant.model.families import FAMILIES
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
    if (family := FAMILIES.get(plan.shape.model_type)) and family.served_as == shape.model_type:
        shape = dataclasses.replace(shape, model_type=plan.shape.model_type)
    check_shape(plan, shape)
    return plan


def page_identity(plan: QuantPlan, tensor_parallel: int, drafts: int = 0) -> str:
    """All that shapes the bytes which leave a server, for its keys and handshakes. `drafts` are those of a `Frame`.

    A release that changes a page or a frame must change the version here.
    """
    return f"stepquant-v1-plan-{plan.digest[:24]}-tp{tensor_parallel}" + f"-drafts{drafts}" * bool(drafts)


def check_peer(ours: str, theirs: str | None) -> None:
    """Both are page identities. A stock server has none."""
    if ours != theirs:
        raise ValueError(
            f"STEPQuant refuses to exchange states: this server has {ours}, and the other {theirs or 'a dense state'}. "
            "Give both the same plan, tensor parallelism and drafts."
        )


def replaced_flags(flags: Sequence[str]) -> str:
    return f"The packed state replaces {', '.join(flags)}, which only choose how a dense state is kept and updated."


@functools.cache
def _gauge() -> Any:
    from prometheus_client import Gauge

    meaning = "The bytes of a request's packed recurrent state."
    return Gauge("hf_stepquant_state_bytes", meaning, ["plan", "bits", "backend"], multiprocess_mode="max")


def publish(plan: QuantPlan, backend: str) -> None:
    """Say in the engine's metrics that the state is packed, and how."""
    _gauge().labels(plan.digest, f"{plan.bits_per_value:.2f}", backend).set(plan.nbytes_per_request)
