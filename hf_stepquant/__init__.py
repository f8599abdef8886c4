"""Bit-packed recurrent state for delta-rule models. Importing this registers `cache_implementation="stepquant"`."""

from . import seam
from .calibration import Statistics, calibrate, collect_statistics
from .plan import QuantPlan
from .seam import StepQuantRecurrentCache, attach, attach_to_folder, get_plan

__all__ = [
    "QuantPlan",
    "Statistics",
    "StepQuantRecurrentCache",
    "attach",
    "attach_to_folder",
    "calibrate",
    "collect_statistics",
    "get_plan",
]

seam.install()
