"""A cache as items of a shelf: its state, and blocks of attention's keys that all the states along a path share."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..conversations.tensors import export_layer, holders, import_layer, keys_and_values, under
from ..layers.hybrid import attention_layers, packed_layers
from ..model.calling import layer_devices
from ..model.history import History
from .shelf import Shelf

BLOCK = 32


def _serialised(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})


class PromptPrefixes:
    """The prefixes of one row of tokens. `root` is a digest of all else that a state depends on, and `suffix` ends
    the names of its namespace's entries."""

    def __init__(self, shelf: Shelf, root: bytes, suffix: bytes, tokens: list[int]) -> None:
        self._shelf, self.tokens, self._digests, digest = shelf, tokens, [b""], hashlib.sha256(root + suffix)
        for token in tokens:
            digest.update(token.to_bytes(8, "little", signed=True))
            self._digests.append(digest.digest() + suffix)

    def _blocks(self, length: int) -> list[bytes]:
        return [b"b" + self._digests[end] for end in range(BLOCK, length + 1, BLOCK)]

    def shared_length(self) -> int:
        """How far earlier prompts went the same way, in whole blocks."""
        present = self._shelf.present(blocks := self._blocks(len(self.tokens)))
        return BLOCK * next((index for index, name in enumerate(blocks) if name not in present), len(blocks))

    def resume(self, cache: Any, model: Any, longest: int) -> int:
        """Fill an empty cache with the longest prefix there is, of up to `longest` tokens. Returns its length."""
        longest = min(longest, self.shared_length() + BLOCK - 1)
        present = self._shelf.present(names := [b"s" + digest for digest in self._digests[: longest + 1]])
        for length in (length for length in range(longest, 0, -1) if names[length] in present):
            if (found := self._shelf.get([*self._blocks(length), names[length]])) is not None:
                self._fill(cache, model, length, list(map(safetensors.torch.load, found)))
                return length
        return 0

    def _fill(self, cache: Any, model: Any, length: int, parts: list[dict[str, Tensor]]) -> None:
        tensors, devices = parts[-1], layer_devices(model)
        tensors |= {name: torch.cat([part[name] for part in parts], dim=2) for name in parts[0] if len(parts) > 1}
        for index, layer in holders(cache):
            import_layer(layer, under(f"layers.{index}.", tensors), devices[index], model.dtype, length)
        offsets = tensors["offsets"].to(devices[0]) if "offsets" in tensors else None
        cache.history = History(torch.tensor([self.tokens[:length]]), offsets)

    def keep(self, cache: Any, length: int) -> None:
        """Store a cache of one row, which has read this path's first `length` tokens."""
        dense = {
            f"layers.{index}.{side}": tensor
            for index, layer in attention_layers(cache.layers).items()
            for side, tensor in zip(("keys", "values"), keys_and_values(layer), strict=True)
        }

        def block(start: int) -> bytes:
            return _serialised({name: tensor[:, :, start : start + BLOCK] for name, tensor in dense.items()})

        def state() -> bytes:
            tensors = {name: tensor[:, :, length - length % BLOCK :] for name, tensor in dense.items()}
            for index, layer in packed_layers(cache.layers).items():
                tensors |= {f"layers.{index}.{name}": tensor for name, tensor in export_layer(layer).items()}
            offsets = cache.history.offsets
            return _serialised(tensors if offsets is None else {**tensors, "offsets": offsets})

        blocks = enumerate(self._blocks(length))
        items: dict[bytes, Callable[[], bytes]] = {name: functools.partial(block, BLOCK * i) for i, name in blocks}
        self._shelf.put({**items, b"s" + self._digests[length]: state})
