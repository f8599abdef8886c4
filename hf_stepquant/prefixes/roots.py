"""The root of a prompt's entries: a digest of all but the tokens that a state depends on."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..conversations.fingerprint import Fingerprint, sampled_weights
from ..conversations.settings import changed_settings
from ..model.calling import unwrapped
from .shelf import Shelf


def _json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _find(shelf: Shelf, letter: bytes, known_by: list[Any], settings: Mapping[str, Any]) -> tuple[bytes, bytes | None]:
    """The name and the bytes of the entry with these settings, or a free name. Equal weights have numbered entries."""
    for variant in itertools.count():
        name = letter + hashlib.sha256(_json([*known_by, variant])).digest()
        if (found := shelf.get([name])) is None or not changed_settings(json.loads(found[0]), settings):
            break
    return name, None if found is None else found[0]


def _adopt(shelf: Shelf, model: Any, state_format: Any, name: bytes, settings: dict[str, Any]) -> bytes | None:
    """Take over what version 1 stored under this model's sampled fingerprint. No other model can then have it."""
    weights = sampled_weights(model)
    known_by = [state_format, weights, "" if all(weights) else unwrapped(model).name_or_path]
    old_name, content = _find(shelf, b"m", known_by, settings)
    if content is None:
        return None
    digest = hashlib.sha256(old_name + content).digest()
    return digest if shelf.replace(old_name, name, _json({**settings, "_digest": digest.hex()})) else None


def model_digest(shelf: Shelf, model: Any, state_format: Any) -> bytes:
    """The shelf remembers the settings of each model, so that one which only gained settings is still known."""
    weights, dtypes, settings = Fingerprint.of(model)
    name, content = _find(shelf, b"f", [state_format, weights, dtypes], settings)
    if content is not None:
        if not settings.keys() <= (known := json.loads(content)).keys():  # From now on, the gained ones count too.
            shelf.replace(name, name, _json({**known, **settings}))
        return bytes.fromhex(known["_digest"])
    if (digest := _adopt(shelf, model, state_format, name, dict(settings))) is None:
        digest = hashlib.sha256(name + _json(settings)).digest()
        shelf.put({name: lambda: _json({**settings, "_digest": digest.hex()})})
    return digest


def with_arguments(root: bytes, arguments: Mapping[str, Any]) -> bytes:
    """Add the arguments that the model reads a prompt with: tensors, and anything that JSON can hold."""
    digest = hashlib.sha256(root)
    for name, value in sorted(arguments.items()):
        if isinstance(value, Tensor):
            digest.update(f"{name}{value.dtype}{value.shape}".encode())
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            continue
        try:
            digest.update(_json([name, value]))
        except TypeError:
            raise ValueError(f"A prefix store cannot tell one {name} from another, so it cannot take it.") from None
    return digest.digest()


def namespace_suffix(namespace: str | None) -> bytes:
    """What ends the names of a namespace's entries."""
    if namespace is None:
        return b""
    if not isinstance(namespace, str) or not namespace:
        raise ValueError(f"A namespace must be a string that is not empty, not {namespace!r}.")
    return hashlib.sha256(_json(namespace)).digest()[:16]
