"""What any serving engine needs in order to keep a packed state. Internal to hf_stepquant, and imports no engine."""

from .frame import Frame
from .group import Group, Prompts
from .plans import cost_of, load_plan
from .states import Chunk, States, states_for

__all__ = ["Chunk", "Frame", "Group", "Prompts", "States", "cost_of", "load_plan", "states_for"]
