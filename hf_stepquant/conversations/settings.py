"""All but the weights that decides a model's function."""

import collections
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..model.binding import MARKER
from ..model.calling import unwrapped
from ..model.checksum import checksums
from ..model.families import text_config

# Everything counts that is not named here, so a setting that we have never heard of counts too.
_IDLE = {
    *(MARKER, "transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "initializer_range"),
    *("use_cache", "return_dict", "output_hidden_states", "output_attentions", "output_router_logits"),
    *("id2label", "label2id", "problem_type", "router_aux_loss_coef", "router_z_loss_coef"),
    *("attention_dropout", "hidden_dropout", "max_seq_len_cached"),
    # A layer that computes with one of these has it as an attribute, which counts.
    *("bos_token_id", "eos_token_id", "pad_token_id", "padding_idx"),
    # The layers' types show in the weights, and their names vary by version.
    *("layer_types", "layers_block_type"),
}
_IDLE_ATTRIBUTES = _IDLE - {"eos_token_id"}


def _of_config(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.to_dict().items():
        if name not in config.sub_configs and name[0] != "_" and name not in _IDLE:
            yield prefix + name, value


def _summary(values: list[Any]) -> Any:
    """The value if the modules agree on it, or else a hash."""
    if values.count(values[0]) == len(values):
        return values[0]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _of_modules(model: Any) -> dict[str, Any]:
    """Layers copy numbers from the config or make buffers of them, and a program may change those afterwards."""
    found, buffers = collections.defaultdict(list), []
    for module in model.modules():
        kind, own = type(module).__name__, vars(module)
        for name, value in own.items():
            if type(value) in (int, float) and name[0] != "_" and name not in _IDLE_ATTRIBUTES:
                found[f"{kind}.{name}"].append(value)
        if "_disable_adapters" in own:
            found["each layer's adapters"].append(_adapter_of(module))
        for name in sorted(module._non_persistent_buffers_set):
            grows = name.endswith("inv_freq") and any(x in str(own.get("rope_type")) for x in ("dynamic", "longrope"))
            if (buffer := getattr(module, name, None)) is not None and not buffer.is_meta and not grows:
                # Machines differ in the last bits of what they compute, and `model.to` rounds buffers.
                buffers.append((f"{kind}.{name}", buffer.to(torch.bfloat16) if buffer.is_floating_point() else buffer))
    for (name, _), checksum in zip(buffers, checksums(buffer for _, buffer in buffers), strict=True):
        found[name].append(checksum)
    return {name: _summary(values) for name, values in found.items()}


def _adapter_of(layer: Any) -> str:
    """The settings of one of PEFT's layers, which change the function and no weight."""
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return repr(tuple(getattr(layer, name, None) for name in names))


def settings_of(model: Any) -> dict[str, Any]:
    """As JSON gives them back. Those of the text model have their own names."""
    inner = unwrapped(model)
    config, text = inner.config, text_config(inner.config)
    settings = {"is_causal": True, **dict(_of_config(text))}  # transformers obeys `is_causal` if a config gains it.
    if config is not text:
        settings.update(_of_config(config, "config."))
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None and part is not text:
            settings.update(_of_config(part, f"{name}."))
    settings["sliding layers"] = [index for index, kind in enumerate(text.layer_types) if "sliding" in kind]
    settings["adapters"] = sorted({_adapter_of(module) for module in inner.modules() if hasattr(module, "base_layer")})
    settings |= {"dtype": str(inner.dtype), **_of_modules(inner)}
    return json.loads(json.dumps(settings, default=str))


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Only settings that both have count, since versions of transformers add their own."""
    return [
        f"{name} was {value!r} and is now {new[name]!r}"
        for name, value in old.items()
        if name in new and value != new[name] and repr(value) != repr(new[name])  # NaN is unequal to itself.
    ]
