"""Taking a packed state through the tokens of one call: a step, a prompt, drafts, or a prompt and then drafts."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_stepquant_kernels import Token

from .packed import PackedLayer
from .state import PackedState

# A first prompt's call brings no state, and nothing else that names its cache.
_expected: contextvars.ContextVar[weakref.ref[PackedLayer] | None] = contextvars.ContextVar("expected", default=None)


def expect(layer: Any) -> None:
    """Note the cache layer that this thread's next call is for."""
    if not torch.compiler.is_compiling():
        _expected.set(weakref.ref(layer) if isinstance(layer, PackedLayer) else None)


def take_expected() -> PackedLayer | None:
    expected = _expected.get()
    _expected.set(None)
    return None if expected is None else expected()


def _needs_gradients(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def start(stock: Callable[..., Any], layer: PackedLayer | None, *args: Any, **kwargs: Any) -> Any:
    """A call with no packed state. If it is a packed layer's first prompt, give it one."""
    is_first_prompt = kwargs.get("initial_state") is None and kwargs.get("output_final_state")
    if layer is None or not is_first_prompt or _needs_gradients(*args, *kwargs.values()):
        return stock(*args, **kwargs)
    value = args[2]
    state = layer.state_for(value.shape[0], value.shape[2], value.device)
    state.zero_()
    return advance(stock, *args, **{**kwargs, "initial_state": state}, is_first=True)


def advance(
    stock: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: PackedState,
    is_first: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, PackedState]:
    token, state, length = Token(query, key, value, g, beta), initial_state, query.shape[1]
    unit_keys = bool(kwargs.get("use_qk_l2norm_in_kernel", False))
    if _needs_gradients(*token):
        raise RuntimeError(
            "Gradients cannot flow through a packed state. Call the model under torch.no_grad(), or train with "
            "transformers' own cache."
        )
    if kwargs.get("cu_seqlens") is not None:
        raise ValueError("A packed state holds one request in each batch row. Pad the batch instead of flattening it.")
    if length == 0:
        return value, state
    if length == 1 and state.keep is None and not is_first:
        return state.decode(token, unit_keys), state

    prompt_length = max(length - (state.keep or 0), 0)
    if prompt_length == 1 and not is_first:  # That is a step, and it can be rolled back like the drafts after it.
        prompt_length = 0
    prompt, drafts = Token(*[x[:, :prompt_length] for x in token]), Token(*[x[:, prompt_length:] for x in token])
    outputs = [_run_prompt(stock, prompt, unit_keys, state, is_first, kwargs)] if prompt_length else []
    if prompt_length < length:
        outputs.append(state.verify(drafts, unit_keys))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), state


def _run_prompt(
    stock: Callable[..., Any],
    token: Token,
    unit_keys: bool,
    state: PackedState,
    is_first: bool,
    options: dict[str, Any],
) -> Tensor:
    """A prompt runs in FP32, and only the state that it ends with is rounded."""
    if state.backend == "cpu":
        return state.prefill(token, unit_keys)
    options = {**options, "initial_state": None if is_first else state.dense(), "output_final_state": True}
    output, dense = stock(token.query, token.key, token.value, g=token.log_decay, beta=token.beta, **options)
    state.store(dense)
    return output
