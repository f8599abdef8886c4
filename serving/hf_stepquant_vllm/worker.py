"""Making a worker build packed layers. A later engine in the same process may ask for stock ones again."""

import functools
import importlib
from typing import Any

import torch
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba import abstract
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1.attention.backends import gdn_attn

from . import option_of
from .layer import PackedMixin
from .model import PackedModel
from .startup import load

_LAYERS = {
    "gdn": (".qwen", "PackedQwenLayer"),
    "kda": (".kimi", "PackedKimiLayer"),
    "mamba2": (".mamba2", "PackedMamba2Layer"),
}


def prepare(config: Any) -> None:
    for name in [name for name, layer in op_registry_oot.items() if issubclass(layer, PackedMixin)]:
        del op_registry_oot[name]
    if option_of(config) is None:
        return
    (plan, frame), backend = load(config), "cpu" if current_platform.is_cpu() else "triton"
    PackedMixin.next_model = PackedModel(plan, frame, backend, config.scheduler_config.max_num_seqs)
    module, name = _LAYERS[plan.shape.geometry.gate]
    layer = getattr(importlib.import_module(module, __package__), name)
    PluggableLayer.register_oot(name=layer.__bases__[1].__name__)(layer)
    model = config.model_config
    _adapt_model(ModelRegistry.resolve_model_cls(model.architecture, model_config=model)[0])
    _take_no_pages_for_drafts()


def _check_all_are_packed(config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    recurrent = {name: layer for name, layer in layers.items() if isinstance(layer, abstract.MambaBase)}
    if dense := [name for name, layer in recurrent.items() if not isinstance(layer, PackedMixin)]:
        raise ValueError(f"STEPQuant cannot serve {config.model_config.architecture}: {dense[0]} would stay dense.")


@functools.cache
def _adapt_model(model: Any) -> None:
    """vLLM asks the model's class, and not its layers, how large a state is and how to copy one."""
    if not hasattr(model, "get_mamba_state_shape_from_config") or hasattr(model, "get_mamba_specs_from_config"):
        raise ValueError(f"STEPQuant cannot serve {model.__name__}, which keeps its state in a way of its own.")
    shapes, dtypes = model.get_mamba_state_shape_from_config, model.get_mamba_state_dtype_from_config
    copiers = model.get_mamba_state_copy_funcs

    def state_shapes(config: Any) -> Any:
        if option_of(config) is None:
            return shapes(config)
        _check_all_are_packed(config)  # They have all been built by now.
        return shapes(config)[0], PackedMixin.next_model.frame.shape

    def state_dtypes(config: Any) -> Any:
        return dtypes(config) if option_of(config) is None else (dtypes(config)[0], torch.uint8)

    def state_copiers(self: Any, kinds: Any) -> Any:
        if any(isinstance(layer, PackedMixin) and layer.packed.frame.drafts for layer in self.modules()):
            return dict.fromkeys(kinds, (get_conv_copy_spec, get_conv_copy_spec))  # See `Frame`.
        return copiers(kinds)

    model.get_mamba_state_shape_from_config = staticmethod(state_shapes)
    model.get_mamba_state_dtype_from_config = staticmethod(state_dtypes)
    model.get_mamba_state_copy_funcs = state_copiers


@functools.cache
def _take_no_pages_for_drafts() -> None:
    """From vLLM 0.35, a function says how many pages drafts take. Make it say none."""
    if (stock := getattr(abstract, "get_mamba_num_speculative_blocks", None)) is not None:
        for module in (abstract, gdn_attn):
            module.get_mamba_num_speculative_blocks = lambda config: stock(config) if option_of(config) is None else 0
