"""Intercepting the functions that a family's layers call with their state.

A packed state takes the packed path. So does a prompt that is about to be packed. Any other call passes through
untouched, unless calibration is listening.
"""

import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from hf_stepquant_kernels import Token

from ..model.families import FUNCTIONS, GATES
from ..model.patching import absence, wrap
from ..plan import StateShape
from .state import PackedState
from .step import advance, expect, start, take_expected

# When set, this takes every call that this thread makes without a packed state, as `listener(stock, *arguments)`.
listener: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("listener", default=None)

_lock = threading.Lock()


def _modeling(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def stock_step(shape: StateShape) -> Callable[[Tensor, Token], Tensor]:
    """transformers' own decode step, as a function that updates a dense state as its cache does."""
    function = getattr(_modeling(shape.model_type), FUNCTIONS[shape.geometry.gate][0])

    def step(state: Tensor, token: Token) -> Tensor:
        query, key, value, g, beta = (x[:, None] for x in token)
        query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, updated = function(query, key, value, g=g, beta=beta, initial_state=state, **options)
        state.copy_(updated)
        return output[:, 0]

    return step


def intercept(family: str) -> None:
    """Wrap one family's functions. A family that nobody packs is never imported or touched."""
    module = _modeling(family)
    needed = [(LinearAttentionLayer, "update_conv_state"), *((module, name) for name in FUNCTIONS[GATES[family]])]
    for owner, name in needed:
        if not hasattr(owner, name):
            raise ImportError(absence(owner, name, f"{family} models"))
    with _lock:
        wrap(LinearAttentionLayer, "update_conv_state", _around_convolution)
        for name in FUNCTIONS[GATES[family]]:
            function = getattr(module, name)
            if isinstance(function, torch.nn.Module):
                # With `kernels` installed each is a module, of a class of its own. Replacing it would break pickling,
                # and `use_kernels=True` may replace its `forward`.
                wrap(type(function), "__call__", _around_call)
            else:
                wrap(module, name, _around_function)


@contextlib.contextmanager
def listening(shape: StateShape, listen: Callable[..., Any]) -> Iterator[None]:
    intercept(shape.model_type)
    reset = listener.set(listen)
    try:
        yield
    finally:
        listener.reset(reset)


def _around_convolution(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Every cache's layers come through here just before their recurrence, so what was expected is never stale."""
    expect(None if layer.has_previous_state[0] else layer)
    return stock(layer, *args, **kwargs)


def _around_call(call: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _around_function(functools.partial(call, module), *args, **kwargs)


def _around_function(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    layer = None if torch.compiler.is_compiling() else take_expected()
    if isinstance(kwargs.get("initial_state"), PackedState):
        return advance(stock, *args, **kwargs)
    if torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    if (listen := listener.get()) is None:
        return start(stock, layer, *args, **kwargs)
    listener.set(None)  # A kernelized function calls a copy of itself, which is the same call.
    try:
        return listen(stock, *args, **kwargs)
    finally:
        listener.set(listen)
