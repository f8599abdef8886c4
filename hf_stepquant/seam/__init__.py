"""All that touches transformers' internals."""

from . import generation, saving
from .binding import attach, get_plan
from .bypass import check_layers
from .cache import StepQuantRecurrentCache, resolve_plan
from .families import state_shape
from .recurrence import stock_step
from .saving import attach_to_folder
from .sharding import is_whole
from .simulation import SimulatedCache, cache_argument
from .tracing import Trace, trace_layers

__all__ = [
    "SimulatedCache",
    "StepQuantRecurrentCache",
    "Trace",
    "attach",
    "attach_to_folder",
    "cache_argument",
    "check_layers",
    "get_plan",
    "install",
    "is_whole",
    "resolve_plan",
    "state_shape",
    "stock_step",
    "trace_layers",
]


def install() -> None:
    generation.install()
    saving.install()
