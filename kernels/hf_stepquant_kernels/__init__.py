"""The packed state's layout and its operations. Internal to hf_stepquant, and independent of transformers."""

from .backends import BACKENDS, WrongKernelError, choose_backend, fall_back, obstacle
from .calls import Requests, Token
from .gates import Gates
from .geometry import Geometry
from .layout import PIVOT, STORED_WIDTHS, WIDTHS, Layout, build_layout
from .ops import commit, decode, pack, pack_into, prefill, unpack, verify
from .reference.recurrence import normalize, round_trip
from .spec import METHODS, UPDATE_BITS, PageOptions

__all__ = [
    "BACKENDS",
    "METHODS",
    "PIVOT",
    "STORED_WIDTHS",
    "UPDATE_BITS",
    "WIDTHS",
    "Gates",
    "Geometry",
    "Layout",
    "PageOptions",
    "Requests",
    "Token",
    "WrongKernelError",
    "build_layout",
    "choose_backend",
    "commit",
    "decode",
    "fall_back",
    "normalize",
    "obstacle",
    "pack",
    "pack_into",
    "prefill",
    "round_trip",
    "unpack",
    "verify",
]
