"""Saving a whole cache, and loading it for the same model and plan."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..layers.hybrid import attention_layers
from ..model.calling import layer_devices, unwrapped
from ..plan import QuantPlan
from ..plan.tensor_file import Mismatch, TensorFile
from .tensors import check_keepable, export_layer, holders, import_layer, under

CONVERSATION_FILE = TensorFile("conversation", version=1, max_nbytes=2**36, remedy="read the conversation's text again")
MAX_TOKENS = 2**24
_SAMPLED_VALUES = 4096
_UNKNOWN = 0


def _fingerprint(model: Any) -> Tensor:
    """A hash of some values of each weight that a cache depends on. An offloaded weight is unknown."""

    def hashed(weight: Tensor) -> int:
        if weight.is_meta:
            return _UNKNOWN
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED_VALUES | 1].float().cpu()
        return int.from_bytes(hashlib.sha256(sample.numpy().tobytes()).digest()[:3], "little") + 1

    return torch.tensor([hashed(weight) for weight in unwrapped(model).get_decoder().parameters()], dtype=torch.int32)


def save_conversation(cache: Any, folder: str | os.PathLike[str], model: Any) -> Path:
    for index, layer in holders(cache):
        check_keepable(layer, index)
    tensors = {"fingerprint": _fingerprint(model)}
    if hasattr(cache, "position_ids"):  # In transformers 5.17, qwen4_exp keeps these on the cache itself.
        tensors["position_ids"] = cache.position_ids.to("cpu", copy=True, memory_format=torch.contiguous_format)
    for index, layer in holders(cache):
        for name, tensor in export_layer(layer).items():
            tensors[f"layers.{index}.{name}"] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    metadata = {"plan": cache.plan.digest, "attention": json.dumps(cache.attention), "tokens": str(count_tokens(cache))}
    return CONVERSATION_FILE.write(folder, tensors, metadata)


def count_tokens(cache: Any) -> int:
    layer = next(iter(attention_layers(cache.layers).values()), cache.layers[cache.plan.shape.layers[0]])
    # In transformers 5.17 a model with no attention does not count its tokens, and nothing depends on their number.
    return int(layer.get_seq_length()) if hasattr(layer, "get_seq_length") else 1


def load_conversation(
    source: str | os.PathLike[str], model: Any, plan: QuantPlan, new_cache: Callable[..., Any]
) -> Any:
    path = CONVERSATION_FILE.find(source, local_files_only=True)
    tensors, metadata = CONVERSATION_FILE.read_whole(path)
    with CONVERSATION_FILE.refusing_damage(path):
        if metadata["plan"] != plan.digest:
            raise Mismatch(f"The conversation in {path} was saved under another plan. Pass that one as plan=.")
        saved, own = tensors["fingerprint"], _fingerprint(model)
        if saved.shape != own.shape or ((saved != own) & (saved != _UNKNOWN) & (own != _UNKNOWN)).any():
            raise Mismatch(
                f"The conversation in {path} was saved by a model with other weights. Load it with that model."
            )
        if not 0 < (tokens := int(metadata["tokens"])) <= MAX_TOKENS:
            raise ValueError(f"a conversation has 1 to {MAX_TOKENS:,} tokens, not {tokens}")
        if not isinstance(attention := json.loads(metadata["attention"]), dict | None):
            raise ValueError("attention must be a dictionary")
    cache, devices = new_cache(attention=attention), layer_devices(model)
    with CONVERSATION_FILE.refusing_damage(path):
        for index, layer in holders(cache):
            import_layer(layer, under(f"layers.{index}.", tensors), devices[index], model.dtype, tokens)
        if len(batches := {len(state.pages) for state in cache._states.values()}) > 1:
            raise ValueError("its layers have batches of different sizes")
        if (positions := tensors.get("position_ids")) is not None:
            if positions.shape != (3, *batches, tokens):
                raise ValueError(f"position_ids must be of shape {(3, *batches, tokens)}")
            cache.position_ids = positions.to(devices[0], torch.long)
    return cache
