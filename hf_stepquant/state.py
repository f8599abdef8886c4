"""One layer's packed state for a batch of requests."""

import copy
from typing import Any

import torch
from torch import Tensor

import hf_stepquant_kernels as kernels
from hf_stepquant_kernels import Layout, Token

_BYPASSED = (
    "Code that hf_stepquant does not intercept took a packed state for a tensor ({use}). Load the model without remote "
    "code, and without a kernel that replaces whole layers. cache.dense_state(layer_idx) gives a tensor to read."
)


class Workspace:
    """What the layers of one cache share: the choice of backend, scratch, and the side stream if it is used."""

    def __init__(self, backend: str, side_stream: bool) -> None:
        if backend not in kernels.BACKENDS:
            raise ValueError(f"backend must be one of {kernels.BACKENDS}, not {backend!r}.")
        self.backend, self.side_stream = backend, side_stream
        self._scratch: dict[torch.device, Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, (self.backend, self.side_stream)

    def scratch_for(self, pages: Tensor, layout: Layout) -> Tensor:
        if self.side_stream:  # A layer's flush is still reading its scratch while later layers step.
            return kernels.new_scratch(pages, layout)
        if pages.device not in self._scratch or len(self._scratch[pages.device]) != len(pages):
            self._scratch[pages.device] = kernels.new_scratch(pages, layout)
        return self._scratch[pages.device]

    def stream_for(self, device: torch.device) -> torch.cuda.Stream:
        if device.type != "cuda":
            raise ValueError(f"side_stream=True needs a CUDA device, and this layer is on {device}. Leave it off.")
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


class PackedState:
    """Stands where transformers keeps a `[B, H, K, V]` tensor, with the few tensor methods that it calls on one.

    Attributes:
        preserve: Whether `advance` must leave this state as it is, for a later rollback, and return a new one.
    """

    def __init__(self, pages: Tensor, layout: Layout, workspace: Workspace, preserve: bool = False) -> None:
        self._pages, self.layout, self.workspace, self.preserve = pages, layout, workspace, preserve
        self.backend = kernels.choose_backend(workspace.backend, pages.device)
        self._scratch = workspace.scratch_for(pages, layout)
        self._stream = workspace.stream_for(pages.device) if workspace.side_stream else None
        self._flushed: torch.cuda.Event | None = None

    @classmethod
    def pack(cls, state: Tensor, layout: Layout, workspace: Workspace) -> "PackedState":
        backend = kernels.choose_backend(workspace.backend, state.device)
        return cls(kernels.pack(state, layout, backend), layout, workspace)

    @property
    def pages(self) -> Tensor:
        """uint8 `[B, page bytes]`, safe to use on the current stream."""
        if self._flushed is not None:
            torch.cuda.current_stream(self._pages.device).wait_event(self._flushed)
        return self._pages

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        """Every tensor that a decode step touches."""
        return self._pages, self._scratch, self.layout.rows, self.layout.levels, self.layout.heads

    def dense(self) -> Tensor:
        return kernels.unpack(self.pages, self.layout, self.backend)

    def advance(self, token: Token) -> tuple[Tensor, "PackedState"]:
        """Return the token's `[B, H, V]` output and the state after it."""
        state = self.clone() if self.preserve else self
        return state._advance_in_place(token), state

    def _advance_in_place(self, token: Token) -> Tensor:
        pages, scratch = self.pages, self._scratch
        if self._stream is None:
            return kernels.decode(pages, scratch, token, self.layout, self.backend)
        output = kernels.step(pages, scratch, token, self.layout, self.backend)
        self._stream.wait_stream(torch.cuda.current_stream(pages.device))
        with torch.cuda.stream(self._stream):
            kernels.flush(pages, scratch, self.layout, self.backend)
        self._flushed = self._stream.record_event()
        for tensor in self.buffers:
            tensor.record_stream(self._stream)
        return output

    def _holding(self, pages: Tensor) -> "PackedState":
        return PackedState(pages, self.layout, self.workspace, self.preserve)

    def clone(self) -> "PackedState":
        return self._holding(self.pages.clone())

    def index_select(self, dim: int, index: Tensor) -> "PackedState":
        return self._holding(self.pages.index_select(dim, index))

    def zero_(self) -> None:
        """A page of zero bytes is a zero state."""
        self.pages.zero_()

    def to(self, dtype: torch.dtype) -> "PackedState":
        """KDA layers ask for their state in FP32, which is what this one unpacks to."""
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_BYPASSED.format(use=f".{name}"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(_BYPASSED.format(use=function.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedState, (self.pages, self.layout, self.workspace, self.preserve)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedState":
        return PackedState(self.pages.clone(), self.layout, copy.deepcopy(self.workspace, memo), self.preserve)
