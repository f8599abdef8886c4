"""The names by which models that earlier releases pickled refer to their plan."""

import sys

from .hooks import generation
from .model import binding

sys.modules.update({f"{__name__}.binding": binding, f"{__name__}.generation": generation})
