"""All that touches transformers' internals."""

from . import generation, saving
from .attention import attention_options, quantised_nbytes
from .binding import attach, check_fits, check_shape, get_plan, marked_default, marked_digest
from .bypass import check_layers
from .cache import StepQuantRecurrentCache, plan_for, resolve_plan
from .calling import cache_argument, evaluating, input_device, unwrapped
from .families import state_shape
from .gradients import RMS_EPS, head_gradients
from .recurrence import stock_step
from .saving import attach_to_folder
from .sharding import is_whole
from .side_by_side import SideBySide, StateFormat
from .sizing import MetaModel, auto_class
from .tracing import Trace, trace_layers

__all__ = [
    "RMS_EPS",
    "MetaModel",
    "SideBySide",
    "StateFormat",
    "StepQuantRecurrentCache",
    "Trace",
    "attach",
    "attach_to_folder",
    "attention_options",
    "auto_class",
    "cache_argument",
    "check_fits",
    "check_layers",
    "check_shape",
    "evaluating",
    "get_plan",
    "head_gradients",
    "input_device",
    "install",
    "is_whole",
    "marked_default",
    "marked_digest",
    "plan_for",
    "quantised_nbytes",
    "resolve_plan",
    "state_shape",
    "stock_step",
    "trace_layers",
    "unwrapped",
]


def install() -> None:
    generation.install()
    saving.install()
