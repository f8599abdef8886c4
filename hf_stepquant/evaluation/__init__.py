"""Measuring what a state format costs. Only token-by-token decoding can: a single pass never reads the cache."""

from .baselines import integer_cache
from .decoding import Decoded, decode, divergence

__all__ = ["Decoded", "decode", "divergence", "integer_cache"]
