"""Bit-packed recurrent state for hybrid models. Importing this registers `cache_implementation="stepquant"`."""

from .cache import StepQuantRecurrentCache
from .calibration import Statistics, calibrate, collect_statistics
from .hooks import generation, saving
from .hooks.saving import attach_to_folder
from .model.binding import attach, get_plan
from .plan import QuantPlan
from .prefixes import PrefixStore

__all__ = [
    "PrefixStore",
    "QuantPlan",
    "Statistics",
    "StepQuantRecurrentCache",
    "attach",
    "attach_to_folder",
    "calibrate",
    "collect_statistics",
    "get_plan",
]

generation.install()
saving.install()
