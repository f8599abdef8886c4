"""All that touches transformers' internals."""

from . import generation, saving
from .binding import attach, get_plan
from .cache import StepQuantRecurrentCache
from .families import state_shape
from .recurrence import stock_step
from .simulation import SimulatedCache, cache_argument
from .tracing import Trace, trace_layers

__all__ = [
    "SimulatedCache",
    "StepQuantRecurrentCache",
    "Trace",
    "attach",
    "cache_argument",
    "get_plan",
    "install",
    "state_shape",
    "stock_step",
    "trace_layers",
]


def install() -> None:
    generation.install()
    saving.install()
