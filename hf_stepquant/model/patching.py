"""Wrapping a function of transformers, once."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import transformers

logger = logging.getLogger("hf_stepquant")


def absence(owner: Any, name: str, feature: str) -> str:
    return (
        f"transformers {transformers.__version__} has no {owner.__name__}.{name}, which hf_stepquant needs for "
        f"{feature}. Upgrade hf_stepquant, or install an earlier transformers."
    )


def wrap_if_there(owner: Any, name: str, around: Callable[..., Any], feature: str) -> bool:
    """Like `wrap`, but if a later transformers has renamed the function, warn that `feature` is lost."""
    if not hasattr(owner, name):
        logger.warning("%s", absence(owner, name, feature))
        return False
    wrap(owner, name, around)
    return True


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace `owner.name` with a function that calls `around(stock, *args, **kwargs)`. A second call is harmless."""
    stock: Any = getattr(owner, name)
    mark: tuple[Any, Any] = getattr(stock, "_stepquant_wrapper", (None, None))
    bearer, earlier = mark
    if earlier is around:
        return
    if bearer is stock:
        stock = stock.__wrapped__  # This package has been imported anew, and its new classes take over.

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    # The mark holds the wrapper itself. Another library's `functools.wraps` would copy the mark onto its own wrapper,
    # and this tells the two apart.
    wrapper.__dict__["_stepquant_wrapper"] = wrapper, around
    setattr(owner, name, wrapper)
