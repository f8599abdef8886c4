"""Measuring what a state format costs. Only token-by-token decoding can: a single pass never reads the cache."""

from .answers import compare_answers
from .baselines import integer_cache
from .decoding import Decoded, decode, divergence
from .plots import plot_drift, plot_sweep
from .quality import evaluate_plan

__all__ = [
    "Decoded",
    "compare_answers",
    "decode",
    "divergence",
    "evaluate_plan",
    "integer_cache",
    "plot_drift",
    "plot_sweep",
]
