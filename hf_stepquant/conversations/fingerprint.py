"""What decides a model's function, so that a saved state is never read by another."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.binding import MARKER
from ..model.calling import unwrapped
from ..model.families import text_config

_SAMPLED_VALUES = 4096
_UNKNOWN = 0
# Config fields that leave the function alone. The layers' types show in the weights, and their names vary by version.
_IDLE = (MARKER, "transformers_version", "architectures", "dtype", "use_cache", "return_dict", "initializer_range")
_IDLE_PARTS = ("token_id", "output_", "dropout", "label", "layer_types", "block_type", "_coef", "auto_map")


def _hashed(weight: Tensor) -> int:
    if weight.is_meta:
        return _UNKNOWN
    sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED_VALUES | 1].float().cpu()
    return int.from_bytes(hashlib.sha256(sample.numpy().tobytes()).digest()[:3], "little") + 1


def _adapters(model: Any) -> list[Any]:
    """The distinct settings of PEFT's layers, which change the function and no weight."""
    layers = (module for module in model.modules() if hasattr(module, "base_layer"))
    found = ((x.active_adapters, x.disable_adapters, x.merged_adapters, getattr(x, "scaling", None)) for x in layers)
    return sorted({repr(each) for each in found})


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Only settings that both have count, since versions of transformers add their own."""
    return [
        f"{name} was {value!r} and is now {new[name]!r}"
        for name, value in old.items()
        if json.dumps(new.get(name, value), sort_keys=True) != json.dumps(value, sort_keys=True)
    ]


class Fingerprint(NamedTuple):
    """`weights` has a hash of some values of each weight of the decoder, or 0 for an offloaded one."""

    weights: Tensor
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Fingerprint":
        model = unwrapped(model)
        settings = {
            name: value
            for name, value in text_config(model.config).to_dict().items()
            if name[0] != "_" and name not in _IDLE and not any(part in name for part in _IDLE_PARTS)
        }
        settings |= {"dtype": str(model.dtype), "adapters": _adapters(model)}
        weights = torch.tensor(list(map(_hashed, model.get_decoder().parameters())), dtype=torch.int32)
        return cls(weights, json.loads(json.dumps(settings, default=str)))

    def difference_from(self, model: Any) -> str | None:
        own = self.of(model)
        changed = changed_settings(self.settings, own.settings)
        if self.weights.shape != own.weights.shape:
            changed.append(f"it had other weights: {self.weights.numel()} tensors, and now {len(own.weights)}")
        elif (other := (self.weights != own.weights) & (self.weights != _UNKNOWN) & (own.weights != _UNKNOWN)).any():
            names = [name for name, _ in unwrapped(model).get_decoder().named_parameters()]
            changed.append(f"it had other weights, such as {names[int(other.nonzero()[0])]}")
        elif len(changed) == 1 and changed[0].startswith("dtype"):  # The same values in a wider type.
            return None
        return "; ".join(changed) or None
