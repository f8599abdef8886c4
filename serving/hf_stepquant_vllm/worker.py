"""Making a worker build packed layers. A later engine in the same process may ask for stock ones again."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec

from . import option_of, startup
from .layers.mixin import PackedMixin
from .model import PackedModel

_LAYERS = {
    "gdn": (".layers.qwen", "PackedQwenLayer"),
    "kda": (".layers.kimi", "PackedKimiLayer"),
    "mamba2": (".layers.mamba2", "PackedMamba2Layer"),
}


def prepare(config: Any) -> None:
    for name in [name for name, layer in op_registry_oot.items() if issubclass(layer, PackedMixin)]:
        del op_registry_oot[name]
    if option_of(config) is None:
        return
    plan, frame = startup.load(config)
    PackedMixin.next_model = PackedModel(config, plan, frame, startup.backend())
    module, name = _LAYERS[plan.shape.geometry.rule]
    layer = getattr(importlib.import_module(module, __package__), name)
    PluggableLayer.register_oot(name=layer.__bases__[1].__name__)(layer)


def _check_all_are_packed(config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    recurrent = {name: layer for name, layer in layers.items() if isinstance(layer, MambaBase)}
    if dense := [name for name, layer in recurrent.items() if not isinstance(layer, PackedMixin)]:
        raise ValueError(f"STEPQuant cannot serve {config.model_config.architecture}: {dense[0]} would stay dense.")


# vLLM asks the model's class, and not its layers, how large a state is and how to copy one.


def state_shapes(stock: Callable[..., Any], config: Any) -> Any:
    if option_of(config) is None:
        return stock(config)
    _check_all_are_packed(config)  # They have all been built by now.
    return stock(config)[0], PackedMixin.next_model.frame.shape


def state_dtypes(stock: Callable[..., Any], config: Any) -> Any:
    return stock(config) if option_of(config) is None else (stock(config)[0], torch.uint8)


def state_copiers(stock: Callable[..., Any], model: Any, kinds: Any) -> Any:
    copiers = stock(kinds)
    if (layer := next((x for x in model.modules() if isinstance(x, PackedMixin)), None)) is None:
        return copiers
    # `Frame` says why one with drafts is copied as a convolution state is.
    return {kind: (x[0], get_conv_copy_spec if layer.packed.frame.drafts else x[1]) for kind, x in copiers.items()}


def pages_for_drafts(stock: Callable[..., int], config: Any) -> int:
    """A frame has room for its own drafts."""
    return stock(config) if option_of(config) is None else 0
