"""The transformers cache that holds packed states, and the choice of its plan."""

import copy
import functools
import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from .conversations import batching
from .conversations.file import load_conversation, save_conversation
from .layers.attention import (
    attention_options,
    can_reorder,
    check_groups,
    is_quantised,
    quantise_attention,
    quantised_layer,
    within_tokens,
)
from .layers.hybrid import attention_layers, packed_layers, packed_like, replace_attention
from .layers.intercept import expect, intercept
from .layers.recording import count_rows, count_tokens
from .layers.state import PackedState, Workspace
from .model.binding import check_fits, get_plan, marked_plan
from .model.calling import unwrapped
from .model.families import state_shape, text_config
from .model.history import History
from .model.likeness import warn_of_other_weights
from .plan import QuantPlan
from .plan.budget import uncalibrated_plan

logger = logging.getLogger("hf_stepquant")

_told_uncalibrated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class StepQuantRecurrentCache(Cache):
    """A cache whose recurrent layers keep their recurrent state bit-packed. All else in it is transformers' own.

    Args:
        config: The model's config.
        plan: A plan, or a folder or Hub id that holds one. By default, the plan attached to the model that owns
            `config`. A model with no plan gets 8-bit codes.
        backend: "auto", "triton", "cpu" or "reference".
        max_cache_len: Makes the attention layers static at this length, for `torch.compile`.
        offloading: Keeps the attention layers on the CPU between uses, as the stock cache does.
        side_stream: Rounds each layer's state on a second CUDA stream while later layers compute. Experimental.
        attention: Quantises the attention layers too, with transformers' own layers: a "backend" ("hqq", "quanto" or
            "fp8") and its options, such as "nbits".
    """

    def __init__(
        self,
        config: Any,
        plan: QuantPlan | str | os.PathLike[str] | None = None,
        *,
        backend: str = "auto",
        max_cache_len: int | None = None,
        offloading: bool = False,
        side_stream: bool = False,
        attention: Mapping[str, Any] | None = None,
    ) -> None:
        if side_stream and max_cache_len is not None:
            raise ValueError("side_stream cannot be part of a compiled step. Leave out either it or max_cache_len.")
        if attention is not None and (offloading or max_cache_len is not None):
            raise ValueError(f"Quantised attention cannot serve {'offloading' if offloading else 'max_cache_len'}.")
        self.attention = None if attention is None else attention_options(attention)
        workspace = Workspace(backend, side_stream)
        self.plan = resolve_plan(config, plan)
        intercept(self.plan.shape.model_type)
        stock = DynamicCache(config=config) if max_cache_len is None else StaticCache(config, max_cache_len)
        layers: list[Any] = stock.layers[: text_config(config).num_hidden_layers]
        for index in self.plan.shape.layers:
            layers[index] = packed_like(layers[index], self.plan, index, workspace)
        if self.attention is not None:
            quantise_attention(layers, self.attention)
        self.history = History()
        self._empty_layers = copy.deepcopy(layers)
        super().__init__(layers=layers, offloading=offloading, offload_only_non_sliding=max_cache_len is not None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        intercept(self.plan.shape.model_type)

    def _empty_copy(self, regrouped: bool = False) -> "StepQuantRecurrentCache":
        """`regrouped` is for joining and splitting, which round quantised attention again."""
        empty = copy.copy(self)
        if regrouped and self.attention != within_tokens(self.attention):
            empty.attention, empty._empty_layers = within_tokens(self.attention), copy.deepcopy(self._empty_layers)
            for index in attention_layers(empty._empty_layers):
                replace_attention(empty._empty_layers, index, quantised_layer(empty.attention))
        empty.layers, empty.history = copy.deepcopy(empty._empty_layers), History()
        return empty

    def save_pretrained(self, folder: str | os.PathLike[str], model: Any) -> Path:
        """Write the whole cache to `stepquant/conversation.safetensors` under `folder`, and return that path."""
        check_fits(self.plan, unwrapped(model).config)
        return save_conversation(self, folder, model)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        model: Any,
        plan: QuantPlan | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "StepQuantRecurrentCache":
        """Load a saved cache onto the model's devices. The weights and the plan must be those that it was saved with.

        `options` are the constructor's, but for `attention`, which the file has.
        """
        config, plan = unwrapped(model).config, plan_for(model, plan)
        return load_conversation(folder, model, plan, functools.partial(cls, config, plan, **options))

    @staticmethod
    def concatenate(caches: Sequence["StepQuantRecurrentCache"]) -> tuple["StepQuantRecurrentCache", Tensor]:
        """A new cache with a row for each of these single conversations, padded on the left, and its attention mask."""
        return batching.concatenate(list(caches))

    def split(self, attention_mask: Tensor | None = None) -> list["StepQuantRecurrentCache"]:
        """A new cache for each row, without its padding. A mask is needed only for a file that has no tokens."""
        return batching.split(self, attention_mask)

    def to(self, device: torch.device | str) -> "StepQuantRecurrentCache":
        """Move every layer, and return this cache."""
        device = torch.empty(0, device=device).device
        for layer in packed_layers(self.layers).values():
            layer.move_state(device)
        for part in {*self.layers, *attention_layers(self.layers).values()}:
            vars(part).update(batching.moved(vars(part), device))
        self.history.offsets = batching.moved(self.history.offsets, device)
        if "position_ids" in vars(self):  # See `save_conversation`.
            vars(self)["position_ids"] = vars(self)["position_ids"].to(device)
        return self

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        check_groups(self.layers[layer_idx], key_states, value_states)
        self._note_use()
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def has_previous_state(self, layer_idx: int | None = None, *args: Any, **kwargs: Any) -> bool:
        if layer_idx is not None:  # A recurrent layer asks this before it changes anything.
            self._note_use()
        return super().has_previous_state(layer_idx, *args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._note_use()
        return super().update_conv_state(*args, **kwargs)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self._note_use()
        return super().update_recurrent_state(*args, **kwargs)

    def _note_use(self) -> None:
        if not torch.compiler.is_compiling():
            self.history.is_touched = True

    def _refuse_with_quantised_attention(self, use: str) -> None:
        if self.attention is not None:
            raise ValueError(f"Quantised attention cannot serve {use}. Leave out attention.")

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_with_quantised_attention("assisted or prompt-lookup decoding, which roll tokens back")
        super().activate_past_recording(*args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        self._refuse_with_quantised_attention("crop")
        seen = count_tokens(self)
        super().crop(tokens_to_remove)
        self.history.crop(seen - abs(int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: Any) -> None:
        if not all(map(can_reorder, filter(is_quantised, attention_layers(self.layers).values()))):
            self._refuse_with_quantised_attention("beam search, or selecting rows, in this version of transformers")
        super().reorder_cache(beam_idx)
        self.history.select(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        """By reordering, since a quantised layer would select among its newest tokens only."""
        if count_rows(self):
            self.reorder_cache(torch.arange(count_rows(self), device="cpu")[torch.as_tensor(indices, device="cpu")])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(count_rows(self), device="cpu").repeat_interleave(repeats))

    def reset(self) -> None:
        super().reset()
        self.history = History()
        for index, empty in attention_layers(self._empty_layers).items():
            if not empty.is_compileable:  # transformers 5.17 would keep their tokens, as zeros or as codes.
                replace_attention(self.layers, index, copy.deepcopy(empty))

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """Return 0 for a packed layer, so that transformers passes all draft tokens in one call."""
        if layer_idx is None or layer_idx not in self.plan.shape.layers:
            return super().get_recurrent_states_to_keep(layer_idx)
        expect(self.layers[layer_idx])
        return 0

    @property
    def _states(self) -> dict[int, PackedState]:
        return {index: layer.state for index, layer in packed_layers(self.layers).items() if layer.state is not None}

    @property
    def state_nbytes(self) -> int:
        """Every byte of the pages, over all layers and requests. 0 before the first forward pass."""
        return sum(state.pages.nbytes for state in self._states.values())

    @property
    def backend(self) -> str | None:
        """The backend in use, or several joined by "+". `None` before the first forward pass."""
        return "+".join(sorted({state.backend for state in self._states.values()})) or None

    def dense_state(self, layer_idx: int) -> Tensor:
        """A layer's state in FP32, shaped as in the stock cache, pending updates included."""
        if layer_idx not in self.plan.shape.layers:
            raise ValueError(f"Layer {layer_idx} is not one of the recurrent layers, {list(self.plan.shape.layers)}.")
        if layer_idx not in self._states:
            raise ValueError("The cache is empty. Run the model with it first.")
        return self._states[layer_idx].dense()


def plan_for(model: Any, plan: QuantPlan | str | os.PathLike[str] | None) -> QuantPlan:
    """The plan that `generate` would use."""
    plan = resolve_plan(unwrapped(model).config, get_plan(model) if plan is None else plan)
    warn_of_other_weights(plan, unwrapped(model))
    return plan


def resolve_plan(config: Any, plan: QuantPlan | str | os.PathLike[str] | None) -> QuantPlan:
    shape = state_shape(config)
    if isinstance(plan, str | os.PathLike):
        plan = QuantPlan.from_pretrained(plan)
    elif plan is None:
        plan = marked_plan(config)
    elif not isinstance(plan, QuantPlan):
        raise TypeError(f"plan must be a QuantPlan, a folder or a Hub id, not {plan!r}.")
    if plan is not None:
        check_fits(plan, config)
        return plan

    plan = uncalibrated_plan(shape)
    if id(config) not in _told_uncalibrated:
        _told_uncalibrated[id(config)] = config
        logger.warning(
            "This model has no STEPQuant plan, so its state uses 8-bit codes (%.1f bits a value). For a smaller state, "
            "run hf_stepquant.attach(model, hf_stepquant.calibrate(model)).",
            plan.bits_per_value,
        )
    return plan
