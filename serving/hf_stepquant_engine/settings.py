"""The settings of an engine that decide how many requests fit."""

from typing import Any, NamedTuple

import torch

from hf_stepquant.plan import StateShape

from .families import attention_values


class Settings(NamedTuple):
    """`pool_nbytes` is what each process has for states and attention together, and `host_nbytes` its host cache.
    `shared_prefix` is how many tokens of the context all conversations share."""

    pool_nbytes: int
    context: int
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    tensor_parallel: int = 1
    drafts: int = 0
    prefix_caching: bool = True
    kv_cache_dtype: str = "auto"
    host_nbytes: int = 0
    shared_prefix: int = 0

    def warm_conversations(self, state_nbytes: int, block: int, block_nbytes: int) -> int:
        """The most idle conversations that can resume from their last whole block, with one checkpoint each. A host
        cache also holds all that the device does, so the two do not add up."""
        shared, whole = self.shared_prefix // block, self.context // block
        room = max(self.pool_nbytes, self.host_nbytes) - shared * block_nbytes - bool(shared) * state_nbytes
        return max(room, 0) // ((whole - shared) * block_nbytes + state_nbytes) if self.prefix_caching and whole else 0

    def token_nbytes(self, text_config: Any, shape: StateShape) -> int:
        """Of one attention layer, in one process."""
        if not shape.can_share(self.tensor_parallel):
            raise ValueError(f"{self.tensor_parallel} processes cannot share {shape.geometry.key_heads} key heads.")
        itemsize = 1 if self.kv_cache_dtype.startswith("fp8") else self.dtype.itemsize
        return attention_values(text_config, self.tensor_parallel) * itemsize

    def report(self) -> dict[str, Any]:
        return {**self._asdict(), "dtype": str(self.dtype).removeprefix("torch.")}
