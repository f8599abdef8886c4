"""Measuring what a state format costs. Only token-by-token decoding can: a single pass never reads the cache."""

from .answers import compare_answers
from .plots import plot_drift, plot_recall, plot_sweep
from .quality import evaluate_plan
from .recall import evaluate_recall

__all__ = ["compare_answers", "evaluate_plan", "evaluate_recall", "plot_drift", "plot_recall", "plot_sweep"]
