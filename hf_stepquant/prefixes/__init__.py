"""Resuming from the longest prefix of a prompt that has been read before."""

from .store import PrefixStore

__all__ = ["PrefixStore"]
