"""The packed state's layout and its operations. Internal to hf_stepquant, and independent of transformers."""

from .backends import BACKENDS, choose_backend, obstacle
from .layout import METHODS, PIVOT, WIDTHS, Geometry, Layout, Token, build_layout
from .ops import decode, flush, new_scratch, pack, step, unpack
from .reference import normalize, round_trip

__all__ = [
    "BACKENDS",
    "METHODS",
    "PIVOT",
    "WIDTHS",
    "Geometry",
    "Layout",
    "Token",
    "build_layout",
    "choose_backend",
    "decode",
    "flush",
    "new_scratch",
    "normalize",
    "obstacle",
    "pack",
    "round_trip",
    "step",
    "unpack",
]
