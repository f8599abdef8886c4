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

from ..model import patches
from ..model.families import RULES
from ..model.patching import Patch, wrap
from ..model.rules import Call, Handler, Rule, modeling
from ..plan import StateShape
from .packed import PackedLayer
from .padding import note_convolution, without_padding
from .recording import record_in
from .state import PackedState
from .step import needs_gradients, run_packed, start_packed

# When set, this handles every call that this thread makes without a packed state.
listener: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("listener", default=None)
_expected: contextvars.ContextVar[weakref.ref[PackedLayer] | None] = contextvars.ContextVar("expected", default=None)
_lock = threading.Lock()


def intercept(family: str) -> None:
    """Wrap one family's functions. A family that nobody packs is never imported or touched."""
    module, rule = modeling(family), RULES[family]
    functions = (Patch(f"{module.__name__}:{name}") for name in rule.functions)
    if problem := patches.PROBLEMS.get(patches.CACHING) or patches.problem_with(f"{family} models", functions):
        raise ImportError(problem)
    with _lock:
        patches.install({"Layer.update_conv_state": _around_convolution})
        for name in rule.functions:
            _wrap_function(module, name, _around_recurrence(rule))
        record_in([kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__])
        if hasattr(module, "mamba2_scan_forward"):  # Not in transformers 5.17.
            _wrap_function(module, "mamba2_scan_forward", _around_scan)


def _wrap_function(module: Any, name: str, around: Callable[..., Any]) -> None:
    if isinstance(function := getattr(module, name), torch.nn.Module):
        # With `kernels` installed each is a module, of a class of its own. Replacing it would break pickling, and
        # `use_kernels=True` may replace its `forward`.
        wrap(type(function), "__call__", _for_a_module(around))
    else:
        wrap(module, name, around)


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
    note_convolution(*args, **kwargs)
    return stock(layer, *args, **kwargs)


def _first_prompt(layer: PackedLayer, call: Call) -> tuple[Tensor, Any]:
    if call.state is None and call.is_cached and not needs_gradients(call.token):
        return start_packed(layer, call)
    return call.run_stock(without_padding(call).token, call.state)


@functools.cache
def _around_recurrence(rule: Rule) -> Callable[..., Any]:
    """Cached, so that `wrap` recognises the wrapper again."""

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

    return around_function


@functools.cache
def _for_a_module(around: Callable[..., Any]) -> Callable[..., Any]:
    def around_module(call: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(call, module), *args, **kwargs)

    return around_module


class _InPlace:
    """Stands for the cache, and for its state, in a Mamba2 step. transformers would clone the state, step the clone
    and store that, which copies every page twice."""

    def __init__(self, state: PackedState) -> None:
        self._state = state

    def get_recurrent_state(self, *_: Any, **__: Any) -> "_InPlace":
        return self

    def clone(self) -> PackedState:
        return self._state

    def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> None:
        assert state is self._state


def _around_scan(stock: Callable[..., Any], mixer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    *inputs, cache = args
    if cache is not None and x.shape[1] == 1:
        state = cache.get_recurrent_state(mixer.layer_idx)
        cache = _InPlace(state) if isinstance(state, PackedState) else cache
    return stock(mixer, x, *inputs, cache, **kwargs)
