"""Taking a packed state through the tokens of one call: a step, a prompt, drafts, or a prompt and then drafts."""

import torch
from torch import Tensor

from hf_stepquant_kernels import Token

from ..model.rules import Call, reoriented
from .packed import PackedLayer
from .padding import without_padding
from .state import PackedState


def needs_gradients(token: Token) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in token)


def start_packed(layer: PackedLayer, call: Call) -> tuple[Tensor, PackedState]:
    """Give the layer a zero state, and take that through its first prompt."""
    value = call.token.value
    state = layer.state_for(value.shape[0], value.shape[2], value.device).zero_()
    return run_packed(call._replace(state=state), is_first=True)


def run_packed(call: Call, is_first: bool = False) -> tuple[Tensor, PackedState]:
    token, state, length = without_padding(call).token, call.state, call.token.query.shape[1]
    if needs_gradients(token):
        raise RuntimeError(
            "Gradients cannot flow through a packed state. Call the model under torch.no_grad(), or train with "
            "transformers' own cache."
        )
    if call.is_flattened:
        raise ValueError("A packed state holds one request in each batch row. Pad the batch instead of flattening it.")
    if length == 0:
        return token.value, state
    if length == 1 and state.keep is None and not is_first:
        return state.decode(token, call.unit_keys), state

    prompt_length = max(length - (state.keep or 0), 0)
    if prompt_length == 1 and not is_first:  # One token is a decode step, so it can be rolled back like a draft.
        prompt_length = 0
    prompt, drafts = Token(*[x[:, :prompt_length] for x in token]), Token(*[x[:, prompt_length:] for x in token])
    outputs = [_run_prompt(call, prompt, is_first)] if prompt_length else []
    if prompt_length < length:
        outputs.append(state.verify(drafts, call.unit_keys))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), state


def _run_prompt(call: Call, prompt: Token, is_first: bool) -> Tensor:
    """A prompt runs in FP32, and only the state that it ends with is rounded."""
    if call.state.backend == "cpu":
        return call.state.prefill(prompt, call.unit_keys)
    geometry = call.state.layout.spec.geometry
    output, dense = call.run_stock(prompt, None if is_first else reoriented(call.state.dense(), geometry))
    call.state.store(reoriented(dense, geometry))
    return output
