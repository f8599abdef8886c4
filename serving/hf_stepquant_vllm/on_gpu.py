"""The functions of `on_cpu`, for a GPU. Nothing here waits for the device, so a graph can capture it all."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

from .batch import Group
from .frame_kernels import keep, settle

__all__ = ["convolve", "keep", "settle"]


def convolve(inputs: Tensor, weight: Tensor, states: Tensor, group: Group, metadata: Any) -> Tensor:
    slots, starts = group.requests.slots, group.requests.starts
    if group.prompts is not None:
        requests = {"cache_indices": slots, "query_start_loc": starts, "has_initial_state": metadata.has_initial_state}
        return causal_conv1d_fn(inputs.T, weight, None, states.mT, activation="silu", metadata=metadata, **requests).T
    drafts: dict[str, Any] = {}
    if group.accepted is not None:
        longest = states.shape[1] - weight.shape[1] + 2
        drafts = {"num_accepted_tokens": group.accepted, "query_start_loc": starts, "max_query_len": longest}
    outputs = torch.empty(inputs.shape, dtype=inputs.dtype, device=inputs.device)
    return causal_conv1d_update(inputs, states.mT, weight, None, "silu", slots, out=outputs, **drafts)
