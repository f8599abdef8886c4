"""What a plan holds and what it saves. Nothing here loads weights."""

from .contents import describe_plan, estimate_plan
from .memory import plan_memory
from .plots import plot_memory, plot_plan
from .published import published_config

__all__ = ["describe_plan", "estimate_plan", "plan_memory", "plot_memory", "plot_plan", "published_config"]
