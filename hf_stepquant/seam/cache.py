"""The cache."""

import logging
import os
import weakref
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from ..budget import uncalibrated_plan
from ..plan import QuantPlan
from ..state import PackedState, Workspace
from .advancing import expect
from .binding import check_fits, get_plan, marked_plan
from .families import state_shape
from .layer import PackedLayer
from .recurrence import intercept

logger = logging.getLogger("hf_stepquant")

_told_uncalibrated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class StepQuantRecurrentCache(Cache):
    """A cache whose delta-rule layers keep their recurrent state bit-packed. All else in it is transformers' own.

    Args:
        config: The model's config.
        plan: A plan, or a folder or Hub id that holds one. By default, the plan attached to the model that owns
            `config`. A model with no plan gets 8-bit codes.
        backend: "auto", "triton", "cpu" or "reference".
        max_cache_len: Makes the attention layers static at this length, for `torch.compile`.
        offloading: Keeps the attention layers on the CPU between uses, as the stock cache does.
        side_stream: Rounds each layer's state on a second CUDA stream while later layers compute. Experimental.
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
    ) -> None:
        if side_stream and max_cache_len is not None:
            raise ValueError("side_stream cannot be part of a compiled step. Leave out either it or max_cache_len.")
        workspace = Workspace(backend, side_stream)
        self.plan = resolve_plan(config, plan)
        intercept(self.plan.shape.model_type)
        stock = DynamicCache(config=config) if max_cache_len is None else StaticCache(config, max_cache_len)
        layers: list[Any] = list(stock.layers)
        for index in self.plan.shape.layers:
            layers[index] = PackedLayer(self.plan, index, workspace, layers[index].number_of_states)
        super().__init__(layers=layers, offloading=offloading, offload_only_non_sliding=max_cache_len is not None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        intercept(self.plan.shape.model_type)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A layer that asks would go on to feed its drafts one at a time. A packed state takes them all at once."""
        if layer_idx is None or layer_idx not in self.plan.shape.layers:
            return super().get_recurrent_states_to_keep(layer_idx)
        expect(self.layers[layer_idx])
        return 0

    @property
    def _states(self) -> dict[int, PackedState]:
        layers = (layer for layer in self.layers if isinstance(layer, PackedLayer))
        return {layer.layer_idx: layer.state for layer in layers if layer.state is not None}

    @property
    def state_nbytes(self) -> int:
        """Every byte of the pages, over all layers and requests. 0 before the first forward pass."""
        return sum(state.pages.nbytes for state in self._states.values())

    @property
    def backend(self) -> str | None:
        """The backend in use, or several joined by "+". `None` before the first forward pass."""
        return "+".join(sorted({state.backend for state in self._states.values()})) or None

    def dense_state(self, layer_idx: int) -> Tensor:
        """A layer's state as FP32 `[B, H, K, V]`, pending updates included."""
        if layer_idx not in self.plan.shape.layers:
            raise ValueError(f"Layer {layer_idx} is not one of the delta-rule layers, {list(self.plan.shape.layers)}.")
        if layer_idx not in self._states:
            raise ValueError("The cache is empty. Run the model with it first.")
        return self._states[layer_idx].dense()


def plan_for(model: Any, plan: QuantPlan | str | os.PathLike[str] | None) -> QuantPlan:
    """The plan that `generate` would use."""
    return resolve_plan(model.config, get_plan(model) if plan is None else plan)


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
            "run hf_stepquant.attach(model, hf_stepquant.calibrate(model, bits=6)).",
            plan.bits_per_value,
        )
    return plan
