"""Binding a plan to a model.

The plan itself is an attribute of the model. The text config carries a marker with the plan's digest, which is saved
with the model and tells a later process that there is a plan to load.
"""

import os
import weakref
from typing import Any

from ..plan import PLAN_FILE, QuantPlan
from ..shape import StateShape
from .families import state_shape, text_config

MARKER = "stepquant"
_PLAN, _PROBLEM = "_stepquant_plan", "_stepquant_problem"

# Lets a cache that is given only a config find the plan that its marker names.
_attached: weakref.WeakValueDictionary[int, QuantPlan] = weakref.WeakValueDictionary()


def attach(model: Any, plan: QuantPlan | None) -> None:
    """Bind `plan` to `model`, for `generate` and `save_pretrained`. `None` removes the plan."""
    if plan is not None:
        if not isinstance(plan, QuantPlan):
            raise TypeError(f"attach takes a QuantPlan or None, not {plan!r}. Load one with QuantPlan.from_pretrained.")
        check_fits(plan, model.config)
    vars(model)[_PLAN] = plan
    vars(model).pop(_PROBLEM, None)
    refresh_marker(model)


def marker_for(plan: QuantPlan) -> dict[str, str]:
    return {"plan": PLAN_FILE.name, "digest": plan.digest}


def refresh_marker(model: Any) -> None:
    """Make the config name the attached plan. Another model that shares the config may have changed it."""
    if (plan := vars(model).get(_PLAN)) is not None:
        _attached[id(plan)] = plan
        setattr(text_config(model.config), MARKER, marker_for(plan))
    elif _PLAN in vars(model):
        vars(text_config(model.config)).pop(MARKER, None)


def get_plan(model: Any) -> QuantPlan | None:
    """The model's plan, or `None` if it has none. Raises if its config names a plan that cannot be loaded."""
    if _PLAN not in vars(model) and (digest := marked_digest(model.config)) is not None:
        if _PROBLEM in vars(model):
            raise FileNotFoundError(vars(model)[_PROBLEM])
        # The model was loaded before this package was imported, so its revision and subfolder are unknown here.
        plan = _find_attached(digest) or load_marked_plan(model.name_or_path)
        if plan.digest != digest:
            raise ValueError(
                f"The plan in '{model.name_or_path}' is not the one that this model's config names. Import "
                "hf_stepquant before loading the model, or choose a plan with attach(model, plan)."
            )
        attach(model, plan)
    return vars(model).get(_PLAN)


def attached_plan(model: Any) -> QuantPlan | None:
    """The plan that the model holds now. Unlike `get_plan`, this loads nothing."""
    return vars(model).get(_PLAN)


def _find_attached(digest: str) -> QuantPlan | None:
    return next((plan for plan in list(_attached.values()) if plan.digest == digest), None)


def load_marked_plan(source: str | os.PathLike[str], **hub_options: Any) -> QuantPlan:
    try:
        return QuantPlan.from_pretrained(source, **hub_options)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"This model's config names a STEPQuant plan, but the plan file is missing or out of reach. {error}. "
            "Restore the file, attach a new plan from calibrate(), or call attach(model, None) to go on without one."
        ) from error


def note_missing_plan(model: Any, problem: str) -> None:
    vars(model)[_PROBLEM] = problem


def marked_digest(config: Any) -> str | None:
    marker = getattr(text_config(config), MARKER, None)
    return None if marker is None else str(marker.get("digest") if isinstance(marker, dict) else marker)


def marked_plan(config: Any) -> QuantPlan | None:
    """The plan that a config's marker names, which some model in this process must hold."""
    if (digest := marked_digest(config)) is None:
        return None
    if (plan := _find_attached(digest)) is None:
        raise ValueError(
            "This config names a STEPQuant plan that is not loaded. Pass it: "
            "StepQuantRecurrentCache(model.config, get_plan(model))."
        )
    return plan


def check_fits(plan: QuantPlan, config: Any) -> None:
    check_shape(plan, state_shape(config))


def check_shape(plan: QuantPlan, shape: StateShape) -> None:
    if plan.shape != shape:
        raise ValueError(
            f"This plan is for another geometry. It was made for {plan.shape}, and the model is {shape}. "
            "Calibrate a plan on this model."
        )
