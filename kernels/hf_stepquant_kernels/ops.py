"""The operations on pages, as `torch.library` operators that a compiled graph can hold.

Pages are uint8 `[B, page_nbytes]`. `backend` is a name that `choose_backend` returned. The compiled backends address
memory by the layout alone, so every shape is checked here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import load_backend
from .layout import Layout, Spec, Token

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def pack(state: Tensor, layout: Layout, backend: str) -> Tensor:
    """Round a dense `[B, Hv, K, V]` state into new pages, with an empty window."""
    return torch.ops.hf_stepquant.pack(*layout, backend, state.detach().float())


def unpack(pages: Tensor, layout: Layout, backend: str) -> Tensor:
    """The FP32 `[B, Hv, K, V]` state that the pages hold, pending updates included."""
    return torch.ops.hf_stepquant.unpack(*layout, backend, pages)


def step(pages: Tensor, scratch: Tensor, token: Token, layout: Layout, backend: str) -> Tensor:
    """Return the token's `[B, Hv, V]` output, in the query's dtype, and record its update. No code is written.

    The update joins the window if there is room. Otherwise it goes to `scratch`, and `flush` must come next.
    """
    return torch.ops.hf_stepquant.step(*layout, backend, pages, scratch, *token)


def flush(pages: Tensor, scratch: Tensor, layout: Layout, backend: str) -> None:
    """Round the window and the update in `scratch` into the codes. Pages whose window isn't full stay as they are."""
    torch.ops.hf_stepquant.flush(*layout, backend, pages, scratch)


def decode(pages: Tensor, scratch: Tensor, token: Token, layout: Layout, backend: str) -> Tensor:
    """`step`, then `flush`, in one call."""
    return torch.ops.hf_stepquant.decode(*layout, backend, pages, scratch, *token)


def new_scratch(pages: Tensor, layout: Layout) -> Tensor:
    """Room for one unrounded update: each head's key, decay and `u`. Layers of one geometry can share it."""
    return pages.new_empty(_scratch_shape(pages, layout.spec), dtype=torch.float32)


def _scratch_shape(pages: Tensor, spec: Spec) -> tuple[int, ...]:
    return pages.shape[0], spec.value_heads, 2 * spec.key_dim + spec.value_dim


def _state_shape(batch: Tensor, spec: Spec) -> tuple[int, ...]:
    return batch.shape[0], spec.value_heads, spec.key_dim, spec.value_dim


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], layout: Layout) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != layout.rows.device:
        raise ValueError(
            f"The packed state needs {name} of shape {shape} in {' or '.join(map(str, dtypes))} on "
            f"{layout.rows.device}, and got {(*tensor.shape,)} in {tensor.dtype} on {tensor.device}."
        )


def _check_pages(layout: Layout, pages: Tensor, scratch: Tensor | None = None) -> None:
    _check("pages", pages, (pages.shape[0], layout.spec.page_nbytes), (torch.uint8,), layout)
    if scratch is not None:
        _check("scratch", scratch, _scratch_shape(pages, layout.spec), (torch.float32,), layout)
    if not pages.is_contiguous() or not (scratch is None or scratch.is_contiguous()):
        raise ValueError("Pages and scratch must be contiguous.")


def _checked_token(token: Token, batch: int, layout: Layout) -> Token:
    """The token with each head's vector contiguous. Batch and head strides stay as they are."""
    spec = layout.spec
    heads = (batch, spec.value_heads)
    keys = (batch, spec.value_heads if token.key.shape[:2] == heads else spec.key_heads, spec.key_dim)
    shapes = (keys, keys, (*heads, spec.value_dim), (*heads, spec.key_dim) if spec.row_gate else heads, heads)
    for name, tensor, shape in zip(Token._fields, token, shapes, strict=True):
        _check(name, tensor, shape, _FLOATS, layout)
    return Token(*(x if x.ndim == 2 or x.stride(2) == 1 else x.contiguous() for x in token))


def _pack(kernels: Any, layout: Layout, state: Tensor) -> Tensor:
    _check("a state", state, _state_shape(state, layout.spec), (torch.float32,), layout)
    pages = _new_pages(layout, state)
    kernels.pack(pages, state.contiguous(), layout)
    return pages


def _unpack(kernels: Any, layout: Layout, pages: Tensor) -> Tensor:
    _check_pages(layout, pages)
    state = _new_state(layout, pages)
    kernels.unpack(pages, state, layout)
    return state


def _flush(kernels: Any, layout: Layout, pages: Tensor, scratch: Tensor) -> None:
    _check_pages(layout, pages, scratch)
    kernels.flush(pages, scratch, layout)


def _advance(kernel: Callable[..., None], layout: Layout, pages: Tensor, scratch: Tensor, *token: Tensor) -> Tensor:
    _check_pages(layout, pages, scratch)
    output = _new_output(layout, pages, scratch, *token)
    kernel(pages, scratch, _checked_token(Token(*token), pages.shape[0], layout), output, layout)
    return output


def _new_pages(layout: Layout, state: Tensor) -> Tensor:
    return state.new_zeros(state.shape[0], layout.spec.page_nbytes, dtype=torch.uint8)


def _new_state(layout: Layout, pages: Tensor) -> Tensor:
    return pages.new_empty(_state_shape(pages, layout.spec), dtype=torch.float32)


def _new_output(layout: Layout, pages: Tensor, scratch: Tensor, query: Tensor, *_: Tensor) -> Tensor:
    return query.new_empty(pages.shape[0], layout.spec.value_heads, layout.spec.value_dim)


def _register(name: str, arguments: str, returns: str, run: Callable[..., Any], shape: Callable[..., Any]) -> None:
    def real(spec: list[int], rows: Tensor, levels: Tensor, heads: Tensor, backend: str, *tensors: Tensor) -> Any:
        return run(load_backend(backend), Layout(Spec(*spec), rows, levels, heads), *tensors)

    def fake(spec: list[int], rows: Tensor, levels: Tensor, heads: Tensor, backend: str, *tensors: Tensor) -> Any:
        return shape(Layout(Spec(*spec), rows, levels, heads), *tensors)

    if hasattr(torch.ops.hf_stepquant, name):  # This module has been imported anew.
        return
    layout = "int[] spec, Tensor rows, Tensor levels, Tensor heads"
    torch.library.define(f"hf_stepquant::{name}", f"({layout}, str backend, {arguments}) -> {returns}")
    torch.library.impl(f"hf_stepquant::{name}", "CompositeExplicitAutograd", real)
    torch.library.register_fake(f"hf_stepquant::{name}", fake)


_STEP = "Tensor(a!) pages, Tensor(b!) scratch, " + ", ".join(f"Tensor {name}" for name in Token._fields)
_register("pack", "Tensor state", "Tensor", _pack, _new_pages)
_register("unpack", "Tensor pages", "Tensor", _unpack, _new_state)
_register("flush", "Tensor(a!) pages, Tensor scratch", "()", _flush, lambda *_: None)
_register("step", _STEP, "Tensor", lambda kernels, *rest: _advance(kernels.step, *rest), _new_output)
_register("decode", _STEP, "Tensor", lambda kernels, *rest: _advance(kernels.decode, *rest), _new_output)
