"""All that touches transformers' internals."""

from . import generation, saving
from .binding import attach, check_shape, get_plan, marked_digest
from .bypass import check_layers
from .cache import StepQuantRecurrentCache, plan_for, resolve_plan
from .calling import cache_argument, evaluating, input_device
from .families import state_shape
from .gradients import RMS_EPS, head_gradients
from .recurrence import stock_step
from .saving import attach_to_folder
from .sharding import is_whole
from .side_by_side import SideBySide, StateFormat
from .sizing import auto_class, footprint
from .tracing import Trace, trace_layers

__all__ = [
    "RMS_EPS",
    "SideBySide",
    "StateFormat",
    "StepQuantRecurrentCache",
    "Trace",
    "attach",
    "attach_to_folder",
    "auto_class",
    "cache_argument",
    "check_layers",
    "check_shape",
    "evaluating",
    "footprint",
    "get_plan",
    "head_gradients",
    "input_device",
    "install",
    "is_whole",
    "marked_digest",
    "plan_for",
    "resolve_plan",
    "state_shape",
    "stock_step",
    "trace_layers",
]


def install() -> None:
    generation.install()
    saving.install()
