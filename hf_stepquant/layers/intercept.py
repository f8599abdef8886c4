"""Intercepting the functions that a family's layers call with their state.

A call with a packed state runs on our kernels, and so does a packed layer's first prompt. Any other call goes to
transformers' own function, unless calibration or evaluation is listening.
"""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..model.families import RULES
from ..model.patching import absence, wrap
from ..model.rules import Call, DeltaRule, Handler, modeling
from ..plan import StateShape
from .packed import PackedLayer
from .state import PackedState
from .step import needs_gradients, run_packed, start_packed

# When set, this handles every call that this thread makes without a packed state.
listener: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("listener", default=None)
_expected: contextvars.ContextVar[weakref.ref[PackedLayer] | None] = contextvars.ContextVar("expected", default=None)
_lock = threading.Lock()


def intercept(family: str) -> None:
    """Wrap one family's functions. A family that nobody packs is never imported or touched."""
    module, rule = modeling(family), RULES[family]
    for owner, name in [(LinearAttentionLayer, "update_conv_state"), *((module, name) for name in rule.functions)]:
        if not hasattr(owner, name):
            raise ImportError(absence(owner, name, f"{family} models"))
    around_function, around_module = _wrappers(rule)
    with _lock:
        wrap(LinearAttentionLayer, "update_conv_state", _around_convolution)
        for name in rule.functions:
            function = getattr(module, name)
            if isinstance(function, torch.nn.Module):
                # With `kernels` installed each is a module, of a class of its own. Replacing it would break pickling,
                # and `use_kernels=True` may replace its `forward`.
                wrap(type(function), "__call__", around_module)
            else:
                wrap(module, name, around_function)


@contextlib.contextmanager
def listening(shape: StateShape, listen: Handler) -> Iterator[None]:
    intercept(shape.model_type)
    reset = listener.set(listen)
    try:
        yield
    finally:
        listener.reset(reset)


def expect(layer: Any) -> None:
    """Record which cache layer is about to run: a first prompt passes no state to identify it."""
    if not torch.compiler.is_compiling():
        _expected.set(weakref.ref(layer) if isinstance(layer, PackedLayer) else None)


def _take_expected() -> PackedLayer | None:
    expected = _expected.get()
    _expected.set(None)
    return None if expected is None else expected()


def _around_convolution(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer of any cache updates its convolution state just before it calls its recurrence."""
    expect(None if layer.has_previous_state[0] else layer)
    return stock(layer, *args, **kwargs)


def _first_prompt(layer: PackedLayer, call: Call) -> tuple[Tensor, Any]:
    if call.state is None and call.is_cached and not needs_gradients(call.token):
        return start_packed(layer, call)
    return call.run_stock(call.token, call.state)


@functools.cache
def _wrappers(rule: DeltaRule) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For a rule's functions, and for modules that stand for them. Cached, so that `wrap` recognises them again."""

    def around_function(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        layer = None if is_compiling else _take_expected()
        if isinstance(rule.state_in(args, kwargs), PackedState):
            return rule.serve(run_packed, stock, *args, **kwargs)
        if not is_compiling and (listen := listener.get()) is not None:
            reset = listener.set(None)  # A function from `kernels` calls a copy of itself, which must not count again.
            try:
                return rule.serve(listen, stock, *args, **kwargs)
            finally:
                listener.reset(reset)
        if layer is None:
            return stock(*args, **kwargs)
        return rule.serve(functools.partial(_first_prompt, layer), stock, *args, **kwargs)

    def around_module(call: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around_function(functools.partial(call, module), *args, **kwargs)

    return around_function, around_module
