"""Wrapping a function of transformers, once."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace `owner.name` with a function that calls `around(stock, *args, **kwargs)`. A second call is harmless."""
    stock = getattr(owner, name)
    if getattr(stock, "_stepquant_around", None) is around:
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    wrapper.__dict__["_stepquant_around"] = around
    setattr(owner, name, wrapper)
