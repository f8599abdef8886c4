"""The packed state's layout and its operations. Internal to hf_stepquant, and independent of transformers."""

from .backends import BACKENDS, choose_backend, obstacle
from .calls import Keys, Requests, Token
from .geometry import Geometry
from .layout import METHODS, PIVOT, STORED_WIDTHS, UPDATE_BITS, WIDTHS, Layout, build_layout
from .ops import commit, decode, pack, pack_into, prefill, unpack, verify
from .reference.recurrence import normalize, round_trip

__all__ = [
    "BACKENDS",
    "METHODS",
    "PIVOT",
    "STORED_WIDTHS",
    "UPDATE_BITS",
    "WIDTHS",
    "Geometry",
    "Keys",
    "Layout",
    "Requests",
    "Token",
    "build_layout",
    "choose_backend",
    "commit",
    "decode",
    "normalize",
    "obstacle",
    "pack",
    "pack_into",
    "prefill",
    "round_trip",
    "unpack",
    "verify",
]
