"""What any serving engine needs in order to keep a packed state. Internal to hf_stepquant, and imports no engine."""

from .frame import Frame
from .group import Bounds, Group, Prompts
from .plans import NO_PLAN, load_plan, publish
from .settings import Settings
from .states import Chunk, States, states_for

__all__ = [
    "NO_PLAN",
    "Bounds",
    "Chunk",
    "Frame",
    "Group",
    "Prompts",
    "Settings",
    "States",
    "load_plan",
    "publish",
    "states_for",
]
