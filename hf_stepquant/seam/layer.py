"""The cache layer that holds a packed state. Its convolution states are transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..plan import QuantPlan
from ..state import PackedState, Workspace
from .sharding import head_share


class PackedLayer(LinearAttentionLayer):
    recurrent_states: dict[int, Any]

    def __init__(self, plan: QuantPlan, layer_idx: int, workspace: Workspace, number_of_states: int) -> None:
        super().__init__(number_of_states=number_of_states)
        self.plan, self.layer_idx, self.workspace = plan, layer_idx, workspace

    @property
    def state(self) -> PackedState | None:
        return self.recurrent_states[0]

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> Any:
        """Take the state that a forward pass ended with, or a list of its last few when drafts are being verified."""
        if recurrent_states is not self.state:  # A plain decode step has already changed the pages in place.
            self._replace(recurrent_states if isinstance(recurrent_states, list) else [recurrent_states])
        return self.state

    @torch.compiler.disable
    def _replace(self, states: list[Any]) -> None:
        *earlier, state = (self._packed(state) for state in states)
        if self.record_past:
            if hasattr(self, "recurrent_states_history"):  # transformers 5.25 and up
                self.recurrent_states_history[0] += [self.state, *earlier]
        elif self.state is not None and self.state.pages.shape == state.pages.shape:
            self.state.pages.copy_(state.pages)  # A captured CUDA graph holds the old address.
            self.state.preserve = False
            return
        else:
            for tensor in state.buffers:
                torch._dynamo.mark_static_address(tensor)
        self.recurrent_states[0], self.is_recurrent_states_initialized[0] = state, True

    def _packed(self, state: PackedState | Tensor) -> PackedState:
        if isinstance(state, Tensor):
            share = head_share(state.shape[1], self.plan.shape.geometry.value_heads)
            state = PackedState.pack(state, self.plan._layout(self.layer_idx, state.device, share), self.workspace)
        state.preserve = self.record_past
        return state

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        super().activate_past_recording(*args, **kwargs)
        if self.state is not None:
            self.state.preserve = True

    def batch_select_indices(self, indices: Any) -> None:
        if self.state is not None:
            self.reorder_cache(self._batch_rows(self.state)[torch.as_tensor(indices, device="cpu")])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            self.reorder_cache(self._batch_rows(self.state).repeat_interleave(repeats))

    @staticmethod
    def _batch_rows(state: PackedState) -> Any:
        return torch.arange(len(state.pages), device="cpu")

    def offload(self) -> None:
        """The pages stay on their device: every step needs them, and they are small."""

    def prefetch(self) -> None:
        """Nothing was offloaded."""
