"""Watching the recurrent layers of a model while it reads a prompt."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_stepquant_kernels import Geometry, Token, normalize

from ...layers.intercept import listening
from ...model.calling import evaluating, input_device
from ...model.rules import Call
from ...model.sharding import gather_heads, head_share
from ...plan import StateShape
from .scan import scan

CHUNK = 64


class Trace(NamedTuple):
    """What one layer saw of one sequence of T tokens, on the layer's device.

    Attributes:
        layer: The layer's position among the recurrent layers.
        query, key: `[T, Hk, K]`, as the layer passed them.
        log_decay: `[T, Hv, 1 or K]`.
        beta: `[T, Hv, 1]`.
        size: `[T, Hv, 1]`, the size that an error in the output is relative to.
        states: The unquantised `[1, Hv, K, V]` state after each stop.
        geometry: Says what the rule does with these.
        normalized: Whether the recurrence brought the query and the key to unit length.
        rounded: Which of `states` are among the few that the readout method rounds.
    """

    layer: int
    query: Tensor
    key: Tensor
    log_decay: Tensor
    beta: Tensor
    size: Tensor
    states: list[Tensor]
    geometry: Geometry
    normalized: bool = True
    rounded: Sequence[int] = ()

    @property
    def erased(self) -> Tensor:
        """The share of what the state holds for a unit key that each update takes away."""
        return self.beta.float() * self.geometry.traits.erases

    def as_used(self, x: Tensor) -> Tensor:
        """Queries or keys in FP32, as the recurrence used them."""
        return normalize(x) if self.normalized else x.float()


def _in_pieces(call: Call, stops: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """The output and the states at `stops`, by transformers' own function."""
    outputs, states, state = [], [], None
    for start, end in pairwise(sorted({0, *stops, call.token.value.shape[1]})):
        output, state = call.run_stock(Token(*(x[:, start:end] for x in call.token)), state)
        outputs.append(output)
        if end in stops:
            states.append(state.float())
    return torch.cat(outputs, dim=1), states


def trace_layers(
    model: Any, shape: StateShape, token_ids: Tensor, stops: Sequence[int], visit: Callable[[Trace], None]
) -> None:
    """Run one prefill over `[T]` token ids, and call `visit` for each layer. `stops` are counts of tokens."""
    visited = 0

    def listen(call: Call) -> tuple[Tensor, None]:
        nonlocal visited
        if shape.geometry.row_gate:
            output, states = _in_pieces(call, stops)
        else:
            chunk = next(size for size in range(CHUNK, 0, -1) if not any(stop % size for stop in stops))
            output, states = scan(call.token, call.unit_keys, shape.geometry, chunk, stops)
        (query, key, value, log_decay, beta), size = call.token, call.size_of(output)
        if head_share(value.shape[2], shape.geometry.value_heads)[1] > 1:
            tensors = query, key, log_decay, beta, size
            query, key, log_decay, beta, size = (gather_heads(x, 2, model) for x in tensors)
            states = [gather_heads(state, 1, model) for state in states]
        repeats = key.shape[2] // shape.geometry.key_heads  # Some versions of transformers repeat q and k first.
        query, key = query[0, :, ::repeats], key[0, :, ::repeats]
        log_decay = log_decay[0].reshape(*log_decay.shape[1:3], -1)
        visit(
            Trace(visited, query, key, log_decay, beta[0, ..., None], size[0], states, shape.geometry, call.unit_keys)
        )
        visited += 1
        return output, None

    with evaluating(model), listening(shape, listen):
        model.base_model(input_ids=token_ids[None].to(input_device(model)), use_cache=False)
    if visited != len(shape.layers):
        raise RuntimeError(
            f"Only {visited} of the model's {len(shape.layers)} recurrent layers called transformers' own recurrence. "
            "Load the model without remote code, and without a kernel that replaces whole layers."
        )
